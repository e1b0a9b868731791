//! Releases a lock handle at the store, whether or not anyone waits for the result.
//!
//! # Algorithm
//!
//! A caller that awaits its release sends the first request itself, with [`Release::run`]. A
//! [`Release`] that is dropped before it has succeeded moves to the background thread. That happens
//! when the request failed, when the caller was cancelled, and when there was no caller, as for a
//! dropped guard. The background thread retries until the key would have expired anyway, or until no
//! retry can succeed.
//!
//! # Invariants
//!
//! - The wait queue, and `on_tried` if there is one, hear exactly once that the release has been
//!   tried, however the release ends.
//! - `LockerState::releases` counts the release from its start to its end, so a shutdown waits for
//!   it. The exit of the process waits for one that is on the background thread.
//!
//! A release is owned by one task at a time, so it needs no mutex.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::Notify;

use super::{KeyQueue, LockerState};
use crate::backend::{AcquireResult, BackendFuture, LockHandle};
use crate::runtime::backoff::backoff;
use crate::runtime::clock::{Clock, CompactInstant};
use crate::runtime::exit::ExitDelay;
use crate::runtime::logging;
use crate::types::error::Result;

/// How long a release waits for the reply to an in-flight acquire. After that it is sent anyway,
/// and the backend must undo the acquire if that arrives later.
const IN_FLIGHT_GRACE: Duration = Duration::from_millis(200);
const MAX_RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// A release is given up after this long, even if the key's expiry is longer.
const MAX_RETRY_TIME: Duration = Duration::from_secs(600);

/// A release that has not succeeded yet.
pub(super) struct PendingRelease {
    pub(super) locker: Arc<LockerState>,
    pub(super) queue: Arc<KeyQueue>,
    pub(super) handle: Arc<dyn LockHandle>,
    /// The store keeps the key taken until then.
    pub(super) min_hold_until: Option<CompactInstant>,
    /// The longest that the store could keep the key without a release.
    pub(super) expiry: Duration,
    /// An acquire whose reply has not been read, which the release should not overtake.
    pub(super) in_flight_acquire: Option<BackendFuture<'static, AcquireResult>>,
    /// Whether the key should still be ours, so that it is worth a warning if it is not.
    pub(super) expects_to_hold: bool,
    /// Whether the wait queue has heard that the release was tried. It starts as false.
    pub(super) is_tried: bool,
    /// Is notified once the first request has finished, successfully or not. It keeps that
    /// notification for one task, which may start to wait later.
    pub(super) on_tried: Option<Arc<Notify>>,
}

/// Makes sure that a release is carried out, in the background if this is dropped first.
pub(super) struct Release(Option<PendingRelease>);

impl Release {
    pub(super) fn new(pending: PendingRelease) -> Self {
        pending.locker.releases.add();
        Self(Some(pending))
    }

    /// Sends the release once, and returns whether the key was still ours.
    pub(super) async fn run(&mut self) -> Result<bool> {
        let Some(pending) = &mut self.0 else {
            return Ok(false);
        };
        let reply = pending.send().await;
        match reply {
            Ok(_) => self.0.take().into_iter().for_each(PendingRelease::succeed),
            Err(_) => pending.mark_tried(),
        }
        reply
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        let Some(mut pending) = self.0.take() else {
            return;
        };
        if pending.in_flight_acquire.is_none() && !pending.handle.needs_release() {
            return pending.finish();
        }
        let expected_to_hold = pending.expects_to_hold;
        if pending.locker.capabilities.is_serverless {
            match pending.send().now_or_never() {
                Some(Ok(was_ours)) => {
                    return pending.succeed_without_caller(expected_to_hold && !was_ours);
                }
                Some(Err(_)) if !pending.handle.needs_release() => return pending.finish(),
                Some(Err(_)) | None => {}
            }
        }
        let exit_delay = ExitDelay::begin(pending.locker.shutdown_timeout());
        pending.locker.background.spawn(pending.retry(exit_delay));
    }
}

impl PendingRelease {
    fn send(&mut self) -> impl Future<Output = Result<bool>> {
        // This request may succeed without its reply being read. If a later one then finds the key
        // gone, that no longer shows that the lock was lost.
        self.expects_to_hold = false;
        let keep = self.min_hold_until.map(|until| until - self.locker.now());
        let request = self.handle.clone().release(keep.unwrap_or_default());
        self.locker.with_timeout(request)
    }

    /// Runs on the background thread, until the release succeeds or is given up.
    async fn retry(mut self, exit_delay: Option<ExitDelay>) {
        if let Some(acquire) = self.in_flight_acquire.take() {
            let _ = tokio::time::timeout(IN_FLIGHT_GRACE, acquire).await;
        }
        let give_up_at = Clock::Monotonic.now() + self.expiry.min(MAX_RETRY_TIME);
        let (locker, handle) = (self.locker.clone(), self.handle.clone());
        let can_retry = || Clock::Monotonic.now() < give_up_at && handle.can_retry_release();

        for pause in backoff(MAX_RETRY_INTERVAL) {
            let expected_to_hold = self.expects_to_hold;
            let permit = match self.is_tried {
                true => locker.retry_release_permits.acquire().await,
                false => locker.first_release_permits.acquire().await,
            };
            let reply = self.send().await;
            drop(permit);
            match reply {
                Ok(was_ours) => {
                    exit_delay.iter().for_each(ExitDelay::note_progress);
                    return self.succeed_without_caller(expected_to_hold && !was_ours);
                }
                Err(error) if error.is_transient() && can_retry() => self.mark_tried(),
                Err(error) => {
                    let key = self.queue.key.clone();
                    logging::emit(move || {
                        let key = &*key;
                        tracing::warn!(key, %error, "the release failed; the lock is left to expire");
                    });
                    break;
                }
            }
            tokio::time::sleep(pause).await;
        }
        self.finish();
    }

    fn mark_tried(&mut self) {
        if !std::mem::replace(&mut self.is_tried, true) {
            self.queue.on_release_tried();
            self.on_tried.take().inspect(|owner| owner.notify_one());
        }
    }

    /// With no caller to return an error to, a lost lock is logged.
    fn succeed_without_caller(self, was_lost: bool) {
        if was_lost {
            let key = self.queue.key.clone();
            logging::emit(move || {
                tracing::warn!(key = &*key, "the lock was lost before its release");
            });
        }
        self.succeed();
    }

    fn succeed(self) {
        self.locker.releases.note_progress();
        self.finish();
    }

    fn finish(mut self) {
        self.mark_tried();
        self.locker.releases.done();
    }
}
