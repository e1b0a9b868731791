//! When a grant is renewed, and what the answer does to its deadline.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::{Expiry, Grant, Loss, State, earliest};
use crate::runtime::clock::{Clock, CompactInstant};
use crate::runtime::logging;

/// With this many renewals under way, one more gains nothing by going early.
const FULL_BEAT: usize = 128;

impl Grant {
    pub(super) fn renew_if_due(self: &Arc<Self>, state: &mut State, now: CompactInstant) {
        if state.renew_at.is_none_or(|at| at > now) {
            return;
        }
        if let Some(due) = self.off_beat(state).filter(|&due| due > now) {
            state.renew_at = Some(due);
            return;
        }
        let needed = state
            .expiry
            .is_none_or(|expiry| !state.lasts_to_its_end() || state.keep_until > Some(expiry.at));
        state.renew_at = needed.then(|| self.retry_at(state, self.ttl / 6));
        if needed {
            let grant = self.clone();
            self.store.renewals.fetch_add(1, Ordering::Relaxed);
            self.store.background.spawn(async move {
                grant.renew().await;
                grant.store.renewals.fetch_sub(1, Ordering::Relaxed);
            });
        }
    }

    /// The lease that a renewal sent at `sent` gains, and the expiry that it asks of the store.
    pub(super) fn renewal_terms(
        &self,
        state: &State,
        sent: CompactInstant,
    ) -> (Duration, Duration) {
        let to_end = state.end.map_or(Duration::MAX, |t| t - sent + self.grace());
        let lease = self.ttl.min(to_end);
        (
            lease,
            state.keep_until.map_or(lease, |t| lease.max(t - sent)),
        )
    }

    /// Sends one renewal. It does not wait for the one before, whose connection may be dead.
    async fn renew(self: &Arc<Self>) {
        let sent = self.now();
        let (lease, expiry) = {
            let state = self.state.lock();
            if state.finished {
                return;
            }
            self.renewal_terms(&state, sent)
        };
        let answer = self.store.in_time(self.handle.renew(expiry)).await;

        let mut state = self.state.lock();
        if self.loss_in(&state).is_some() || state.finished {
            return;
        }
        match answer {
            Ok(true) => {
                state.expiry = state.expiry.map(|old| old.max(Expiry::new(sent, lease)));
                state.renew_at = self.next_renewal(sent);
            }
            Ok(false) => {
                drop(state);
                return self.lose(Loss::Taken);
            }
            Err(error) => {
                let key = self.key().clone();
                logging::emit(move || tracing::debug!(key = &*key, %error, "a renewal failed"));
                let retry = (self.ttl / 20).min(Duration::from_millis(250));
                state.renew_at = earliest(state.renew_at, Some(self.retry_at(&state, retry)));
            }
        }
        self.arm(&mut state);
    }

    /// After `pause`, or sooner if the deadline is near.
    fn retry_at(&self, state: &State, pause: Duration) -> CompactInstant {
        let now = self.now();
        let left = state
            .expiry
            .map_or(Duration::MAX, |expiry| expiry.safe - now);
        now + pause.min(left / 3 + Duration::from_millis(1))
    }

    /// A third of `ttl` after `sent`, moved back to a common beat so that renewals travel together.
    pub(super) fn next_renewal(&self, sent: CompactInstant) -> Option<CompactInstant> {
        if self.store.capabilities.clock == Clock::Tokio {
            return None;
        }
        let beat = (self.ttl / 64).min(Duration::from_secs(1));
        Some((sent + self.ttl / 3).floor(beat))
    }

    /// When the renewal is really due, if it was moved back to a beat that is full. Thousands at
    /// one beat would each take a task's memory while they waited for the store.
    fn off_beat(&self, state: &State) -> Option<CompactInstant> {
        let sent = state.expiry?.at - self.ttl;
        let is_full = self.store.renewals.load(Ordering::Relaxed) >= FULL_BEAT;
        (is_full && state.renew_at == self.next_renewal(sent)).then(|| sent + self.ttl / 3)
    }
}
