//! What the tasks of a worker share.

use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use super::lock::AnyLocker;
use crate::history::Journal;

/// No other data depends on the atomics, so relaxed operations suffice.
pub struct Shared {
    pub locker: AnyLocker,
    pub journal: Journal,
    pub max_pause: Duration,
    /// The number that the next grant gets in the journal.
    pub next_lease: AtomicU64,
    /// Set once the worker has been told to stop.
    pub stopping: AtomicBool,
}
