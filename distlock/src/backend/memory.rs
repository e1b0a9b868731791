//! `memory://`: a store that lives inside one `Locker`.
//!
//! # Algorithm
//!
//! A table maps each taken key to its holders. An acquire adds its handle to them if the mode has
//! room, and a release removes it and wakes the waiter. Grants never expire. A release that must
//! keep the key for `min_hold` leaves an end time, which counts as a holder until it has passed.
//!
//! The store has no wait queue. The `Locker`'s own queue already orders its tasks, and lets only
//! the head waiter come here, so each key needs room for one waker.
//!
//! # Invariants
//!
//! - All the holders of a key have the same mode, and together with the end times that have not
//!   passed there are at most `Mode::capacity` of them.
//! - One mutex protects the whole table. Wakers and loss listeners are called only after it has
//!   been unlocked. It is the mutex of `runtime::sync`, so that the model check can switch threads
//!   at each use.

use std::collections::HashMap;
use std::future::ready;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::url::StoreUrl;
use super::{
    AcquireResult, Backend, BackendFuture, Capabilities, LockHandle, LossListener, Validity,
};
use crate::runtime::clock::{Clock, CompactInstant};
use crate::runtime::sync::Mutex;
use crate::types::error::Result;
use crate::types::options::{LockOptions, Mode};
use crate::types::status::{Holder, Status};

/// A table with fewer entries than this is not swept again.
const MIN_SWEEP_SIZE: usize = 64;

/// When a waiter tries again if no `min_hold` is running. It can be long, because a release always
/// notifies the waiter.
const FALLBACK_RETRY: Duration = Duration::from_secs(3600);

pub(super) fn open(store_url: &StoreUrl) -> Result<Box<dyn Backend>> {
    store_url.finish()?;
    Ok(Box::new(MemoryBackend(Arc::default())))
}

struct MemoryBackend(Arc<Shared>);

/// What the backend and all its handles share.
#[derive(Default)]
struct Shared {
    table: Mutex<Table>,
    /// The source of both handle ids and fencing numbers. It is used without the mutex.
    counter: AtomicU64,
}

#[derive(Default)]
struct Table {
    locks: HashMap<Arc<str>, KeyState>,
    /// Nothing removes a key at the moment its `min_hold` ends. An acquire removes all such keys
    /// once the table has grown to this size.
    sweep_at: usize,
}

/// One key of the table. The table's mutex protects every field.
struct KeyState {
    mode: Mode,
    /// When the key last went from free to taken.
    since: CompactInstant,
    /// The id of each holder's handle, and its listener once it has one. A force release calls the
    /// listeners, because no renewal runs here that would find the loss.
    holders: Vec<(u64, Option<Weak<dyn LossListener>>)>,
    /// The end of `min_hold` for each holder that released the key before then.
    kept_until: Vec<CompactInstant>,
    /// Is set by a refused acquire and taken by a release. To a waiter, `None` therefore means that
    /// there has been a release since its last try.
    waiter: Option<Waker>,
}

impl KeyState {
    /// Counts the holders and the running `min_hold`s, and forgets those that have ended.
    fn count_taken(&mut self, now: CompactInstant) -> usize {
        self.kept_until.retain(|&until| until > now);
        self.holders.len() + self.kept_until.len()
    }

    fn status(&mut self, key: &str) -> Option<Status> {
        let now = Clock::Tokio.now();
        let taken = self.count_taken(now);
        (taken > 0).then(|| Status {
            key: key.to_owned(),
            holder: Some(Holder::this_process().clone()),
            holders: vec![Holder::this_process().clone(); taken],
            is_released: self.holders.is_empty(),
            held_for: Some(now - self.since),
            time_left: (self.kept_until.iter().max())
                .filter(|_| self.holders.is_empty())
                .map(|&until| until - now),
            waiters: 0,
        })
    }

    fn holder_index(&self, handle_id: u64) -> Option<usize> {
        self.holders.iter().position(|(id, _)| *id == handle_id)
    }

    fn has_room_for(&mut self, mode: Mode, now: CompactInstant) -> bool {
        let taken = self.count_taken(now);
        taken == 0 || (self.mode == mode && taken < mode.capacity())
    }
}

impl Shared {
    fn next_number(&self) -> u64 {
        self.counter.fetch_add(1, Ordering::SeqCst) + 1
    }
}

impl Backend for MemoryBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            is_fair: true,
            is_serverless: true,
            wakes_before_timeout: false,
            clock: Clock::Tokio,
        }
    }

    fn ping(&self) -> BackendFuture<'_, ()> {
        Box::pin(ready(Ok(())))
    }

    fn handle(&self, key: &Arc<str>, options: &LockOptions) -> Arc<dyn LockHandle> {
        Arc::new(MemoryHandle {
            shared: self.0.clone(),
            key: key.clone(),
            id: self.0.next_number(),
            mode: options.mode,
        })
    }

    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        let mut table = self.0.table.lock();
        let status = table.locks.get_mut(key).and_then(|lock| lock.status(key));
        Box::pin(ready(Ok(status)))
    }

    fn list<'a>(&'a self, start: &'a str) -> BackendFuture<'a, Vec<Status>> {
        let mut table = self.0.table.lock();
        let locks = (table.locks.iter_mut()).filter(|(key, _)| key.starts_with(start));
        let statuses = locks.filter_map(|(key, lock)| lock.status(key));
        Box::pin(ready(Ok(statuses.collect())))
    }

    fn force_release<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        let lock = self.0.table.lock().locks.remove(key);
        let status = lock.and_then(|mut lock| {
            let status = lock.status(key);
            let listeners = lock
                .holders
                .into_iter()
                .filter_map(|(_, listener)| listener?.upgrade());
            listeners.for_each(LossListener::on_lost);
            lock.waiter.into_iter().for_each(Waker::wake);
            status
        });
        Box::pin(ready(Ok(status)))
    }
}

struct MemoryHandle {
    shared: Arc<Shared>,
    key: Arc<str>,
    id: u64,
    mode: Mode,
}

impl MemoryHandle {
    fn holds_key(&self) -> bool {
        let table = self.shared.table.lock();
        let lock = table.locks.get(&self.key);
        lock.is_some_and(|lock| lock.holder_index(self.id).is_some())
    }

    fn acquire_now(&self) -> AcquireResult {
        let now = Clock::Tokio.now();
        let mut table = self.shared.table.lock();
        if table.locks.len() >= table.sweep_at {
            table.locks.retain(|_, lock| lock.count_taken(now) > 0);
            table.sweep_at = MIN_SWEEP_SIZE.max(table.locks.len() * 2);
        }
        let lock = table.locks.entry(self.key.clone()).or_insert(KeyState {
            mode: self.mode,
            since: now,
            holders: Vec::new(),
            kept_until: Vec::new(),
            waiter: None,
        });
        if !lock.has_room_for(self.mode, now) {
            // `poll_notification` replaces this placeholder. A release that comes before then takes
            // it, so the notification is not lost.
            lock.waiter = Some(Waker::noop().clone());
            let min_hold_left = lock.kept_until.iter().min().map(|&until| until - now);
            return AcquireResult::Busy {
                holder: Some(Holder::this_process().clone()),
                retry: Some(min_hold_left.unwrap_or(FALLBACK_RETRY)),
            };
        }
        if lock.count_taken(now) == 0 {
            (lock.mode, lock.since) = (self.mode, now);
        }
        lock.holders.push((self.id, None));
        AcquireResult::Granted(Validity::Unlimited)
    }

    /// Returns whether the key was ours.
    fn release_now(&self, keep: Duration) -> bool {
        let now = Clock::Tokio.now();
        let mut table = self.shared.table.lock();
        let Some(lock) = table.locks.get_mut(&self.key) else {
            return false;
        };
        let Some(index) = lock.holder_index(self.id) else {
            return false;
        };
        lock.holders.swap_remove(index);
        lock.kept_until.push(now + keep);
        let waiter = lock.waiter.take();
        if lock.count_taken(now) == 0 {
            table.locks.remove(&self.key);
        }
        drop(table);
        waiter.into_iter().for_each(Waker::wake);
        true
    }
}

impl LockHandle for MemoryHandle {
    fn try_acquire(self: Arc<Self>, _enqueue: bool) -> BackendFuture<'static, AcquireResult> {
        Box::pin(async move { Ok(self.acquire_now()) })
    }

    fn poll_notification(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut table = self.shared.table.lock();
        match table
            .locks
            .get_mut(&self.key)
            .and_then(|lock| lock.waiter.as_mut())
        {
            Some(waiter) => {
                waiter.clone_from(cx.waker());
                Poll::Pending
            }
            None => Poll::Ready(()),
        }
    }

    fn on_loss(&self, listener: Weak<dyn LossListener>) {
        let mut table = self.shared.table.lock();
        if let Some(lock) = table.locks.get_mut(&self.key)
            && let Some(index) = lock.holder_index(self.id)
        {
            lock.holders[index].1 = Some(listener);
            return;
        }
        // A force release came between the grant and this call.
        drop(table);
        if let Some(listener) = listener.upgrade() {
            listener.on_lost();
        }
    }

    fn renew(&self, _expiry: Duration) -> BackendFuture<'_, bool> {
        Box::pin(ready(Ok(self.holds_key())))
    }

    fn fence(&self) -> BackendFuture<'_, Option<u64>> {
        // The number is taken first. If the key is still ours after that, every later holder gets
        // a higher one.
        let number = self.shared.next_number();
        Box::pin(ready(Ok(self.holds_key().then_some(number))))
    }

    fn release(self: Arc<Self>, keep: Duration) -> BackendFuture<'static, bool> {
        Box::pin(ready(Ok(self.release_now(keep))))
    }

    fn needs_release(&self) -> bool {
        self.holds_key()
    }
}
