//! The map from a key to its wait queue.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use super::{State, WaitQueue};
use crate::runtime::collections::shrink_if_sparse;
use crate::runtime::sync::Mutex;

/// The queues by key. A queue exists only while a waiter, a grant or a release refers to it.
pub(in crate::process) struct WaitQueues<G, A>(Mutex<QueuesByKey<G, A>>);

type QueuesByKey<G, A> = HashMap<Arc<str>, Weak<WaitQueue<G, A>>>;

impl<G, A> WaitQueues<G, A> {
    pub(in crate::process) fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(HashMap::new())))
    }

    /// The queue of `key`, which is created if nothing refers to one.
    pub(in crate::process) fn get(self: &Arc<Self>, key: &Arc<str>) -> Arc<WaitQueue<G, A>> {
        let mut queues = self.0.lock();
        let entry = queues.entry(key.clone()).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let queue = Arc::new(WaitQueue {
                key: key.clone(),
                queues: self.clone(),
                state: Mutex::new(State::new()),
            });
            *entry = Arc::downgrade(&queue);
            queue
        })
    }

    #[cfg(test)]
    pub(in crate::process) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// The queue of `key`, if anything refers to one.
    pub(in crate::process) fn find(&self, key: &str) -> Option<Arc<WaitQueue<G, A>>> {
        self.0.lock().get(key).and_then(Weak::upgrade)
    }

    pub(in crate::process) fn waiter_count(&self, key: &str) -> usize {
        self.find(key).map_or(0, |queue| {
            let state = queue.state.lock();
            let queued = state.contention.as_ref().map_or(0, |it| it.waiters.len());
            queued + usize::from(state.has_uncontended)
        })
    }
}

impl<G, A> Drop for WaitQueue<G, A> {
    fn drop(&mut self) {
        let mut queues = self.queues.0.lock();
        match queues.remove_entry(&self.key) {
            // Another task created a new queue for the key before this one got the mutex.
            Some((key, newer)) if newer.strong_count() > 0 => drop(queues.insert(key, newer)),
            _ => shrink_if_sparse(&mut queues),
        }
    }
}
