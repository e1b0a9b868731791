//! Evidence, read from a store, that it lost a lock which it had granted.
//!
//! An overlap between two leases is excused only if such evidence covers one of them.

use std::time::Duration;

use super::{Lease, ProcessId};
use crate::clock::Time;
use crate::fault::Fault;
use crate::workload::TTL;

/// A task can get a lock by a local hand-off or from a kept turn, so the store's grant may precede
/// the task's request by this much.
const MAX_LOCAL_HANDOFF_AGE: Duration = Duration::from_millis(5);

/// The longest that a worker takes to see a grant, on a machine that is not overloaded.
const MAX_GRANT_DELAY: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub struct KeyLoss {
    pub fault: Fault,
    /// `None` stands for all the holder's keys, as when its session ends.
    pub key: Option<String>,
    /// `None` stands for any holder, as when a replica never received a write to the key.
    pub holder: Option<ProcessId>,
    /// The earliest time at which the loss can have happened.
    pub earliest: Time,
    /// The latest time at which the loss can have happened.
    pub latest: Time,
    /// How overloaded the machine was just after the fault, from 1 upwards. The round fills it in.
    pub slowdown: f64,
}

impl KeyLoss {
    /// A loss of every key and holder in this period. The caller narrows it down.
    pub fn between(fault: Fault, earliest: Time, latest: Time) -> Self {
        Self {
            fault,
            key: None,
            holder: None,
            earliest,
            latest,
            slowdown: 1.0,
        }
    }

    /// Returns whether this loss explains why the store did not know of `lease` on `key` at the
    /// time `at`. It explains nothing more than a `ttl` later, because by then the holder must have
    /// noticed that it cannot renew.
    pub fn explains(&self, key: &str, lease: &Lease, at: Time) -> bool {
        self.key.as_ref().is_none_or(|lost| lost == key)
            && self.holder.is_none_or(|holder| holder == lease.process)
            && self.earliest_grant(lease) <= self.latest
            && (self.earliest..=self.latest + TTL).contains(&at)
    }

    /// The earliest time at which the store can have granted the lease.
    fn earliest_grant(&self, lease: &Lease) -> Time {
        let requested = lease.requested.saturating_sub(MAX_LOCAL_HANDOFF_AGE);
        // A grant that took longer than the `ttl` to arrive would have expired on the way.
        let delay = MAX_GRANT_DELAY.mul_f64(self.slowdown).min(TTL);
        match lease.keys.len() {
            1 => requested.max(lease.from.saturating_sub(delay)),
            // The first of several keys may be granted long before the last.
            _ => requested,
        }
    }
}
