//! The channels that a connection subscribes to temporarily, besides its own channel.
//!
//! On a cluster a sharded channel must be in its lock's slot, so there is one for each slot that
//! has a waiter. With `layout=redisson` there is one for each lock that has a waiter. Each poll of
//! a waiter marks its channel as used, and the connection unsubscribes from those that are not.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long an unused subscription is kept. A waiter polls several times within this, unless it has
/// asked for the subscription to last longer.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);

/// The time until which each channel is in use. Only the connection's task has access.
#[derive(Default)]
pub(super) struct Subscriptions(HashMap<Arc<[u8]>, Instant>);

impl Subscriptions {
    /// Marks `channel` as used for `duration`, and returns whether the connection must still subscribe
    /// to it.
    pub(super) fn touch(&mut self, channel: &Arc<[u8]>, duration: Duration) -> bool {
        let known = self.0.get(channel).copied();
        let until = Instant::now() + duration;
        (self.0).insert(channel.clone(), known.map_or(until, |it| it.max(until)));
        known.is_none()
    }

    /// Forgets a subscription that failed or that the server ended, so that its next use repeats
    /// it.
    pub(super) fn remove(&mut self, channel: &[u8]) {
        self.0.remove(channel);
    }

    /// Removes and returns the channels that have been idle for too long.
    pub(super) fn take_unused(&mut self) -> Vec<Arc<[u8]>> {
        let unused = self.0.extract_if(|_, used| used.elapsed() > IDLE_TIMEOUT);
        let unused = unused.map(|(channel, _)| channel).collect();
        self.0.shrink_to(self.0.len() * 2);
        unused
    }
}
