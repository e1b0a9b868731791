//! One task of a worker. It repeatedly acquires a lock, updates the register and releases the lock,
//! and it records each step in the journal.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use tokio::time::{sleep, timeout};

use super::lock::{AnyGuard, AnyLocker};
use crate::clock::{Time, now};
use crate::history::{Event, Journal};
use crate::register::Register;
use crate::workload::Kind;

/// How often a body checks that it still holds its lock.
const CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// Even a body with no work lasts this long, so that an overlap with it can be seen.
const SHORTEST_BODY: Duration = Duration::from_millis(1);

/// What the tasks of a worker share. They all run on one thread, so relaxed atomics suffice.
pub struct Shared {
    pub locker: AnyLocker,
    pub journal: Journal,
    pub max_pause: Duration,
    /// The number that the next grant gets in the journal.
    pub next_lease: AtomicU64,
    /// Set once the worker has been told to stop.
    pub stopping: AtomicBool,
}

pub struct Task {
    pub kind: Kind,
    /// The task's index among those of its kind.
    pub number: usize,
    pub shared: Arc<Shared>,
    pub register: Register,
    pub rng: Rng,
}

impl Task {
    pub async fn run(mut self, all_keys: Arc<[String]>) -> Result<()> {
        while !self.shared.stopping.load(Ordering::Relaxed) {
            let keys = self.kind.pick_keys(self.number, &all_keys, &mut self.rng);
            self.lock_once(&keys).await?;
            let longest = self.shared.max_pause + self.kind.min_hold() / 4;
            sleep(longest.mul_f64(self.rng.f64())).await;
        }
        Ok(())
    }

    async fn lock_once(&mut self, keys: &[String]) -> Result<()> {
        let (shared, kind) = (self.shared.clone(), self.kind);
        let requested = now();
        // One acquire in 32 is cancelled at an arbitrary point, as a caller's timeout would do.
        let cancel_after = match self.rng.u8(..32) {
            0 => Duration::from_micros(self.rng.u64(..5000)),
            _ => Duration::MAX,
        };
        let acquired = timeout(cancel_after, shared.locker.acquire(kind, keys)).await;
        let Some(guard) = acquired.unwrap_or(Ok(None))? else {
            return Ok(());
        };

        let (at, is_held) = observe(&guard);
        if is_held {
            let lease = shared.next_lease.fetch_add(1, Ordering::Relaxed);
            shared.journal.record(Event::Granted {
                lease,
                kind,
                requested,
                at,
                keys: keys.to_vec(),
            });
            self.body(&guard, lease, keys).await?;
            let (at, is_held) = observe(&guard);
            shared.journal.record(Event::Ended {
                lease,
                at,
                lost: !is_held,
            });
        }
        match self.rng.u8(..8) {
            0 => guard.release_by_drop().await,
            _ => guard.release().await,
        }
    }

    async fn body(&mut self, guard: &AnyGuard, lease: u64, keys: &[String]) -> Result<()> {
        let hold_time = self.kind.hold_time(&mut self.rng);
        let uses_fence = self.kind.uses_fence(&mut self.rng);
        let mut updates = Vec::new();
        for key in keys.iter().filter(|_| uses_fence) {
            updates.extend(self.begin_update(guard, key).await?);
        }

        let end = now()
            + if uses_fence {
                hold_time
            } else {
                hold_time.max(SHORTEST_BODY)
            };
        while now() < end {
            sleep(end.min(next_check()).saturating_sub(now())).await;
            if now() < end && !self.record_if_held(guard, lease) {
                break;
            }
        }

        // Write even if the lease is lost. This is the late write that fencing has to stop.
        for (key, fence, value) in updates {
            self.shared
                .journal
                .record(match self.register.write(&key, fence, value).await? {
                    true => Event::Wrote { key, value },
                    false => Event::Rejected,
                });
        }
        Ok(())
    }

    /// Gets a fencing number and reads the register. Returns the key, that number and the value to
    /// write, or `None` if there is nothing to write.
    async fn begin_update(
        &mut self,
        guard: &AnyGuard,
        key: &str,
    ) -> Result<Option<(String, u64, u64)>> {
        let requested = now();
        let Some(number) = guard.fence(key).await? else {
            return Ok(None);
        };
        let journal = &self.shared.journal;
        journal.record(Event::Fenced {
            key: key.to_owned(),
            requested,
            replied: now(),
            number,
        });
        if !self.kind.is_exclusive() {
            return Ok(None);
        }
        let value = self.register.read(key, number).await?;
        if value.is_none() {
            journal.record(Event::Rejected);
        }
        Ok(value.map(|value| (key.to_owned(), number, value + 1)))
    }

    fn record_if_held(&self, guard: &AnyGuard, lease: u64) -> bool {
        let (at, is_held) = observe(guard);
        if is_held {
            self.shared.journal.record(Event::Held { lease, at });
        }
        is_held
    }
}

/// The next multiple of [`CHECK_INTERVAL`]. All bodies check at the same moments, so that the
/// worker wakes up once for all of them.
fn next_check() -> Time {
    let interval = CHECK_INTERVAL.as_millis() as u64;
    Duration::from_millis((now().as_millis() as u64 / interval + 1) * interval)
}

/// Reads the clock and then `is_held()`. In this order, a freeze between the two can only shorten
/// the recorded lease, and so cannot fake an overlap.
fn observe(guard: &AnyGuard) -> (Time, bool) {
    let at = now();
    (at, guard.is_held())
}
