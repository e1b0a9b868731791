//! Tells that a new reader or permit holder has the key, without reading a long queue.
//!
//! The server can list a node's children only all at once. If every reader did that, N readers would
//! read N² / 2 names.
//!
//! # Algorithm
//!
//! A key with a long queue has a *counter* for the mode, which is an empty node beside the lock node.
//! A *counted* child is created in one transaction with a write to that counter. Every new child raises
//! the sequence number by one, but only a counted child of this mode also raises the counter's version.
//! So if two counted children have the same difference between those numbers, every child that was
//! created between them has their mode.
//!
//! 1. A handle creates a counted child, and notes that difference in a [`Mark`].
//! 2. If this `Locker` has seen a holder with an equal mark, only this mode is ahead of the new child.
//!    The child then holds the key, provided that the mode allows as many as the node has children.
//! 3. Otherwise the queue decides, as for any other child. Handles that need it at the same time share
//!    one read.
//!
//! A child that is not counted, such as a writer's or one of release 0.1.0, changes the difference. So
//! it is never overlooked, and costs each `Locker` one read.
//!
//! # Invariants
//!
//! - Nothing writes to a counter except the transaction that creates a counted child of its key and mode.
//! - Two marks are equal only if neither the lock node nor the counter was created again between them.
//!   The server may therefore remove a counter at any time.
//! - A child that has only its own mode ahead of it stays so, because new children join at the back.
//!   So what is recorded here never becomes wrong, and it holds for every session.
//! - A queue decides only for a child that is in it, so it was read after that child was created.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use zookeeper_client::Stat;

use super::queue::{Entry, Queue};
use crate::runtime::collections::shrink_if_sparse;
use crate::types::error::Result;
use crate::types::options::Mode;

/// A queue with fewer children is cheap to read, and is not worth a counter.
const LONG_QUEUE: usize = 32;

/// The counters that the handles of one `Locker` use, by their paths.
#[derive(Default)]
pub(super) struct Counters(Mutex<HashMap<String, Weak<Counter>>>);

/// What one `Locker` knows about the children of one key and mode. Each of its handles has a reference.
pub(super) struct Counter {
    pub(super) path: String,
    capacity: usize,
    /// How many children the lock node had when it was last seen. No grant depends on this.
    queue_length: AtomicUsize,
    /// The mark of the last counted child that a queue showed as a holder.
    holder_mark: Mutex<Option<Mark>>,
    /// The queue as it was last read for a counted child. The mutex is held during a read.
    queue: tokio::sync::Mutex<Option<Arc<Queue>>>,
    counters: Arc<Counters>,
}

/// What the server has reported about a new counted child.
pub(super) struct CountedChild {
    pub(super) entry: Entry,
    /// The counter, as the child's transaction left it.
    pub(super) counter: Stat,
    /// The lock node, at some time after that transaction.
    pub(super) lock_node: Option<Stat>,
}

#[derive(Clone, Copy, PartialEq)]
struct Mark {
    /// The id of the transaction that created the lock node.
    lock_node: i64,
    /// The id of the transaction that created the counter.
    counter: i64,
    /// The child's sequence number, less the counter's version.
    difference: i64,
}

impl CountedChild {
    fn mark(&self) -> Option<Mark> {
        // A lock node that is newer than the child is not the one that the child was created in.
        let lock_node = self.lock_node.filter(|it| it.czxid < self.counter.mzxid)?;
        (!self.entry.has_overflowed()).then(|| Mark {
            lock_node: lock_node.czxid,
            counter: self.counter.czxid,
            difference: i64::from(self.entry.sequence) - i64::from(self.counter.version),
        })
    }

    fn queue_length(&self) -> Option<usize> {
        self.lock_node?.num_children.try_into().ok()
    }
}

impl Counters {
    /// The counter for `mode` beside the lock node at `lock_path`, or `None` if the mode allows only
    /// one holder.
    pub(super) fn get(self: &Arc<Self>, lock_path: &str, mode: Mode) -> Option<Arc<Counter>> {
        let capacity = Some(mode.capacity()).filter(|&it| it > 1)?;
        let path = format!("{lock_path}.{}", mode.stored_name());
        let mut counters = self.0.lock();
        if let Some(counter) = counters.get(&path).and_then(Weak::upgrade) {
            return Some(counter);
        }
        let counter = Arc::new(Counter {
            path: path.clone(),
            capacity,
            queue_length: AtomicUsize::new(0),
            holder_mark: Mutex::default(),
            queue: Default::default(),
            counters: self.clone(),
        });
        counters.insert(path, Arc::downgrade(&counter));
        Some(counter)
    }
}

impl Counter {
    /// Whether the queue is long, or this `Locker` has enough handles to make it so.
    pub(super) fn is_worth_using(self: &Arc<Self>) -> bool {
        self.queue_length.load(Relaxed).max(Arc::strong_count(self)) >= LONG_QUEUE
    }

    pub(super) fn record_queue_length(&self, length: usize) {
        self.queue_length.store(length, Relaxed);
    }

    /// Returns `None` if `child` is known to hold the key. Otherwise it returns a queue that was read
    /// after the child was created, either for another handle or by `read_queue`, which must send nothing
    /// until it is polled.
    pub(super) async fn queue_unless_holder(
        &self,
        child: &CountedChild,
        read_queue: impl Future<Output = Result<Queue>>,
    ) -> Result<Option<Arc<Queue>>> {
        self.record_queue_length(child.queue_length().unwrap_or(0));
        if self.is_known_holder(child) {
            return Ok(None);
        }
        let mut last_read = self.queue.lock().await;
        // The handle that had the mutex may have recorded an equal mark.
        if self.is_known_holder(child) {
            return Ok(None);
        }
        let queue = match &*last_read {
            Some(queue) if queue.position(&child.entry).is_some() => queue.clone(),
            _ => last_read.insert(Arc::new(read_queue.await?)).clone(),
        };
        let position = queue.position(&child.entry);
        if position.is_some_and(|it| queue.is_holder(it)) {
            *self.holder_mark.lock() = child.mark();
        }
        Ok(Some(queue))
    }

    fn is_known_holder(&self, child: &CountedChild) -> bool {
        let has_room = child.queue_length().is_some_and(|it| it <= self.capacity);
        has_room && (child.mark()).is_some_and(|mark| Some(mark) == *self.holder_mark.lock())
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        let mut counters = self.counters.0.lock();
        // A new counter may have taken the path since the last reference to this one was dropped.
        if (counters.get(&self.path)).is_some_and(|it| it.strong_count() == 0) {
            counters.remove(&self.path);
            shrink_if_sparse(&mut counters);
        }
    }
}
