//! The ownership of a grant, and the three ways in which its owner gives it up.
//!
//! An owner that is done first tries a *local hand-off*: the next waiting task of this process
//! becomes the owner, and the store is not involved. If no task waits, it may *keep the turn* for
//! a caller that is expected back (`kept_turn`). Otherwise the key is released.
//!
//! # Invariants
//!
//! - A grant has one owner at a time. A hand-off creates the next [`OwnedGrant`] only when the
//!   present one is released or dropped, which is after its body has been dropped.
//! - Every owner ends in a hand-off, a kept turn or a release, even if it is only dropped.
//! - A grant is handed off only within `local_handoff` of being granted, so this process keeps
//!   the key from the others for no longer than that plus one body.

use std::pin::pin;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use futures_util::future::select;
use tokio::sync::Notify;

use super::{Grant, Loss, Phase, State};
use crate::backend::{LockHandle, Validity};
use crate::process::release::{PendingRelease, Release};
use crate::process::{KeyQueue, LockerState};
use crate::runtime::clock::CompactInstant;
use crate::runtime::thread::yield_to_other_tasks;
use crate::runtime::timeout::sleep;
use crate::types::error::Result;
use crate::types::options::LockOptions;

/// The longest that the waiters of this process pause after a release, to let other processes in.
const MAX_FAIRNESS_PAUSE: Duration = Duration::from_millis(100);

/// The right to use a grant, and the duty to give it up.
pub(crate) struct OwnedGrant {
    pub(crate) grant: Arc<Grant>,
    /// Is set by `release`, so that `drop` does not give the grant up a second time.
    is_given_up: bool,
    /// Whether the owner's call met other callers of the key. Only such calls are recorded.
    is_contended: bool,
    /// Whether the owner's caller is expected to call again as soon as it is done.
    is_expected_back: bool,
}

impl OwnedGrant {
    /// Starts the lease of a key that the store has just granted.
    pub(in crate::process) fn new(
        locker: Arc<LockerState>,
        queue: Arc<KeyQueue>,
        handle: Arc<dyn LockHandle>,
        options: &LockOptions,
        validity: Validity,
    ) -> Self {
        Self::of(Grant::start(locker, queue, handle, options, validity))
    }

    pub(super) fn of(grant: Arc<Grant>) -> Self {
        Self {
            grant,
            is_given_up: false,
            is_contended: false,
            is_expected_back: false,
        }
    }

    /// Records that the owner's call, which `began` then, has met other callers of the key.
    pub(in crate::process) fn note_contended_call(&mut self, began: CompactInstant) {
        let Grant { locker, queue, .. } = &*self.grant;
        self.is_contended = true;
        self.is_expected_back = locker.repeat_callers.on_call(&queue.key, began);
    }

    /// Records that the owner's call returns now.
    fn note_return(&self) {
        let Grant { locker, queue, .. } = &*self.grant;
        if self.is_contended {
            locker.repeat_callers.on_return(&queue.key, locker.now());
        }
    }

    /// Keeps the grant for the owner's next call, and returns whether it did.
    fn try_keep_turn(&self) -> bool {
        self.note_return();
        self.is_expected_back && self.grant.try_keep_turn()
    }

    /// Passes the grant on, or releases it and waits for the store's reply. It fails with `Lost` if
    /// the lease had ended, and then waits only if `max_hold` ended it. If it is cancelled, the
    /// release goes on in the background.
    pub(crate) async fn release(mut self) -> Result<()> {
        self.is_given_up = true;
        if self.grant.try_hand_off() {
            // The next holder's body is what all the waiters wait for, so it runs before whatever this
            // task does next. That gains about 5% in the benchmark's workload of 4 × 16 tasks.
            yield_to_other_tasks().await;
            return Ok(());
        }
        if self.try_keep_turn() {
            return Ok(());
        }
        let grant = &self.grant;
        let mut release = grant.begin_release();
        let loss = match (&mut release, grant.loss()) {
            (Some(release), Some(Loss::Released)) => match release.run().await {
                Ok(true) => {
                    if grant.locker.settings.await_release {
                        self.note_return();
                    }
                    return Ok(());
                }
                Ok(false) => Loss::NotOurs,
                Err(error) => return Err(error.for_key(grant.key())),
            },
            // The store still has the key after `max_hold`. Waiting for the release lets the call
            // return with the key free, whether the owner or the timer began that release.
            (Some(release), Some(Loss::MaxHold)) => {
                let _ = release.run().await;
                Loss::MaxHold
            }
            (None, Some(Loss::MaxHold)) => {
                Box::pin(grant.until_release_tried()).await;
                Loss::MaxHold
            }
            // Any other loss is reported at once. Either the key is no longer ours, or the store has
            // not answered the renewals and would probably not answer the release.
            (_, loss) => loss.unwrap_or(Loss::Released),
        };
        Err(loss.error(grant.key()))
    }
}

impl Drop for OwnedGrant {
    fn drop(&mut self) {
        if !self.is_given_up && !self.grant.try_hand_off() && !self.try_keep_turn() {
            drop(self.grant.begin_release());
        }
    }
}

impl Grant {
    /// Makes the head waiter the grant's owner, and returns whether it did.
    fn try_hand_off(self: &Arc<Self>) -> bool {
        // The mutex is held throughout, so that a loss comes wholly before the hand-off or after it.
        let state = self.state.lock();
        let suits = |next: &LockOptions| {
            next.allows_local_handoff()
                && next.ttl == self.requested_ttl
                && self.is_turn_going_on(&state)
        };
        let Some(wakers) = self.queue.hand_off(suits, || OwnedGrant::of(self.clone())) else {
            return false;
        };
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
        true
    }

    /// Whether another call of this process may still be given this grant.
    pub(super) fn is_turn_going_on(&self, state: &State) -> bool {
        state.allows_handoff
            && self.handle.max_ttl() >= self.ttl
            && self.now() - self.received_at < self.locker.settings.local_handoff
            && self.loss_in(state).is_none()
    }

    /// Ends the lease and returns its release, or `None` if the release has begun before.
    pub(super) fn begin_release(self: &Arc<Self>) -> Option<Release> {
        let mut state = self.state.lock();
        let is_logged = match state.phase {
            Phase::Held => false,
            Phase::Lost(_) => true,
            Phase::Released(_) => return None,
        };
        let loss = self.loss_in(&state);
        state.phase = Phase::Released(loss.unwrap_or(Loss::Released));
        // A key that is no longer ours must not be kept, nor be restored after a server's restart.
        let min_hold_until =
            (state.min_holds.until()).filter(|_| !matches!(loss, Some(Loss::NotOurs)));
        let stored_until = state.min_holds.stored_until();
        state.on_release_tried = matches!(loss, Some(Loss::MaxHold)).then(Arc::<Notify>::default);
        let on_tried = state.on_release_tried.clone();
        self.reset_timer(&mut state);
        // The body needs no wake-up. Either it has ended, or `mark_lost` has woken it.
        let (_body_waker, listeners) = (state.body_waker.take(), state.listeners.take());
        drop(state);
        if let Some(loss) = loss.filter(|_| !is_logged) {
            self.log_loss(loss);
        }
        listeners.inspect(|all| all.notify_waiters());

        self.queue.begin_release(self.mode, self.fairness_pause());
        let release = Release::new(PendingRelease {
            locker: self.locker.clone(),
            queue: self.queue.clone(),
            handle: self.handle.clone(),
            min_hold_until,
            expiry: stored_until.map_or(self.ttl, |until| self.ttl.max(until - self.received_at)),
            in_flight_acquire: None,
            expects_to_hold: loss.is_none(),
            is_tried: false,
            on_tried,
        });
        self.locker.drain.grants.done();
        Some(release)
    }

    /// Waits until the release that the timer began has finished its first request. That request
    /// may be queued behind many others, so the wait has a request timeout of its own.
    async fn until_release_tried(&self) {
        let Some(on_tried) = self.state.lock().on_release_tried.take() else {
            return;
        };
        let timeout = sleep(self.locker.settings.request_timeout);
        select(pin!(on_tried.notified()), pin!(timeout)).await;
    }

    /// Until when the next waiter here should stay away from the store.
    ///
    /// If the store has no queue, other processes poll, and one that acquires again at once would
    /// starve them. The pause is an eighth of the time that the key was held, divided by the number
    /// of holders that the lock admits.
    fn fairness_pause(&self) -> Option<CompactInstant> {
        if self.locker.capabilities.is_fair && self.handle.can_enqueue() {
            return None;
        }
        let now = self.now();
        let holders = self.mode.capacity().try_into().unwrap_or(u32::MAX);
        Some(now + ((now - self.received_at) / 8).min(MAX_FAIRNESS_PAUSE) / holders)
    }
}
