//! What a worker does while it holds a lock. It updates the register, and records in the journal
//! when it held the lock.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use tokio::time::sleep;

use super::lock::AnyLease;
use super::shared::Shared;
use crate::clock::{Time, next_multiple, now};
use crate::history::Event;
use crate::register::Register;
use crate::workload::{Call, Kind};

/// How often a body checks that it still holds its lock. All bodies check at the same moments, so that
/// the worker wakes up once for all of them.
const CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// Even a body with no work lasts this long, so that an overlap with it can be seen.
const SHORTEST_BODY: Duration = Duration::from_millis(1);

/// The same for a body in a burst. Several must fit into one turn, so it is too short for tokio's timer.
const SHORTEST_BURST_BODY: Duration = Duration::from_micros(50);

/// The body of one call. It owns all that it uses, so that it can move to another task or thread.
pub struct Body {
    pub kind: Kind,
    pub call: Call,
    pub keys: Vec<String>,
    /// When the acquire began.
    pub requested: Time,
    pub shared: Arc<Shared>,
    pub register: Register,
    pub rng: Rng,
}

impl Body {
    pub async fn run(mut self, lease: &impl AnyLease) -> Result<()> {
        let (at, is_held) = observe(lease);
        if is_held {
            let id = self.shared.next_lease.fetch_add(1, Ordering::Relaxed);
            self.shared.journal.record(Event::Granted {
                lease: id,
                kind: self.kind,
                call: self.call,
                requested: self.requested,
                at,
                keys: self.keys.clone(),
            });
            self.work(lease, id).await?;
            let (at, is_held) = observe(lease);
            self.shared.journal.record(Event::Ended {
                lease: id,
                at,
                lost: !is_held,
            });
        }
        // A lock that was released under its body would look like a lost one in the history.
        lease.ensure_not_released().await
    }

    async fn work(&mut self, lease: &impl AnyLease, id: u64) -> Result<()> {
        let hold_time = self.kind.hold_time(&mut self.rng);
        let uses_fence = self.kind.uses_fence(&mut self.rng);
        let mut updates = Vec::new();
        for key in self.keys.clone().iter().filter(|_| uses_fence) {
            updates.extend(self.begin_update(lease, key).await?);
        }

        let end = match self.kind {
            _ if uses_fence => now() + hold_time,
            Kind::Burst => {
                std::thread::sleep(SHORTEST_BURST_BODY);
                now()
            }
            _ => now() + hold_time.max(SHORTEST_BODY),
        };
        while now() < end {
            sleep(end.min(next_multiple(CHECK_INTERVAL)).saturating_sub(now())).await;
            if now() < end && !self.record_if_held(lease, id) {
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
        lease: &impl AnyLease,
        key: &str,
    ) -> Result<Option<(String, u64, u64)>> {
        let requested = now();
        let Some(number) = lease.fence(key).await? else {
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

    fn record_if_held(&self, lease: &impl AnyLease, id: u64) -> bool {
        let (at, is_held) = observe(lease);
        if is_held {
            self.shared.journal.record(Event::Held { lease: id, at });
        }
        is_held
    }
}

/// Reads the clock and then `is_held()`. In this order, a freeze between the two can only shorten
/// the recorded lease, and so cannot fake an overlap.
fn observe(lease: &impl AnyLease) -> (Time, bool) {
    let at = now();
    (at, lease.is_held())
}
