//! Acquires a shared lock or a permit for several waiters at once, so that they share a round trip.
//!
//! The head waiter sends one try for each grant, on a handle of its own. None of the tries joins the
//! store's queue, so the store refuses them if another process is waiting there. `queue/batch.rs`
//! decides the size of a batch, and gives the grants out.
//!
//! The future may be dropped at any await. Each try then releases whatever it has acquired.

use std::sync::Arc;

use futures_util::future::join_all;

use super::attempt::AcquireAttempt;
use super::{KeyQueue, LockerState, OwnedGrant, WaitDeadline};
use crate::types::options::LockOptions;

/// Tries `size` times at once, and leaves the grants in `queue` for its first waiters.
pub(super) async fn acquire_batch(
    locker: &Arc<LockerState>,
    queue: &Arc<KeyQueue>,
    options: &LockOptions,
    size: usize,
    deadline: &WaitDeadline,
) {
    let deadline = deadline.for_early_try(locker.settings.request_timeout);
    let new_try = |_| SingleTry {
        locker,
        queue,
        options,
        attempt: None,
    };
    let replies = join_all((0..size).map(new_try).map(|it| it.run(&deadline))).await;
    let grants = replies.into_iter().flatten().collect();
    drop(queue.distribute(options, grants, size));
}

struct SingleTry<'a> {
    locker: &'a Arc<LockerState>,
    queue: &'a Arc<KeyQueue>,
    options: &'a LockOptions,
    /// Is present from the request until its grant.
    attempt: Option<AcquireAttempt>,
}

impl SingleTry<'_> {
    /// An error is not reported, because the head tries again alone if it is left without a grant.
    async fn run(mut self, deadline: &WaitDeadline) -> Option<OwnedGrant> {
        let (locker, queue, options) = (self.locker, self.queue, self.options);
        let handle = locker.backend.handle(&queue.key, options);
        let attempt = self.attempt.insert(AcquireAttempt::new(handle));
        let reply = attempt.run(locker, options, deadline, |error, _| Err(error));
        let validity = reply.await.ok()?;

        let (locker, handle) = (locker.clone(), self.attempt.take()?.handle);
        queue.on_granted_in_batch();
        Some(OwnedGrant::new(
            locker,
            queue.clone(),
            handle,
            options,
            validity,
        ))
    }
}

impl Drop for SingleTry<'_> {
    fn drop(&mut self) {
        if let Some(attempt) = self.attempt.take() {
            self.queue.on_abandoned_in_batch();
            attempt.abandon(self.locker, self.queue.clone(), self.options);
        }
    }
}
