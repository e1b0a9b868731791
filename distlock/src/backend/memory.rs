//! `memory://`: a store of one `Locker`. Its local line already orders the waiters.

use std::collections::HashMap;
use std::future::ready;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::runtime::clock::{Clock, CompactInstant};
use crate::runtime::sync::Mutex;

use super::url::StoreUrl;
use super::{
    AcquireResult, Backend, BackendFuture, Capabilities, LockHandle, LossListener, Validity,
};
use crate::types::error::Result;
use crate::types::options::{LockOptions, Mode};
use crate::types::status::{Holder, Status};

pub(super) fn open(store_url: &StoreUrl) -> Result<Box<dyn Backend>> {
    store_url.finish()?;
    Ok(Box::new(Memory(Arc::default())))
}

struct Memory(Arc<Shared>);

#[derive(Default)]
struct Shared {
    table: Mutex<Table>,
    /// Numbers both tickets and fences.
    counter: AtomicU64,
}

#[derive(Default)]
struct Table {
    locks: HashMap<Arc<str>, Lock>,
    /// The size at which keys left by `min_hold` are next swept out.
    sweep_at: usize,
}

struct Lock {
    mode: Mode,
    since: CompactInstant,
    /// Ticket ids, with their leases: nothing here is renewed, so an eviction has to be told.
    holders: Vec<(u64, Option<Weak<dyn LossListener>>)>,
    /// When the places that are kept for `min_hold` come free.
    kept: Vec<CompactInstant>,
    waiter: Option<Waker>,
}

impl Lock {
    fn taken(&mut self, now: CompactInstant) -> usize {
        self.kept.retain(|&until| until > now);
        self.holders.len() + self.kept.len()
    }

    fn status(&mut self, key: &str) -> Option<Status> {
        let now = Clock::Tokio.now();
        (self.taken(now) > 0).then(|| Status {
            key: key.to_owned(),
            holder: Some(Holder::this_process().clone()),
            held_for: Some(now - self.since),
            time_left: (self.kept.iter().max())
                .filter(|_| self.holders.is_empty())
                .map(|&until| until - now),
            waiters: 0,
        })
    }

    fn place_of(&self, handle: u64) -> Option<usize> {
        self.holders.iter().position(|(id, _)| *id == handle)
    }

    fn admits(&mut self, mode: Mode, now: CompactInstant) -> bool {
        let taken = self.taken(now);
        taken == 0 || (self.mode == mode && taken < mode.capacity())
    }
}

impl Shared {
    fn next(&self) -> u64 {
        self.counter.fetch_add(1, Ordering::SeqCst) + 1
    }
}

impl Backend for Memory {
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
        Arc::new(MemoryTicket {
            shared: self.0.clone(),
            key: key.clone(),
            id: self.0.next(),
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
            let leases = lock
                .holders
                .into_iter()
                .filter_map(|(_, lease)| lease?.upgrade());
            leases.for_each(LossListener::on_lost);
            lock.waiter.into_iter().for_each(Waker::wake);
            status
        });
        Box::pin(ready(Ok(status)))
    }
}

struct MemoryTicket {
    shared: Arc<Shared>,
    key: Arc<str>,
    id: u64,
    mode: Mode,
}

impl MemoryTicket {
    fn holds(&self) -> bool {
        let table = self.shared.table.lock();
        let lock = table.locks.get(&self.key);
        lock.is_some_and(|lock| lock.place_of(self.id).is_some())
    }

    fn take(&self) -> AcquireResult {
        let now = Clock::Tokio.now();
        let mut table = self.shared.table.lock();
        if table.locks.len() >= table.sweep_at {
            table.locks.retain(|_, lock| lock.taken(now) > 0);
            table.sweep_at = 64.max(table.locks.len() * 2);
        }
        let lock = table.locks.entry(self.key.clone()).or_insert(Lock {
            mode: self.mode,
            since: now,
            holders: Vec::new(),
            kept: Vec::new(),
            waiter: None,
        });
        if !lock.admits(self.mode, now) {
            lock.waiter = Some(Waker::noop().clone());
            let kept = lock.kept.iter().min().map(|&until| until - now);
            return AcquireResult::Busy {
                holder: Some(Holder::this_process().clone()),
                retry: Some(kept.unwrap_or(Duration::from_secs(3600))),
            };
        }
        if lock.taken(now) == 0 {
            (lock.mode, lock.since) = (self.mode, now);
        }
        lock.holders.push((self.id, None));
        AcquireResult::Granted(Validity::Unlimited)
    }

    fn free(&self, keep: Duration) -> bool {
        let now = Clock::Tokio.now();
        let mut table = self.shared.table.lock();
        let Some(lock) = table.locks.get_mut(&self.key) else {
            return false;
        };
        let Some(index) = lock.place_of(self.id) else {
            return false;
        };
        lock.holders.swap_remove(index);
        lock.kept.push(now + keep);
        let waiter = lock.waiter.take();
        if lock.taken(now) == 0 {
            table.locks.remove(&self.key);
        }
        drop(table);
        waiter.into_iter().for_each(Waker::wake);
        true
    }
}

impl LockHandle for MemoryTicket {
    fn try_acquire(self: Arc<Self>, _join: bool) -> BackendFuture<'static, AcquireResult> {
        Box::pin(async move { Ok(self.take()) })
    }

    fn poll_notification(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut table = self.shared.table.lock();
        // A release takes the waker; the ask that it prompts leaves a blank one.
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

    fn on_loss(&self, lease: Weak<dyn LossListener>) {
        let mut table = self.shared.table.lock();
        if let Some(lock) = table.locks.get_mut(&self.key)
            && let Some(place) = lock.place_of(self.id)
        {
            lock.holders[place].1 = Some(lease);
            return;
        }
        drop(table);
        lease.upgrade().into_iter().for_each(LossListener::on_lost);
    }

    fn renew(&self, _expiry: Duration) -> BackendFuture<'_, bool> {
        Box::pin(ready(Ok(self.holds())))
    }

    fn fence(&self) -> BackendFuture<'_, Option<u64>> {
        let number = self.shared.next();
        Box::pin(ready(Ok(self.holds().then_some(number))))
    }

    fn release(self: Arc<Self>, keep: Duration) -> BackendFuture<'static, bool> {
        Box::pin(ready(Ok(self.free(keep))))
    }

    fn needs_release(&self) -> bool {
        self.holds()
    }
}
