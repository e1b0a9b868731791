//! One task's acquisition of one key: first in the wait queue, then at the store.
//!
//! # Cancellation
//!
//! The future may be dropped at any await. [`Acquire`] owns everything that the task has begun,
//! and its `Drop` is the only way out of the queue other than a grant from the store. It covers
//! both kinds of hand-off:
//!
//! - A task of this process may have handed off its grant to this waiter, which has not run since.
//!   The queue returns that grant, and dropping it hands it off again or releases it.
//! - The store may have granted the key to this waiter's attempt, with the notification or the
//!   reply still on its way. If the next waiter can continue the attempt, it finds the grant.
//!   Otherwise the attempt's handle is released, which frees the key if the store has granted it.

use std::future::{pending, poll_fn};
use std::sync::Arc;

use super::attempt::AcquireAttempt;
use super::batch::acquire_batch;
use super::queue::{Position, Wakeup};
use super::{KeyQueue, LockerState, OwnedGrant, WaitDeadline};
use crate::runtime::timeout::timeout_at;
use crate::types::error::{Error, ErrorKind, Result};
use crate::types::options::LockOptions;

/// Waits until `key` is granted or `deadline` passes. It is safe to cancel.
pub(crate) async fn acquire_key(
    locker: &Arc<LockerState>,
    key: &Arc<str>,
    options: &LockOptions,
    deadline: &WaitDeadline,
) -> Result<OwnedGrant> {
    loop {
        let mut acquire = Acquire::join_queue(locker, key, options, deadline);
        match acquire.wait(deadline).await {
            Ok(Some(grant)) => return Ok(grant),
            Ok(None) => {}
            Err(error) => return Err(acquire.explain(error)),
        }
    }
}

/// A task's side of its entry in a wait queue.
struct Acquire<'a> {
    locker: &'a Arc<LockerState>,
    options: &'a LockOptions,
    /// `None` once the store has granted the key and the task has left the queue.
    position: Option<(Arc<KeyQueue>, Position)>,
    /// Is present while the task is the head and tries the store.
    attempt: Option<AcquireAttempt>,
}

impl<'a> Acquire<'a> {
    fn join_queue(
        locker: &'a Arc<LockerState>,
        key: &Arc<str>,
        options: &'a LockOptions,
        deadline: &WaitDeadline,
    ) -> Self {
        let queue = locker.queues.get(key);
        let (position, kept_turn) = queue.join(options, deadline.is_short_wait);
        // Giving that grant up hands it off to this very task, or releases it if it does not suit.
        drop(kept_turn);
        Self {
            locker,
            options,
            position: Some((queue, position)),
            attempt: None,
        }
    }

    /// Returns `None` if the task was handed a grant whose lease was lost before the task ran. It
    /// should then queue again.
    async fn wait(&mut self, deadline: &WaitDeadline) -> Result<Option<OwnedGrant>> {
        let (locker, options) = (self.locker, self.options);
        let Some((queue, position)) = &mut self.position else {
            return Ok(None);
        };
        while let Position::Queued(index) = *position {
            let (pause, batch_size);
            match wait_in_queue(queue, index, deadline).await {
                Some(Wakeup::HandedOff(mut owned)) => {
                    owned.note_contended_call(deadline.began);
                    return Ok(owned.grant.loss().is_none().then_some(owned));
                }
                Some(Wakeup::AtHead {
                    attempt,
                    pause_until,
                    batch_size: size,
                }) => (self.attempt, pause, batch_size) = (attempt, pause_until, size),
                Some(Wakeup::Failed(error)) => return Err(error),
                None => return Err(locker.timed_out()),
            }
            if let Some(pause) = pause.filter(|_| !deadline.has_passed()).map(Into::into) {
                let until = (deadline.wait_until).map_or(pause, |until| until.min(pause));
                timeout_at(Some(until), pending::<()>()).await;
            }
            if batch_size <= 1 {
                break;
            }
            // The task then finds a grant in the queue, or is still the head and tries alone.
            Box::pin(acquire_batch(locker, queue, options, batch_size, deadline)).await;
        }

        let new_attempt = || AcquireAttempt::new(locker.backend.handle(&queue.key, options));
        let attempt = self.attempt.get_or_insert_with(new_attempt);
        let on_failure = |error, tried_at| {
            let outage_wait = locker.settings.outage_wait;
            queue.on_try_failed(position, options, error, tried_at, outage_wait)
        };
        let validity = attempt.run(locker, options, deadline, on_failure).await?;
        locker.ensure_pinged();

        // There is no await from here on, so a cancellation cannot separate these steps.
        let granted = self.position.take().zip(self.attempt.take());
        Ok(granted.map(|((queue, position), attempt)| {
            let has_waited = matches!(position, Position::Queued(_));
            queue.on_acquired(position, options.mode);
            let handle = attempt.handle;
            let mut owned = OwnedGrant::new(locker.clone(), queue, handle, options, validity);
            if has_waited || owned.grant.has_waiters() {
                owned.note_contended_call(deadline.began);
            }
            owned
        }))
    }

    /// A caller may be waiting for its own `Guard`, in the belief that it re-enters the lock.
    fn explain(&self, error: Error) -> Error {
        let is_held_here = |(queue, _): &(Arc<KeyQueue>, _)| queue.has_holders();
        if error.kind() != ErrorKind::Busy || !self.position.as_ref().is_some_and(is_held_here) {
            return error;
        }
        error.with_note(
            "this process holds it, and only a call inside the locked body re-enters a lock, \
             not another task or code that holds a Guard",
        )
    }
}

/// Waits for a wake-up. After the end of its wait, the task stays for up to one request timeout to
/// learn why it cannot have the key. `None` means that it did not learn that either.
async fn wait_in_queue(
    queue: &KeyQueue,
    index: usize,
    deadline: &WaitDeadline,
) -> Option<Wakeup<OwnedGrant, AcquireAttempt>> {
    let wakeup = |timed_out| poll_fn(move |cx| queue.poll_wakeup(index, timed_out, cx.waker()));
    // Only a short wait can be over already, so the others need not read the clock.
    if !(deadline.is_short_wait && deadline.has_passed())
        && let Some(wakeup) = timeout_at(deadline.wait_until, wakeup(false)).await
    {
        return Some(wakeup);
    }
    timeout_at(deadline.reply_until, wakeup(true)).await
}

impl Drop for Acquire<'_> {
    fn drop(&mut self) {
        let Some((queue, position)) = self.position.take() else {
            return;
        };
        let cleanup = queue.leave(
            position,
            self.options,
            self.attempt.take(),
            AcquireAttempt::is_worth_continuing,
        );
        drop(cleanup.grant);
        if let Some(attempt) = cleanup.attempt {
            attempt.abandon(self.locker, queue, self.options);
        }
    }
}
