//! Printing text, tables and JSON.
//!
//! A key may contain any character, even a terminal's escape sequences. `print_json` escapes them,
//! and the callers of the other functions must do so themselves.

use std::io::{self, Write};
use std::time::Duration;

use tabwriter::TabWriter;

/// Prints a line on the standard error, after the program's name.
pub fn eprint(message: &str) {
    let _ = writeln!(io::stderr(), "distlock: {message}");
}

/// Prints a line on the standard output. It is not an error if the reader has closed the pipe
/// early, as head(1) does.
pub fn print(text: &str) -> io::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

/// Prints rows in aligned columns.
pub fn print_table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> io::Result<()> {
    let mut table = TabWriter::new(Vec::new());
    for row in rows {
        writeln!(table, "{}", row.join("\t"))?;
    }
    let table = table.into_inner().map_err(io::Error::other)?;
    print(String::from_utf8_lossy(&table).trim_end())
}

/// Prints `value` with every control character escaped. `serde_json` escapes only those below
/// U+0020, but a terminal also acts on others, such as U+009B.
pub fn print_json(value: &serde_json::Value) -> io::Result<()> {
    let escape = |c: char| match c.is_control() {
        true => format!("\\u{:04x}", u32::from(c)),
        false => c.to_string(),
    };
    print(&value.to_string().chars().map(escape).collect::<String>())
}

/// Rounds down to whole seconds, or to whole milliseconds if it is less than a second.
pub fn format_duration(duration: Duration) -> String {
    let rounded = match duration.as_secs() {
        0 => Duration::from_millis(duration.subsec_millis().into()),
        seconds => Duration::from_secs(seconds),
    };
    humantime::format_duration(rounded).to_string()
}

pub fn format_holder(status: &distlock::Status) -> String {
    let holder = status.holder.as_ref();
    holder.map_or_else(|| "an unknown holder".to_owned(), ToString::to_string)
}
