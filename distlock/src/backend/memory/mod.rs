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
//! `outage.rs` simulates an outage for `testing::set_down`.
//!
//! # Invariants
//!
//! - All the holders of a key have the same mode, and together with the end times that have not
//!   passed there are at most `Mode::capacity` of them.
//! - One mutex protects the whole table. Wakers and loss listeners are called only after it has
//!   been unlocked. It is the mutex of `runtime::sync`, so that the model check can switch threads
//!   at each use.

mod outage;

use std::collections::HashMap;
use std::future::ready;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use self::outage::Outage;
use super::url::StoreUrl;
use super::{
    AcquireResult, Backend, BackendFuture, Capabilities, LockHandle, LossListener, Validity,
};
use crate::runtime::clock::{Clock, CompactInstant};
use crate::runtime::sync::Mutex;
use crate::types::error::{Error, Result};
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
    /// Whether requests fail. It changes only under the mutex.
    is_down: AtomicBool,
    /// Is locked before `table`, from when an outage removes holders until they have been told. So
    /// the store cannot come back, and grant their keys, while their leases still seem valid.
    reporting: Mutex<()>,
}

#[derive(Default)]
struct Table {
    locks: HashMap<Arc<str>, KeyState>,
    /// Nothing removes a key at the moment its `min_hold` ends. An acquire removes all such keys
    /// once the table has grown to this size.
    sweep_at: usize,
    outage: Option<Outage>,
}

/// One handle that holds a key.
struct Hold {
    handle_id: u64,
    ttl: Duration,
    /// The key stays taken until then if an outage ends the lease.
    min_hold_until: CompactInstant,
    /// Is called by a force release or an outage, because no renewal runs that would find the loss.
    listener: Option<Weak<dyn LossListener>>,
}

impl Hold {
    fn report_loss(self) {
        let listener = self.listener.and_then(|listener| listener.upgrade());
        listener.into_iter().for_each(LossListener::on_lost);
    }
}

/// One key of the table. The table's mutex protects every field.
struct KeyState {
    mode: Mode,
    /// When the key last went from free to taken.
    since: CompactInstant,
    holders: Vec<Hold>,
    /// The end of `min_hold` for each holder that released the key before then.
    kept_until: Vec<CompactInstant>,
    /// Is set by a refused acquire and taken by a release or an outage. To a waiter, `None`
    /// therefore means that there has been one of those since its last try.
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
        self.holders
            .iter()
            .position(|hold| hold.handle_id == handle_id)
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

    fn is_down(&self) -> bool {
        self.is_down.load(Ordering::SeqCst)
    }

    fn require_up(&self) -> Result<()> {
        match self.is_down() {
            true => Err(Error::unavailable("the memory:// store is set down")),
            false => Ok(()),
        }
    }

    /// Runs `request` under the mutex, unless the store is down.
    fn request<T>(&self, request: impl FnOnce(&mut Table) -> T) -> Result<T> {
        let mut table = self.table.lock();
        self.require_up().map(|()| request(&mut table))
    }
}

impl Backend for MemoryBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            is_fair: true,
            is_serverless: true,
            wakes_before_timeout: false,
            allows_poll_in_waker: false,
            clock: Clock::Tokio,
        }
    }

    fn ping(&self) -> BackendFuture<'_, ()> {
        Box::pin(ready(self.0.require_up()))
    }

    fn handle(&self, key: &Arc<str>, options: &LockOptions) -> Arc<dyn LockHandle> {
        Arc::new(MemoryHandle {
            shared: self.0.clone(),
            key: key.clone(),
            id: self.0.next_number(),
            mode: options.mode,
            ttl: options.ttl,
            min_hold: options.min_hold,
        })
    }

    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        let status = self
            .0
            .request(|table| table.locks.get_mut(key)?.status(key));
        Box::pin(ready(status))
    }

    fn list<'a>(&'a self, start: &'a str) -> BackendFuture<'a, Vec<Status>> {
        Box::pin(ready(self.0.request(|table| {
            let locks = (table.locks.iter_mut()).filter(|(key, _)| key.starts_with(start));
            locks.filter_map(|(key, lock)| lock.status(key)).collect()
        })))
    }

    fn force_release<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        let lock = self.0.request(|table| table.locks.remove(key));
        Box::pin(ready(lock.map(|lock| {
            let mut lock = lock?;
            let status = lock.status(key);
            lock.holders.into_iter().for_each(Hold::report_loss);
            lock.waiter.into_iter().for_each(Waker::wake);
            status
        })))
    }

    fn set_down(&self, is_down: bool) -> bool {
        match is_down {
            true => self.0.begin_outage(),
            false => self.0.end_outage(),
        }
        true
    }
}

struct MemoryHandle {
    shared: Arc<Shared>,
    key: Arc<str>,
    id: u64,
    mode: Mode,
    ttl: Duration,
    min_hold: Duration,
}

impl MemoryHandle {
    fn holds_key(&self) -> bool {
        let table = self.shared.table.lock();
        let lock = table.locks.get(&self.key);
        lock.is_some_and(|lock| lock.holder_index(self.id).is_some())
    }

    /// Calls `change` with our hold, and returns whether there is one.
    fn request_as_holder(&self, change: impl FnOnce(&mut Hold)) -> Result<bool> {
        self.shared.request(|table| {
            let mut holds = table
                .locks
                .get_mut(&self.key)
                .into_iter()
                .flat_map(|lock| &mut lock.holders);
            holds
                .find(|hold| hold.handle_id == self.id)
                .map(change)
                .is_some()
        })
    }

    fn acquire_now(&self, table: &mut Table) -> AcquireResult {
        let now = Clock::Tokio.now();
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
        lock.holders.push(Hold {
            handle_id: self.id,
            ttl: self.ttl,
            min_hold_until: now + self.min_hold,
            listener: None,
        });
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
        Box::pin(async move { self.shared.request(|table| self.acquire_now(table)) })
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

    /// No lease is honoured during an outage. That prevents a local hand-off, which would let a
    /// release and an acquire succeed.
    fn max_ttl(&self) -> Duration {
        match self.shared.is_down() {
            true => Duration::ZERO,
            false => Duration::MAX,
        }
    }

    fn on_loss(&self, listener: Weak<dyn LossListener>) {
        let mut table = self.shared.table.lock();
        if let Some(lock) = table.locks.get_mut(&self.key)
            && let Some(index) = lock.holder_index(self.id)
        {
            lock.holders[index].listener = Some(listener);
            return;
        }
        // A force release or an outage came between the grant and this call.
        drop(table);
        if let Some(listener) = listener.upgrade() {
            listener.on_lost();
        }
    }

    fn renew(&self, _expiry: Duration) -> BackendFuture<'_, bool> {
        Box::pin(ready(self.request_as_holder(|_| {})))
    }

    fn set_min_hold(&self, min_hold: Duration) -> BackendFuture<'_, bool> {
        let until = Clock::Tokio.now() + min_hold;
        let extend = |hold: &mut Hold| hold.min_hold_until = hold.min_hold_until.max(until);
        Box::pin(ready(self.request_as_holder(extend)))
    }

    fn fence(&self) -> BackendFuture<'_, Option<u64>> {
        // The number is taken first. If the key is still ours after that, every later holder gets
        // a higher one.
        let number = self.shared.next_number();
        let is_ours = self.request_as_holder(|_| {});
        Box::pin(ready(is_ours.map(|is_ours| is_ours.then_some(number))))
    }

    fn release(self: Arc<Self>, keep: Duration) -> BackendFuture<'static, bool> {
        let was_ours = self.release_now(keep);
        Box::pin(ready(self.shared.require_up().map(|()| was_ours)))
    }

    fn needs_release(&self) -> bool {
        self.holds_key()
    }
}
