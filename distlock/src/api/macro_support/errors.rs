//! Turns a lock error into the return value of a locked function.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Error, ErrorKind};

/// The least time between two warnings for the same template and kind of error.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// A return type that needs no `or_else`.
#[diagnostic::on_unimplemented(
    message = "the return type `{Self}` cannot carry a lock error",
    label = "not a `Result` whose error type implements `From<distlock::Error>`",
    note = "return such a `Result`, or handle the error with `or_else = |error| ..` in the attribute"
)]
pub trait CarriesError {
    /// The value that reports `error`.
    fn carry(error: Error) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T, E> CarriesError for Result<T, E>
where
    Error: Into<E>,
{
    fn carry(error: Error) -> Self {
        Err(error.into())
    }
}

/// Calls `or_else`. Passing a closure through here tells the compiler its signature.
pub fn recover<T>(error: Error, template: &'static str, or_else: impl FnOnce(Error) -> T) -> T {
    warn_unless_busy(&error, template);
    or_else(error)
}

/// The last warning for one template and kind of error.
struct LastWarning {
    at: Instant,
    /// How many errors have not been logged since.
    suppressed: u64,
}

/// An `or_else` that is written for a busy lock would otherwise hide an outage or a wrong URL.
fn warn_unless_busy(error: &Error, template: &'static str) {
    // The templates are literals in the program, so this stays small.
    static WARNINGS: LazyLock<Mutex<HashMap<(&str, ErrorKind), LastWarning>>> =
        LazyLock::new(Mutex::default);

    if error.kind() == ErrorKind::Busy {
        return;
    }
    let (id, at) = ((template, error.kind()), Instant::now());
    let mut warnings = WARNINGS.lock();
    if let Some(last) = warnings.get_mut(&id)
        && at - last.at < WARNING_INTERVAL
    {
        last.suppressed += 1;
        return;
    }
    let last = warnings.insert(id, LastWarning { at, suppressed: 0 });
    drop(warnings);
    let suppressed = last.map_or(0, |last| last.suppressed);
    tracing::warn!(template, %error, suppressed, "or_else got an error other than Busy");
}
