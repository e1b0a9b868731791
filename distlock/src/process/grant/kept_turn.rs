//! Keeps this process's turn on a key between two calls of a caller that comes straight back.
//!
//! A hand-off between processes costs two round trips, which can be more than the body does. This
//! spreads that cost over several calls.
//!
//! # Algorithm
//!
//! The holder leaves a new owner of its grant in the key's wait queue, and sets a timer. A task that
//! joins the queue takes that owner out and drops it, which is an ordinary local hand-off to itself.
//! If none has come when the timer fires, the timer drops the owner, which releases the key.
//!
//! # Invariants
//!
//! - A turn is kept only if other processes were queued when the store granted the key, which is at
//!   most `local_handoff` ago. So a key that nobody else wanted is free when its call returns.
//! - A kept turn is bounded by `local_handoff`, like any other.
//! - The timer runs on the background thread, so a blocked runtime does not delay it. A shutdown and
//!   the exit of the process wait for it.

use std::sync::Arc;

use super::{Grant, OwnedGrant};
use crate::process::LockerState;
use crate::process::repeat_callers::MAX_GAP;
use crate::runtime::exit::ExitDelay;
use crate::runtime::timer::TimerCallback;

/// A grant is kept at most this often. By then the hand-off is a small part of the turn, and a longer
/// turn would mostly make the other processes wait longer.
const MAX_TIMES_KEPT: u8 = 9;

impl Grant {
    /// Keeps the grant for the next call of this process, and returns whether it did.
    pub(super) fn try_keep_turn(self: &Arc<Self>) -> bool {
        let (locker, has_waiters) = (&self.locker, self.has_waiters());
        // The mutex is held throughout, so that a loss comes wholly before this or after it.
        let mut state = self.state.lock();
        let may_keep =
            has_waiters && state.times_kept < MAX_TIMES_KEPT && self.is_turn_going_on(&state);
        let Some(timer) = may_keep.then(|| TurnTimer::new(self)).flatten() else {
            return false;
        };
        // The timer is counted before this check, so a shutdown either is seen here or waits for it.
        let until = self.now() + MAX_GAP;
        let is_kept =
            !locker.is_shut_down() && self.queue.keep_turn(|| OwnedGrant::of(self.clone()), until);
        state.times_kept += 1;
        drop(state);
        if is_kept {
            locker.set_timer(until, timer);
        }
        is_kept
    }
}

impl LockerState {
    /// Releases `key` if it is only kept, so that a request that follows sees no holder here.
    pub(crate) async fn end_kept_turn(&self, key: &str) {
        let queue = self.queues.find(key);
        if let Some(owned) = queue.and_then(|queue| queue.end_kept_turn(|_| true)) {
            // A release that fails goes on in the background.
            let _ = owned.release().await;
        }
    }
}

/// Ends a kept turn for which nobody has come. It is never cancelled, so it always fires. That needs
/// the system's clock, which every store uses that has other processes.
struct TurnTimer {
    grant: Arc<Grant>,
    _exit_delay: ExitDelay,
}

impl TurnTimer {
    /// Returns `None` if the process is exiting.
    fn new(grant: &Arc<Grant>) -> Option<Arc<Self>> {
        let _exit_delay = ExitDelay::begin(grant.locker.shutdown_timeout())?;
        grant.locker.kept_turns.add();
        let grant = grant.clone();
        Some(Arc::new(Self { grant, _exit_delay }))
    }
}

impl TimerCallback for TurnTimer {
    fn fire(self: Arc<Self>) {
        // The turn may have been taken up and kept again since, and then has a later timer.
        let now = self.grant.now();
        drop(self.grant.queue.end_kept_turn(|until| until <= now));
    }
}

impl Drop for TurnTimer {
    fn drop(&mut self) {
        self.grant.locker.kept_turns.done();
    }
}
