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
    /// Calls that wait for a lock are no longer polled, and are kept alive past their `wait`.
    StopPolling,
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
    /// `CLIENT PAUSE` of all commands.
    PauseClients,
    /// `CLIENT PAUSE` of writes, so that subscriptions and pings are still answered.
    PauseWrites,
    /// A script runs for so long that the server answers `BUSY`, and one worker connects anew.
    BusyScript,
    /// The server's clock jumps ahead, by more than the `ttl`.
    ClockForward,
    ClockBack,
    RestartWithData,
    /// A server restarts with its data, and answers `LOADING` for most of a `ttl`.
    SlowLoad,
    /// A server is killed, and comes back empty after more than the `ttl`.
    LongOutage,
    /// A server is killed, and comes back empty at once.
    RestartEmpty,
    /// A primary or a leader is killed, and another server takes over.
    KillPrimary,
    /// A primary or a leader is frozen until it is replaced, and wakes believing that it leads.
    FreezePrimary,
    /// A failover on an operator's order.
    Switchover,
    /// A failover to a replica that has missed the latest writes.
    LaggingFailover,
    /// Slots with locks in them move to another shard.
    Reshard,
}

impl Fault {
    pub(crate) const OF_WORKERS: [Self; 3] =
        [Self::KillWorker, Self::FreezeWorker, Self::StopPolling];

    pub(crate) const OF_REDIS: [Self; 8] = [
        Self::DropClients,
        Self::FreezeServer,
        Self::PauseClients,
        Self::PauseWrites,
        Self::BusyScript,
        Self::RestartWithData,
        Self::SlowLoad,
        Self::RestartEmpty,
    ];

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

    /// The faults of Sentinel or Cluster, each of which has one of its `own`.
    pub(crate) fn of_replicated_redis(own: Self) -> Vec<Self> {
        [
            &[own][..],
            &Self::OF_LINKS,
            &Self::OF_REDIS,
            &Self::FAILOVERS,
        ]
        .concat()
    }

    pub(crate) fn has_one_victim(self) -> bool {
        Self::OF_WORKERS.contains(&self) || Self::OF_LINKS.contains(&self)
    }
}

/// How long a fault lasts: from well inside a lease to well beyond one.
pub fn span(rng: &mut Rng) -> Duration {
    TTL.mul_f64(0.3 + 1.5 * rng.f64())
}

#[derive(Clone, Debug)]
pub struct Episode {
    pub fault: Fault,
    /// `None` for a fault that all workers meet.
    pub victim: Option<ProcessId>,
    pub began: Time,
    pub ended: Time,
    /// From the end until every worker had a new grant and every key was held; or what never did.
    pub recovery: Result<Duration, String>,
}

impl Episode {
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
