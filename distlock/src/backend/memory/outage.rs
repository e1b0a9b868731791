//! A simulated outage of `memory://`.
//!
//! While the store is down, every request fails. Two things still change the table, which nobody can
//! read until the store is back:
//!
//! - A release takes effect although it fails. A retry would run on the background thread, which a
//!   paused clock does not wait for.
//! - A timer removes each holder once the outage has lasted for its lease, as if the holder's
//!   renewals had failed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;

use super::{Hold, Shared, Table};
use crate::runtime::clock::{Clock, CompactInstant};
use crate::runtime::thread;
use crate::runtime::timer::{Timer, TimerCallback};
use crate::types::options::drift_margin;

pub(super) struct Outage {
    since: CompactInstant,
    /// One timer for each time at which a lease is lost.
    timers: Vec<Timer>,
}

impl Hold {
    /// When an outage that began at `since` ends the lease, with the same margin as on a server.
    fn lost_at(&self, since: CompactInstant) -> CompactInstant {
        since + self.ttl - drift_margin(self.ttl)
    }
}

impl Table {
    /// Removes the holders whose lease the outage has ended, and returns them.
    fn take_lost(&mut self) -> Vec<Hold> {
        let Some(outage) = &self.outage else {
            return Vec::new();
        };
        let (now, mut lost) = (Clock::Tokio.now(), Vec::new());
        for lock in self.locks.values_mut() {
            for hold in (lock.holders).extract_if(.., |hold| hold.lost_at(outage.since) <= now) {
                lock.kept_until.push(hold.min_hold_until);
                lost.push(hold);
            }
        }
        lost
    }
}

impl Shared {
    pub(super) fn begin_outage(self: &Arc<Self>) {
        let mut table = self.table.lock();
        if table.outage.is_some() {
            return;
        }
        self.is_down.store(true, Ordering::SeqCst);
        let since = Clock::Tokio.now();
        let holds = table.locks.values().flat_map(|lock| &lock.holders);
        let losses: BTreeSet<_> = holds.map(|hold| hold.lost_at(since)).collect();
        // The background thread is running, because a `Locker` cannot be built without it.
        let timers = losses.into_iter().filter_map(|at| {
            Some(Timer::set(
                Clock::Tokio,
                thread::runtime().ok()?,
                at,
                self.clone(),
            ))
        });
        let timers = timers.collect();
        table.outage = Some(Outage { since, timers });
        let waiters = table
            .locks
            .values_mut()
            .filter_map(|lock| lock.waiter.take());
        let waiters: Vec<_> = waiters.collect();
        drop(table);
        waiters.into_iter().for_each(Waker::wake);
    }

    pub(super) fn end_outage(&self) {
        let _reporting = self.reporting.lock();
        let mut table = self.table.lock();
        // A timer that is due may not have run yet.
        let lost = table.take_lost();
        let outage = table.outage.take();
        drop(table);
        lost.into_iter().for_each(Hold::report_loss);
        let table = self.table.lock();
        self.is_down.store(table.outage.is_some(), Ordering::SeqCst);
        drop(table);
        let timers = outage.into_iter().flat_map(|outage| outage.timers);
        timers.for_each(Timer::cancel);
    }
}

impl TimerCallback for Shared {
    fn fire(self: Arc<Self>) {
        let _reporting = self.reporting.lock();
        let lost = self.table.lock().take_lost();
        lost.into_iter().for_each(Hold::report_loss);
    }
}
