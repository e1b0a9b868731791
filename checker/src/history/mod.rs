//! The history of a round: the events of all the workers' journals, arranged for checking.

mod event;
mod journal;
mod loss;

use std::collections::{BTreeMap, HashMap, HashSet};

pub use self::event::Event;
pub use self::journal::{Journal, JournalReader};
pub use self::loss::KeyLoss;
use crate::clock::Time;
use crate::workload::{Call, Kind};

/// Identifies a worker process within a round. The replacement of a killed worker gets a new id.
pub type ProcessId = usize;

/// One grant as its holder saw it. It was valid from `from` to `until`, both included.
#[derive(Clone, Debug)]
pub struct Lease {
    pub process: ProcessId,
    pub kind: Kind,
    pub call: Call,
    pub keys: Vec<String>,
    /// When the acquire began.
    pub requested: Time,
    pub from: Time,
    /// The last time at which `is_held()` was seen to be true.
    pub until: Time,
    /// When the body finished. It is `None` while the body runs, and if the holder was killed.
    pub ended: Option<Time>,
}

/// A fencing number, and the period in which the store issued it.
#[derive(Clone, Copy, Debug)]
pub struct Fence {
    pub requested: Time,
    pub replied: Time,
    pub number: u64,
}

#[derive(Default)]
pub struct History {
    pub leases: Vec<Lease>,
    /// The fencing numbers of each key.
    pub fences: BTreeMap<String, Vec<Fence>>,
    /// The values that the register accepted for each key.
    pub writes: BTreeMap<String, Vec<u64>>,
    /// The number of reads and writes that the register rejected.
    pub rejections: usize,
    /// The number of leases whose holder saw that it had lost them.
    pub lost_leases: usize,
    /// How many waiters each process keeps without polling them.
    pub unpolled: HashMap<ProcessId, usize>,
    /// The keys that a process could not acquire because of its own unpolled waiter.
    pub blocked: Vec<(ProcessId, String)>,
    /// The processes whose tasks have all finished.
    pub idle: HashSet<ProcessId>,
    /// When each process last acquired a lock.
    pub last_grant: HashMap<ProcessId, Time>,
    /// When each key was last seen to be held.
    pub last_held: HashMap<String, Time>,
    /// The index in `leases` of each lease that has not ended, by process and lease number.
    open: HashMap<(ProcessId, u64), usize>,
}

impl History {
    pub fn add(&mut self, process: ProcessId, event: Event) {
        match event {
            Event::Granted {
                lease,
                kind,
                call,
                requested,
                at,
                keys,
            } => {
                self.open.insert((process, lease), self.leases.len());
                self.leases.push(Lease {
                    process,
                    kind,
                    call,
                    keys,
                    requested,
                    from: at,
                    until: at,
                    ended: None,
                });
                self.last_grant.insert(process, at);
                self.add(process, Event::Held { lease, at });
            }
            Event::Held { lease, at } => {
                let lease = &mut self.leases[self.open[&(process, lease)]];
                lease.until = at;
                for key in &lease.keys {
                    let last = self.last_held.entry(key.clone()).or_default();
                    *last = at.max(*last);
                }
            }
            Event::Ended { lease, at, lost } => {
                if !lost {
                    self.add(process, Event::Held { lease, at });
                }
                let index = self.open.remove(&(process, lease)).expect("it was granted");
                self.leases[index].ended = Some(at);
                self.lost_leases += usize::from(lost);
            }
            Event::Fenced {
                key,
                requested,
                replied,
                number,
            } => {
                self.fences.entry(key).or_default().push(Fence {
                    requested,
                    replied,
                    number,
                });
            }
            Event::Wrote { key, value } => self.writes.entry(key).or_default().push(value),
            Event::Rejected => self.rejections += 1,
            Event::Unpolled { count } => drop(self.unpolled.insert(process, count)),
            Event::Blocked { key } => self.blocked.push((process, key)),
            Event::Idle => drop(self.idle.insert(process)),
        }
    }
}
