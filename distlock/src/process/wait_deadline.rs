//! When a caller stops waiting for a lock.

use std::time::Duration;

use tokio::time::Instant;

/// A wait shorter than this could end before a release by this same process has reached the store.
const SHORT_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(crate) struct WaitDeadline {
    /// The end of the caller's `wait`, or `None` if it waits without limit.
    pub(crate) wait_until: Option<Instant>,
    /// One request timeout after that. A request may be in flight when the wait ends, and its
    /// reply is awaited until this time.
    pub(super) reply_until: Option<Instant>,
    /// Whether the wait is shorter than [`SHORT_WAIT`].
    pub(super) is_short_wait: bool,
}

impl WaitDeadline {
    pub(crate) fn new(
        now: Instant,
        wait_until: Option<Instant>,
        request_timeout: Duration,
    ) -> Self {
        Self {
            wait_until,
            reply_until: wait_until.map(|until| until.max(now) + request_timeout),
            is_short_wait: wait_until.is_some_and(|until| until < now + SHORT_WAIT),
        }
    }

    /// Whether the end of the caller's `wait` has come.
    pub(super) fn has_passed(&self) -> bool {
        self.wait_until.is_some_and(|until| Instant::now() >= until)
    }
}
