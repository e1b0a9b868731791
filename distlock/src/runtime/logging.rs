//! Keeps the user's `tracing` subscriber off the background thread, where a subscriber that blocks
//! or panics would stop every renewal. Events from that thread are logged by a worker thread.

use super::thread;
use super::worker_thread::WorkerThread;

/// While this many events wait for the subscriber, further ones are dropped.
const MAX_BACKLOG: usize = 10_000;

static LOGGER: WorkerThread = WorkerThread::new("distlock-log");

/// Runs `event`, which calls one of `tracing`'s macros. Every event that can arise on the background
/// thread must go through here.
///
/// On any other thread `event` runs at once, so the caller must then hold no mutex.
pub(crate) fn emit(event: impl FnOnce() + Send + 'static) {
    if !thread::is_current() {
        event();
    } else if LOGGER.backlog() < MAX_BACKLOG {
        let _ = LOGGER.submit(Box::new(event));
    }
}
