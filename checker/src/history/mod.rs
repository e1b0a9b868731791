//! What all the workers saw, and what the store was seen to lose, put together.

mod event;
mod journal;
mod loss;

use std::collections::{BTreeMap, HashMap, HashSet};

pub use self::event::Event;
pub use self::journal::{Follower, Journal};
pub use self::loss::KeyLoss;
use crate::clock::Time;
use crate::workload::Kind;

/// Numbers the worker processes of a round; one that replaces a killed one has a new number.
pub type ProcessId = usize;

/// A lease was valid from `from` to `until`, both included.
#[derive(Clone, Debug)]
pub struct Lease {
    pub process: ProcessId,
    pub kind: Kind,
    pub keys: Vec<String>,
    pub asked: Time,
    pub from: Time,
    pub until: Time,
    /// `None` if the holder was killed.
    pub ended: Option<Time>,
}

#[derive(Clone, Copy, Debug)]
pub struct Fence {
    pub asked: Time,
    pub answered: Time,
    pub number: u64,
}

#[derive(Default)]
pub struct History {
    pub leases: Vec<Lease>,
    pub fences: BTreeMap<String, Vec<Fence>>,
    pub writes: BTreeMap<String, Vec<u64>>,
    pub refusals: usize,
    pub losses: usize,
    pub key_losses: Vec<KeyLoss>,
    /// How many waiters each process keeps without polling them.
    pub unpolled: HashMap<ProcessId, usize>,
    /// Keys that a process could not take behind such a waiter of its own.
    pub blocked: Vec<(ProcessId, String)>,
    pub idle: HashSet<ProcessId>,
    pub last_grant: HashMap<ProcessId, Time>,
    pub last_held: HashMap<String, Time>,
    /// Where in `leases` those are that have not ended.
    open: HashMap<(ProcessId, u64), usize>,
}

impl History {
    pub fn add(&mut self, process: ProcessId, event: Event) {
        match event {
            Event::Granted {
                lease,
                kind,
                asked,
                at,
                keys,
            } => {
                self.open.insert((process, lease), self.leases.len());
                self.leases.push(Lease {
                    process,
                    kind,
                    keys,
                    asked,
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
                self.losses += usize::from(lost);
            }
            Event::Fenced {
                key,
                asked,
                answered,
                number,
            } => {
                self.fences.entry(key).or_default().push(Fence {
                    asked,
                    answered,
                    number,
                });
            }
            Event::Wrote { key, value } => self.writes.entry(key).or_default().push(value),
            Event::Refused => self.refusals += 1,
            Event::Unpolled { count } => drop(self.unpolled.insert(process, count)),
            Event::Blocked { key } => self.blocked.push((process, key)),
            Event::Idle => drop(self.idle.insert(process)),
        }
    }
}
