//! The faults that the checker can inject, and the record of one injection.

use std::time::Duration;

use clap::ValueEnum;
use fastrand::Rng;

use crate::clock::Time;
use crate::history::{Lease, ProcessId};
use crate::workload::TTL;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Fault {
    /// A worker is killed with SIGKILL, and a new process replaces it.
    KillWorker,
    /// A worker is stopped with SIGSTOP, usually for longer than the `ttl`.
    FreezeWorker,
    /// A worker stops polling some acquires, and keeps them alive past their `wait`.
    StopPolling,
    /// A worker's traffic is delayed.
    #[value(alias = "delay-link")]
    DelayConnection,
    /// A worker's connections are closed, and new ones are refused for a while.
    #[value(alias = "cut-link")]
    CutConnection,
    /// A worker's open connections discard all traffic, but stay open.
    #[value(alias = "silence-link")]
    SilenceConnection,
    /// A worker's requests are held back, and then delivered late.
    StallRequests,
    /// A worker's requests are executed, but the replies are delivered late.
    StallReplies,
    /// A worker's published messages are delivered late, while its replies are not.
    StallMessages,
    /// A server closes its clients' connections. Redis also forgets its scripts.
    DropClients,
    /// A server is stopped with SIGSTOP for a while.
    FreezeServer,
    /// One Sentinel is stopped with SIGSTOP for a while.
    FreezeSentinel,
    /// `CLIENT PAUSE` suspends all commands.
    PauseClients,
    /// `CLIENT PAUSE` suspends writes, while subscriptions and pings still get replies.
    PauseWrites,
    /// A long script makes the server reply `BUSY`, and one worker has to reconnect meanwhile.
    BusyScript,
    /// The server's clock jumps ahead, by more than the `ttl`.
    ClockForward,
    /// The server's clock jumps back.
    ClockBack,
    /// A server restarts with all its data.
    RestartWithData,
    /// A server restarts with its data, and replies `LOADING` for most of a `ttl`.
    SlowLoad,
    /// A server is killed, and comes back empty after more than the `ttl`.
    LongOutage,
    /// A server is killed, and comes back empty at once.
    RestartEmpty,
    /// A primary or a leader is killed, and another server takes over.
    KillPrimary,
    /// A primary or a leader is stopped until it is replaced, and then resumes unaware of that.
    FreezePrimary,
    /// A leader is cut off from the other servers, but not from its clients, until it is replaced.
    CutOffPrimary,
    /// A follower is killed, and restarts with its data.
    KillFollower,
    /// A follower is stopped with SIGSTOP for a while.
    FreezeFollower,
    /// A follower is cut off from the other servers for a while, but not from its clients.
    CutOffFollower,
    /// An operator requests a failover.
    Switchover,
    /// A replica that has missed the latest writes is promoted.
    LaggingFailover,
    /// Slots with locks in them move to another shard.
    Reshard,
}

impl Fault {
    pub(crate) const WORKER_FAULTS: [Self; 3] =
        [Self::KillWorker, Self::FreezeWorker, Self::StopPolling];

    pub(crate) const REDIS_FAULTS: [Self; 8] = [
        Self::DropClients,
        Self::FreezeServer,
        Self::PauseClients,
        Self::PauseWrites,
        Self::BusyScript,
        Self::RestartWithData,
        Self::SlowLoad,
        Self::RestartEmpty,
    ];

    pub(crate) const NETWORK_FAULTS: [Self; 5] = [
        Self::DelayConnection,
        Self::CutConnection,
        Self::SilenceConnection,
        Self::StallRequests,
        Self::StallReplies,
    ];

    pub(crate) const FAILOVERS: [Self; 4] = [
        Self::KillPrimary,
        Self::FreezePrimary,
        Self::Switchover,
        Self::LaggingFailover,
    ];

    /// Returns whether the fault affects one worker and not all of them.
    pub(crate) fn has_one_victim(self) -> bool {
        Self::WORKER_FAULTS.contains(&self) || self.is_on_the_network()
    }

    pub(crate) fn is_on_the_network(self) -> bool {
        Self::NETWORK_FAULTS.contains(&self) || self == Self::StallMessages
    }
}

/// A length for a fault, from 0.3 to 1.8 times the `ttl`, so that some outlast a lease.
pub fn random_duration(rng: &mut Rng) -> Duration {
    TTL.mul_f64(0.3 + 1.5 * rng.f64())
}

/// What happened when one fault was injected.
#[derive(Clone, Debug)]
pub struct FaultRecord {
    pub fault: Fault,
    /// The affected worker, or `None` if the fault affects them all.
    pub victim: Option<ProcessId>,
    pub began: Time,
    pub ended: Time,
    /// The time from `ended` until every worker had a new grant and every key had been held. The
    /// error says what was still missing at the time limit.
    pub recovery: Result<Duration, String>,
}

impl FaultRecord {
    /// Returns whether the fault began while a worker that it affects had this lease.
    pub fn began_during(&self, lease: &Lease) -> bool {
        let is_victim = self.victim == Some(lease.process);
        let killed_now = is_victim && self.fault == Fault::KillWorker;
        // A lease with no recorded end belonged to a killed worker. If this fault killed it, the
        // lease lasted into the fault.
        let released = lease
            .ended
            .unwrap_or(if killed_now { self.ended } else { lease.until });
        (is_victim || self.victim.is_none()) && (lease.from..=released).contains(&self.began)
    }
}
