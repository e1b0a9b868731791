//! Writing for people and for programs. A key may hold anything, even a terminal's own commands.

use std::io::{self, Write};
use std::time::Duration;

use tabwriter::TabWriter;

/// A line on the standard error.
pub fn say(message: &str) {
    let _ = writeln!(io::stderr(), "distlock: {message}");
}

/// A reader that has had enough, as `head` has, is no failure.
pub fn print(text: &str) -> io::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> io::Result<()> {
    let mut table = TabWriter::new(Vec::new());
    for row in rows {
        writeln!(table, "{}", row.join("\t"))?;
    }
    let table = table.into_inner().map_err(io::Error::other)?;
    print(String::from_utf8_lossy(&table).trim_end())
}

/// JSON itself escapes only the controls below a space.
pub fn json(value: &serde_json::Value) -> io::Result<()> {
    let escape = |c: char| match c.is_control() {
        true => format!("\\u{:04x}", u32::from(c)),
        false => c.to_string(),
    };
    print(&value.to_string().chars().map(escape).collect::<String>())
}

/// To the second, or below one, to the millisecond.
pub fn time(duration: Duration) -> String {
    let rounded = match duration.as_secs() {
        0 => Duration::from_millis(duration.subsec_millis().into()),
        seconds => Duration::from_secs(seconds),
    };
    humantime::format_duration(rounded).to_string()
}

pub fn holder(status: &distlock::Status) -> String {
    let holder = status.holder.as_ref();
    holder.map_or_else(|| "an unknown holder".to_owned(), ToString::to_string)
}
