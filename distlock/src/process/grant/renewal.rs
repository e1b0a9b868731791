//! When a grant is renewed, and what the reply does to its deadline.
//!
//! # Algorithm
//!
//! A renewal is due a third of `ttl` after the last successful request was sent. That time is
//! rounded down to a common interval, so that the renewals of many locks are sent as one batch.
//!
//! Each renewal is a task on the background thread. If it has no reply after a sixth of `ttl`,
//! another is sent beside it, because the first one's connection may be dead. If it fails, the next
//! comes sooner. Retries come closer together as the deadline nears.
//!
//! # Invariants
//!
//! - A reply moves the deadline only later, and only while the lease still holds.
//! - The new deadline counts from when that same renewal was sent.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::{Expiry, Grant, Loss, Phase, State};
use crate::runtime::clock::{Clock, CompactInstant, earliest};
use crate::runtime::logging;

/// With this many renewals in flight, sending another one early makes no batch more efficient.
const MAX_BATCH: usize = 128;

impl Grant {
    /// Starts a renewal if its time has come, and schedules the one after it.
    pub(super) fn renew_if_due(self: &Arc<Self>, state: &mut State, now: CompactInstant) {
        if state.renew_at.is_none_or(|at| at > now) {
            return;
        }
        if let Some(later) = self.unbatched_time(state).filter(|&later| later > now) {
            state.renew_at = Some(later);
            return;
        }
        // A lock that does not expire is renewed too, because that is how its loss is noticed.
        let is_needed = state.expiry.is_none_or(|expiry| {
            !state.covers_max_hold() || state.min_holds.until() > Some(expiry.at)
        });
        state.renew_at = is_needed.then(|| self.retry_at(state, self.ttl / 6));
        if is_needed {
            let grant = self.clone();
            (self.locker.renewals_in_flight).fetch_add(1, Ordering::Relaxed);
            self.locker.background.spawn(async move {
                grant.renew().await;
                (grant.locker.renewals_in_flight).fetch_sub(1, Ordering::Relaxed);
            });
        }
    }

    /// For a renewal that is sent at `sent`, returns the lease that it gains and the expiry that it
    /// requests from the store. `max_hold` shortens both, and `min_hold` lengthens the expiry.
    pub(super) fn renewal_durations(
        &self,
        state: &State,
        sent: CompactInstant,
    ) -> (Duration, Duration) {
        let lease = match state.max_hold_until {
            Some(until) => self.ttl.min(until - sent + self.stop_grace()),
            None => self.ttl,
        };
        let min_hold_left = state.min_holds.until().map(|until| until - sent);
        (lease, lease.max(min_hold_left.unwrap_or_default()))
    }

    /// Sends one renewal, and applies its reply.
    async fn renew(self: &Arc<Self>) {
        let sent = self.now();
        let (lease, expiry) = {
            let state = self.state.lock();
            if matches!(state.phase, Phase::Released(_)) {
                return;
            }
            self.renewal_durations(&state, sent)
        };
        let reply = self.locker.with_timeout(self.handle.renew(expiry)).await;

        let mut state = self.state.lock();
        if self.loss_in(&state).is_some() {
            return;
        }
        match reply {
            Ok(true) => {
                state.expiry = state.expiry.map(|old| old.max(Expiry::new(sent, lease)));
                state.renew_at = self.next_renewal(sent);
            }
            Ok(false) => {
                drop(state);
                return self.mark_lost(Loss::NotOurs);
            }
            Err(error) => {
                // On the background thread this only queues the event, so the mutex may be held.
                let key = self.key().clone();
                logging::emit(move || tracing::debug!(key = &*key, %error, "a renewal failed"));
                let pause = (self.ttl / 20).min(Duration::from_millis(250));
                state.renew_at = earliest(state.renew_at, Some(self.retry_at(&state, pause)));
            }
        }
        self.reset_timer(&mut state);
    }

    /// The time after `pause`, or after a third of what is left of the lease if that is sooner.
    fn retry_at(&self, state: &State, pause: Duration) -> CompactInstant {
        let now = self.now();
        let time_left = (state.expiry).map_or(Duration::MAX, |expiry| expiry.safe_until - now);
        now + pause.min(time_left / 3 + Duration::from_millis(1))
    }

    /// When to renew after a successful request that was sent at `sent`.
    ///
    /// It is `None` on tokio's clock, which only `memory://` uses. Its locks never expire, and it
    /// reports a loss itself.
    pub(super) fn next_renewal(&self, sent: CompactInstant) -> Option<CompactInstant> {
        if self.locker.capabilities.clock == Clock::Tokio {
            return None;
        }
        let batch_interval = (self.ttl / 64).min(Duration::from_secs(1));
        Some((sent + self.ttl / 3).floor(batch_interval))
    }

    /// Renewals run slightly early so that they can be batched. If [`MAX_BATCH`] are in flight
    /// already, this returns the renewal's original, later time. Otherwise thousands could start
    /// together, and each would take a task's memory while it waited for the store.
    fn unbatched_time(&self, state: &State) -> Option<CompactInstant> {
        let sent = state.expiry?.at - self.ttl;
        let is_full = self.locker.renewals_in_flight.load(Ordering::Relaxed) >= MAX_BATCH;
        (is_full && state.renew_at == self.next_renewal(sent)).then(|| sent + self.ttl / 3)
    }
}
