//! Keeps the user's `tracing` subscriber off the library's thread.

use super::side_thread::SideThread;
use super::thread;

/// While the subscriber is this many events behind, more are dropped.
const LONGEST_BACKLOG: usize = 10_000;

static LOGGER: SideThread = SideThread::new("distlock-log");

/// Runs `event`, which is a call of one of `tracing`'s macros. Every event that can arise on the
/// library's thread goes through here. On any other thread it runs at once, so there
/// the caller must hold no mutex.
pub(crate) fn emit(event: impl FnOnce() + Send + 'static) {
    if !thread::is_current() {
        event();
    } else if LOGGER.backlog() < LONGEST_BACKLOG {
        let _ = LOGGER.submit(Box::new(event));
    }
}
