//! When a caller stops waiting for a lock.

use std::time::Duration;

use tokio::time::Instant;

use crate::runtime::clock::CompactInstant;

/// A wait shorter than this could end before a release by this same process has reached the store.
const SHORT_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(crate) struct WaitDeadline {
    /// When the caller began to wait for this key.
    pub(super) began: CompactInstant,
    /// The end of the caller's `wait`, or `None` if it waits without limit.
    pub(crate) wait_until: Option<Instant>,
    /// One request timeout after that. A request may be in flight when the wait ends, and its
    /// reply is awaited until this time.
    pub(crate) reply_until: Option<Instant>,
    /// Whether the wait is shorter than [`SHORT_WAIT`].
    pub(super) is_short_wait: bool,
    /// Whether this is the deadline of an [early try](Self::for_early_try).
    pub(super) is_early_try: bool,
}

impl WaitDeadline {
    pub(crate) fn new(
        now: Instant,
        wait_until: Option<Instant>,
        request_timeout: Duration,
    ) -> Self {
        Self {
            began: now.into_std().into(),
            wait_until,
            reply_until: wait_until.map(|until| until.max(now) + request_timeout),
            is_short_wait: wait_until.is_some_and(|until| until < now + SHORT_WAIT),
            is_early_try: false,
        }
    }

    /// The deadline of an *early try*: a single try that begins now, before its caller's turn to wait
    /// for the key has come. It ends no later than this deadline does.
    pub(crate) fn for_early_try(&self, request_timeout: Duration) -> Self {
        let now = Instant::now();
        let timeout = now + request_timeout;
        Self {
            reply_until: Some(self.reply_until.map_or(timeout, |until| until.min(timeout))),
            is_early_try: true,
            ..Self::new(now, Some(now), request_timeout)
        }
    }

    /// Whether the end of the caller's `wait` has come.
    pub(crate) fn has_passed(&self) -> bool {
        self.wait_until.is_some_and(|until| Instant::now() >= until)
    }
}
