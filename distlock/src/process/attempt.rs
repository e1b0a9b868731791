//! One process's attempt to acquire a key from the store: a loop that tries, waits and tries again.
//!
//! Between two tries it waits for a notification from the store, or for the time that the store's
//! reply named. If the reply named none, it polls with exponential backoff.
//!
//! # Invariants
//!
//! - All state is in [`AcquireAttempt`], and none is in the future of `run`. So the head waiter may
//!   be dropped at any await, and the next waiter continues where it stopped.
//! - At most one acquire is being awaited, and it is kept in `in_flight` until its reply is read.
//! - Only the reply to an acquire grants the key. A notification only causes another acquire.
//!
//! An attempt is owned by one task at a time, or by the wait queue, so it needs no mutex.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::Instant;

use super::release::{PendingRelease, Release};
use super::{KeyQueue, LockerState, WaitDeadline};
use crate::backend::{AcquireResult, BackendFuture, LockHandle, Validity};
use crate::runtime::backoff::{Backoff, backoff};
use crate::runtime::timeout::timeout_at;
use crate::types::error::{Error, Result};
use crate::types::options::LockOptions;

/// The longest pause of a waiter that polls. Jitter stretches it to at most twice as long.
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct AcquireAttempt {
    pub(super) handle: Arc<dyn LockHandle>,
    /// The acquire whose reply has not been read yet.
    in_flight: Option<BackendFuture<'static, AcquireResult>>,
    /// Why the last try failed, and when to try again.
    last_error: Option<(Error, Instant)>,
    /// Is created by the first pause that needs it.
    backoff: Option<Box<Backoff>>,
    /// Whether the handle may have a place in the store's queue.
    may_be_enqueued: bool,
}

impl AcquireAttempt {
    pub(super) fn new(handle: Arc<dyn LockHandle>) -> Self {
        Self {
            handle,
            in_flight: None,
            last_error: None,
            backoff: None,
            may_be_enqueued: false,
        }
    }

    /// Whether the next waiter is better off continuing this attempt than starting a new one.
    pub(super) fn is_worth_continuing(&self) -> bool {
        self.may_be_enqueued || self.in_flight.is_some()
    }

    /// Releases, in the background, whatever the store has or may yet get of this attempt. `queue`
    /// must have counted this release as begun.
    pub(super) fn abandon(
        self,
        locker: &Arc<LockerState>,
        queue: Arc<KeyQueue>,
        options: &LockOptions,
    ) {
        drop(Release::new(PendingRelease {
            locker: locker.clone(),
            queue,
            handle: self.handle,
            min_hold_until: None,
            expiry: options.initial_expiry(),
            in_flight_acquire: self.in_flight,
            expects_to_hold: false,
            is_tried: false,
            on_tried: None,
        }));
    }

    /// Tries until the key is granted or `deadline` passes. For each try that may be repeated, it
    /// calls `on_failure` with the reason and the time at which it began to await the reply. An error
    /// from `on_failure` ends the attempt.
    pub(super) async fn run(
        &mut self,
        locker: &LockerState,
        options: &LockOptions,
        deadline: &WaitDeadline,
        mut on_failure: impl FnMut(Error, Option<Instant>) -> Result<()>,
    ) -> Result<Validity> {
        // These two describe the present waiter only, and not one whose attempt it continues.
        let (mut has_reply, mut tried_within_wait) = (false, false);
        loop {
            let is_new_request = self.in_flight.is_none();
            if is_new_request {
                self.wait_to_retry(deadline, has_reply, tried_within_wait)
                    .await?;
                tried_within_wait = !deadline.has_passed();
                self.may_be_enqueued |= tried_within_wait;
            }
            // The clock is read only if an outage is to be timed.
            let tried_at = (locker.settings.outage_wait != Duration::MAX).then(Instant::now);
            // A try after the end of the wait is the last one, so it does not join the queue.
            let request = (self.in_flight).get_or_insert_with(|| match deadline.is_early_try {
                true => self.handle.clone().try_acquire_early(),
                false => self.handle.clone().try_acquire(tried_within_wait),
            });
            // A request that starts within the wait has its whole timeout before `reply_until`.
            let wakes_in_time =
                is_new_request && tried_within_wait && locker.capabilities.wakes_before_timeout;
            let reply = timeout_at(deadline.reply_until, request)
                .defer_timer(wakes_in_time)
                .await;
            let reply = reply.ok_or_else(|| locker.timed_out())?;
            self.in_flight = None;
            has_reply = true;

            let (error, retry) = match reply {
                Ok(AcquireResult::Granted(validity)) if validity.is_usable() => {
                    return Ok(validity);
                }
                // The handle holds the key, so the next try gets it again with a fresh lease.
                Ok(AcquireResult::Granted(_)) => (granted_too_late(options), None),
                Ok(AcquireResult::Busy { holder, retry }) => (Error::busy(holder.as_ref()), retry),
                Err(error) if error.is_transient() => (error, None),
                Err(error) => {
                    // The next waiter must not continue an attempt that has failed for good.
                    self.may_be_enqueued = false;
                    return Err(error);
                }
            };
            let pause = retry.unwrap_or_else(|| self.next_poll_interval());
            self.last_error = Some((error.clone(), Instant::now() + pause));
            on_failure(error, tried_at)?;
        }
    }

    fn next_poll_interval(&mut self) -> Duration {
        let backoff = (self.backoff).get_or_insert_with(|| Box::new(backoff(MAX_POLL_INTERVAL)));
        backoff.next().unwrap_or(MAX_POLL_INTERVAL)
    }

    /// Waits until it is time to try again or the store sends a notification. If the wait ends
    /// first, it fails with the last error, unless that error should be checked once more.
    async fn wait_to_retry(
        &mut self,
        deadline: &WaitDeadline,
        has_reply: bool,
        tried_within_wait: bool,
    ) -> Result<()> {
        let Some((error, retry_at)) = &self.last_error else {
            return Ok(());
        };
        let wake_at = deadline.wait_until.map_or(*retry_at, |t| t.min(*retry_at));
        // In an outage, a notification only says that the connection closed. Acting on it would
        // defeat the backoff.
        let (handle, was_busy) = (&*self.handle, !error.is_transient());
        let notification = poll_fn(|cx| match was_busy {
            true => handle.poll_notification(cx),
            false => Poll::Pending,
        });
        let notification = match wake_at > Instant::now() {
            true => timeout_at(Some(wake_at), notification).await,
            // Even a timer that is already due would delay the caller by a tick.
            false => notification.now_or_never(),
        };
        // The error may come from the previous waiter. If its retry time has passed, this waiter
        // tries the store itself before it reports that error.
        let is_inherited_and_old = !has_reply && Instant::now() >= *retry_at;
        // A key can become free with no notification, so a wait ends with one more try.
        let needs_last_try = tried_within_wait && was_busy;
        match notification {
            None if deadline.has_passed() && !is_inherited_and_old && !needs_last_try => {
                Err(error.clone())
            }
            _ => Ok(()),
        }
    }
}

fn granted_too_late(options: &LockOptions) -> Error {
    Error::unavailable(format!(
        "the grant arrived with too little of its ttl ({:?}) left",
        options.ttl
    ))
}
