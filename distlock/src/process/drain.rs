//! Ends the work of a `Locker`: it refuses new calls, and waits for the others and their releases.
//!
//! # Invariants
//!
//! - A call is counted before it checks whether a drain has begun, and a drain begins before it
//!   reads the count. So either the call is refused, or the drain waits for it.
//! - A call is counted until its grants are, and a grant until its release is. A drain waits for
//!   the three counts in that order, so no work can pass from a later count to an earlier one
//!   unseen.
//! - The only calls that are admitted during a drain are nested in one that is still counted. So
//!   once the count of calls has been zero, no key is acquired again.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::LockerState;
use crate::runtime::sync::AtomicBool;
use crate::runtime::wait_group::WaitGroup;

/// Each field synchronizes itself.
#[derive(Default)]
pub(crate) struct Drain {
    has_begun: AtomicBool,
    /// Is notified when `has_begun` is set.
    begun: Notify,
    /// Counts the calls that are acquiring, and the leases that still have a guard.
    pub(crate) calls: WaitGroup,
    /// Counts the grants whose release has not begun.
    pub(super) grants: WaitGroup,
}

impl Drain {
    pub(crate) fn has_begun(&self) -> bool {
        self.has_begun.load(Ordering::SeqCst)
    }

    /// Resolves if a drain begins after this call. So call it before [`has_begun`](Self::has_begun), or
    /// a drain that begins between the two would be missed.
    pub(crate) fn notified(&self) -> Notified<'_> {
        self.begun.notified()
    }
}

impl LockerState {
    /// Drains for up to `limit`, and returns how many keys are then held or still being released.
    pub(crate) async fn drain(&self, limit: Duration) -> usize {
        let Self {
            drain, releases, ..
        } = self;
        drain.has_begun.store(true, Ordering::SeqCst);
        drain.begun.notify_waiters();
        let finished = async {
            drain.calls.until_empty().await;
            drain.grants.until_empty().await;
            releases.until_empty().await;
        };
        let _ = tokio::time::timeout(limit, finished).await;
        drain.grants.unfinished() + releases.unfinished()
    }
}
