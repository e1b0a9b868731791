//! The queue's part in a batch: how many grants the head requests at once, and who gets them.
//!
//! # Algorithm
//!
//! A grant at the first try shows that the key may have room for more. The next head then requests
//! grants for the waiters behind it too, as far as they have its options. The batches grow while all
//! their tries are granted. After any refusal, the head goes back to trying alone. So the refused
//! tries are at most a fixed multiple of the granted ones.
//!
//! # Invariants
//!
//! - The grants go to the waiters in order of arrival, whichever of the tries were granted.
//! - A batch ends before the first waiter with other options, so no reader overtakes a writer.

use std::iter::successors;

use super::{Contention, WaitQueue};
use crate::types::options::LockOptions;

/// With this growth, 500 callers need three round trips.
const GROWTH: usize = 32;

/// A slow store must be able to answer this many requests within one request timeout.
const MAX_BATCH_SIZE: usize = 512;

/// How many tries may be sent together after this many were granted together.
pub(crate) fn next_batch_size(granted: usize) -> usize {
    (granted * GROWTH).clamp(1, MAX_BATCH_SIZE)
}

impl<G, A> WaitQueue<G, A> {
    /// Counts a grant of a batch. This must come before the grant's release can begin.
    pub(in crate::process) fn on_granted_in_batch(&self) {
        self.state.lock().holders += 1;
    }

    /// Counts the release of a batch's try that was not granted.
    /// [`on_release_tried`](Self::on_release_tried) must follow.
    pub(in crate::process) fn on_abandoned_in_batch(&self) {
        self.state.lock().releases_begun += 1;
    }

    /// Gives the grants of a batch of `size` tries to the first waiters, beginning with the head. It
    /// returns those whose waiters have left meanwhile.
    pub(in crate::process) fn distribute(
        &self,
        options: &LockOptions,
        mut grants: Vec<G>,
        size: usize,
    ) -> Vec<G> {
        self.update(|state, wakers| {
            let contention = state.contention();
            contention.set_batch_limit(if grants.len() == size { size } else { 0 });
            while let Some(head) = contention.waiters.head()
                && contention.waiters[head].attempt_key.options == *options
                && let Some(grant) = grants.pop()
            {
                contention.complete(head, Ok(grant), wakers);
            }
            state.wake_head(wakers);
            grants
        })
    }
}

impl<G, A> Contention<G, A> {
    /// `granted` is the number of tries that were just granted together, or zero after a refusal.
    pub(super) fn set_batch_limit(&mut self, granted: usize) {
        self.batch_limit = next_batch_size(granted);
    }

    /// How many grants the waiter at `head` should request, while this process has `holders`. If
    /// that waiter is dropped before the replies, the next one tries alone.
    pub(super) fn begin_batch(&mut self, head: usize, holders: u32) -> usize {
        let limit = std::mem::replace(&mut self.batch_limit, 1);
        if self.attempt.is_some() || self.last_error.is_some() {
            return 1;
        }
        let options = |index: usize| &self.waiters[index].attempt_key.options;
        let room = (options(head).mode.capacity()).saturating_sub(holders as usize);
        successors(Some(head), |&index| self.waiters.next(index))
            .take(limit.min(room))
            .take_while(|&index| options(index) == options(head))
            .count()
    }
}
