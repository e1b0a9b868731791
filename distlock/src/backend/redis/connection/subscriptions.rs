//! The channels that one connection listens on for a while, beyond its own.
//!
//! In a cluster a sharded channel must share its lock's slot, so there is one for each slot that
//! has a waiter. Each poll of a waiter renews it, and one that nobody renews is dropped.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Several polls long.
const UNUSED: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Subscriptions(HashMap<Arc<[u8]>, Instant>);

impl Subscriptions {
    /// Whether `channel` has yet to be subscribed to.
    pub(crate) fn want(&mut self, channel: &Arc<[u8]>) -> bool {
        self.0.insert(channel.clone(), Instant::now()).is_none()
    }

    pub(crate) fn ended(&mut self, channel: &[u8]) {
        self.0.remove(channel);
    }

    pub(crate) fn take_unused(&mut self) -> Vec<Arc<[u8]>> {
        let unused = self.0.extract_if(|_, used| used.elapsed() > UNUSED);
        let unused = unused.map(|(channel, _)| channel).collect();
        self.0.shrink_to(self.0.len() * 2);
        unused
    }
}
