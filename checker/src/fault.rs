//! The faults, and the record of one.

use std::time::Duration;

use clap::ValueEnum;
use fastrand::Rng;

use crate::clock::Time;
use crate::history::{Lease, ProcessId};
use crate::workload::TTL;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Fault {
    /// SIGKILL; another process takes its place.
    KillWorker,
    /// SIGSTOP, mostly for longer than the `ttl`.
    FreezeWorker,
    DelayLink,
    /// Closed, and refused for a while.
    CutLink,
    /// Open connections drop everything, without closing.
    SilenceLink,
    /// Requests are kept back, and then delivered late.
    StallRequests,
    /// The server acts, and its replies come late.
    StallReplies,
    /// A server closes its clients' connections and forgets its scripts.
    DropClients,
    FreezeServer,
    FreezeSentinel,
    RestartWithData,
    /// A server is killed, and comes back empty after more than the `ttl`.
    LongOutage,
    /// A server is killed, and comes back empty at once.
    RestartEmpty,
    /// A primary is killed, and its replica takes over.
    KillPrimary,
    /// A primary is frozen until its replica has taken over, and wakes believing that it leads.
    FreezePrimary,
    /// A failover on an operator's order.
    Switchover,
    /// A failover to a replica that has missed the latest writes.
    LaggingFailover,
    /// Slots with locks in them move to another shard.
    Reshard,
}

impl Fault {
    pub(crate) const OF_LINKS: [Self; 5] = [
        Self::DelayLink,
        Self::CutLink,
        Self::SilenceLink,
        Self::StallRequests,
        Self::StallReplies,
    ];

    pub(crate) const FAILOVERS: [Self; 4] = [
        Self::KillPrimary,
        Self::FreezePrimary,
        Self::Switchover,
        Self::LaggingFailover,
    ];

    pub(crate) fn has_one_victim(self) -> bool {
        matches!(self, Self::KillWorker | Self::FreezeWorker) || Self::OF_LINKS.contains(&self)
    }
}

/// How long a fault lasts: from well inside a lease to well beyond one.
pub fn span(rng: &mut Rng) -> Duration {
    TTL.mul_f64(0.3 + 1.5 * rng.f64())
}

/// What docs/guarantees.md says of exclusion under a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exclusion {
    Promised,
    NotPromised,
}

#[derive(Clone, Debug)]
pub struct Episode {
    pub fault: Fault,
    /// `None` for a fault that all workers meet.
    pub victim: Option<ProcessId>,
    pub began: Time,
    pub ended: Time,
    pub exclusion: Exclusion,
    /// From the end until every worker had a new grant and every key was held; or what never did.
    pub recovery: Result<Duration, String>,
}

impl Episode {
    /// Whether this may be why a lease that was granted at `from` met an earlier one. A holder
    /// that the store has forgotten stops within its `ttl`.
    pub fn excuses(&self, from: Time) -> bool {
        self.exclusion == Exclusion::NotPromised && (self.began..=self.ended + TTL).contains(&from)
    }

    /// Whether the lease was in its holder's hands when the fault began.
    pub fn hit(&self, lease: &Lease) -> bool {
        let is_victim = self.victim == Some(lease.process);
        let killed_now = is_victim && self.fault == Fault::KillWorker;
        let let_go = lease
            .ended
            .unwrap_or(if killed_now { self.ended } else { lease.until });
        (is_victim || self.victim.is_none()) && (lease.from..=let_go).contains(&self.began)
    }
}
