//! One task of a worker: lock, update the register, let go, and record each step.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use tokio::time::{sleep, timeout};

use super::lock::{Held, Locks};
use crate::clock::{Time, now};
use crate::history::{Event, Journal};
use crate::register::Register;
use crate::workload::Kind;

/// How often a lingering body looks at its lease.
const GLANCE: Duration = Duration::from_millis(10);
/// So that a body with nothing to do still has a length, in which an overlap can show.
const SHORTEST_BODY: Duration = Duration::from_millis(1);

pub struct Shared {
    pub locks: Locks,
    pub journal: Journal,
    pub longest_pause: Duration,
    pub leases: AtomicU64,
    pub stopping: AtomicBool,
}

pub struct Task {
    pub kind: Kind,
    /// Among those of its kind.
    pub number: usize,
    pub shared: Arc<Shared>,
    pub register: Register,
    pub rng: Rng,
}

impl Task {
    pub async fn run(mut self, all_keys: Arc<[String]>) -> Result<()> {
        while !self.shared.stopping.load(Ordering::Relaxed) {
            let keys = self.kind.pick(self.number, &all_keys, &mut self.rng);
            self.attempt(&keys).await?;
            let longest = self.shared.longest_pause + self.kind.min_hold() / 4;
            sleep(longest.mul_f64(self.rng.f64())).await;
        }
        Ok(())
    }

    async fn attempt(&mut self, keys: &[String]) -> Result<()> {
        let (shared, kind) = (self.shared.clone(), self.kind);
        let asked = now();
        // Some callers give up at an arbitrary await.
        let patience = match self.rng.u8(..32) {
            0 => Duration::from_micros(self.rng.u64(..5000)),
            _ => Duration::MAX,
        };
        let taken = timeout(patience, shared.locks.take(kind, keys)).await;
        let Some(held) = taken.unwrap_or(Ok(None))? else {
            return Ok(());
        };

        let (at, is_held) = look(&held);
        if is_held {
            let lease = shared.leases.fetch_add(1, Ordering::Relaxed);
            shared.journal.record(Event::Granted {
                lease,
                kind,
                asked,
                at,
                keys: keys.to_vec(),
            });
            self.body(&held, lease, keys).await?;
            let (at, is_held) = look(&held);
            shared.journal.record(Event::Ended {
                lease,
                at,
                lost: !is_held,
            });
        }
        match self.rng.u8(..8) {
            0 => held.abandon().await,
            _ => held.release().await,
        }
    }

    async fn body(&mut self, held: &Held, lease: u64, keys: &[String]) -> Result<()> {
        let linger = self.kind.linger(&mut self.rng);
        let fences = self.kind.fences(&mut self.rng);
        let mut updates = Vec::new();
        for key in keys.iter().filter(|_| fences) {
            updates.extend(self.begin_update(held, key).await?);
        }

        let end = now()
            + if fences {
                linger
            } else {
                linger.max(SHORTEST_BODY)
            };
        while now() < end {
            sleep(end.saturating_sub(now()).min(GLANCE)).await;
            if now() < end && !self.glance(held, lease) {
                break;
            }
        }

        // Even if the lease is lost: this is the late write that fencing has to stop.
        for (key, fence, value) in updates {
            self.shared
                .journal
                .record(match self.register.write(&key, fence, value).await? {
                    true => Event::Wrote { key, value },
                    false => Event::Refused,
                });
        }
        Ok(())
    }

    /// The key, the fencing number and the value to write.
    async fn begin_update(&mut self, held: &Held, key: &str) -> Result<Option<(String, u64, u64)>> {
        let asked = now();
        let Some(number) = held.fence(key).await? else {
            return Ok(None);
        };
        let journal = &self.shared.journal;
        journal.record(Event::Fenced {
            key: key.to_owned(),
            asked,
            answered: now(),
            number,
        });
        if !self.kind.is_exclusive() {
            return Ok(None);
        }
        let value = self.register.read(key, number).await?;
        if value.is_none() {
            journal.record(Event::Refused);
        }
        Ok(value.map(|value| (key.to_owned(), number, value + 1)))
    }

    fn glance(&self, held: &Held, lease: u64) -> bool {
        let (at, is_held) = look(held);
        if is_held {
            self.shared.journal.record(Event::Held { lease, at });
        }
        is_held
    }
}

/// The clock first: a freeze between the two then shortens the record, and cannot stretch it.
fn look(held: &Held) -> (Time, bool) {
    let at = now();
    (at, held.is_held())
}
