//! Evidence, taken from a store, that it lost a lock which it had granted.

use std::time::Duration;

use super::{Lease, ProcessId};
use crate::clock::Time;
use crate::fault::Fault;
use crate::workload::TTL;

/// A grant passes between the tasks of a process, so it may be this much older than a request.
const LOCAL_HANDOFF: Duration = Duration::from_millis(5);
/// The longest that a grant takes from the store to the journal, on a loaded machine.
const DELIVERY: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub struct KeyLoss {
    pub fault: Fault,
    /// `None` for a session that ended, with all of its keys.
    pub key: Option<String>,
    /// `None` for writes that a replica never got, whoever made them.
    pub holder: Option<ProcessId>,
    /// It happened no sooner than this.
    pub after: Time,
    /// It happened no later than this.
    pub by: Time,
}

impl KeyLoss {
    /// Whether this explains that the store, at `at`, did not know of the lease on `key`. A holder
    /// that the store has forgotten stops within its `ttl`.
    pub fn explains(&self, key: &str, lease: &Lease, at: Time) -> bool {
        self.key.as_ref().is_none_or(|lost| lost == key)
            && self.holder.is_none_or(|holder| holder == lease.process)
            && earliest_grant(lease) <= self.by
            && (self.after..=self.by + TTL).contains(&at)
    }
}

/// Of several keys, the first may be granted long before the last.
fn earliest_grant(lease: &Lease) -> Time {
    let asked = lease.asked.saturating_sub(LOCAL_HANDOFF);
    match lease.keys.len() {
        1 => asked.max(lease.from.saturating_sub(DELIVERY)),
        _ => asked,
    }
}
