//! The deployments under test. A new one is a variant of [`Form`] and an implementation of
//! [`Store`]; the workers, their faults and the checks need no change.

mod clock;
mod cluster;
mod ensemble;
mod independent;
mod sentinel;
mod sessions;

mod restart;

mod redis;

mod unreplicated;

mod holders;
mod links;

use std::fmt;

use clap::ValueEnum;
use distlock_test_support::Store::{MySql, Postgres, ZooKeeper};
use fastrand::Rng;

use self::clock::OwnClock;
use self::cluster::Sharded;
use self::ensemble::ZooKeepers;
use self::independent::Independent;
use self::redis::{Acks, Grace};
use self::sentinel::Watched;
use self::sessions::Sessions;
use crate::fault::Fault;
use crate::history::{KeyLoss, ProcessId};

/// A fault, and the workers that meet it.
pub struct Target {
    pub fault: Fault,
    /// The worker that a fault of a link is for.
    pub place: usize,
    /// By place.
    pub workers: Vec<ProcessId>,
    /// By process id, what the system calls each.
    pub pids: Vec<u32>,
}

pub trait Store {
    /// For the worker in this place.
    fn url(&self, place: usize) -> String;

    /// Those that [`suffer`](Self::suffer) knows.
    fn faults(&self) -> Vec<Fault>;

    /// Causes the fault, and returns once the store is whole again. It answers with what the store
    /// was seen to lose, and with nothing where docs/guarantees.md promises exclusion.
    fn suffer(&mut self, target: &Target, rng: &mut Rng) -> Vec<KeyLoss>;

    /// What the store has that an idle one should not.
    fn leftovers(&self) -> Vec<String>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Form {
    Single,
    ScriptsOff,
    Redlock,
    Sentinel,
    /// With `replicas=1`.
    SentinelReplicas,
    Cluster,
    /// With `replicas=1`.
    ClusterReplicas,
    /// One server, with `layout=redisson`.
    Redisson,
    /// With `restart_grace`.
    SingleGrace,
    /// With `restart_grace`.
    RedlockGrace,
    /// With `restart_grace`.
    SentinelGrace,
    /// With `restart_grace`.
    ClusterGrace,
    /// One server, under libfaketime.
    Clock,
    Kvrocks,
    Mysql,
    Postgres,
    Zookeeper,
    /// Three ZooKeeper servers.
    ZookeeperEnsemble,
}

impl Form {
    /// Without scripts, a process runs one transaction at a time. On a busy machine a crowd's
    /// renewals would queue for longer than the `ttl`, and no lease would last until a fault.
    pub(crate) fn largest_crowd(self) -> usize {
        if self == Self::ScriptsOff {
            4
        } else {
            usize::MAX
        }
    }

    pub(crate) fn start(self) -> Box<dyn Store> {
        match self {
            Self::Single => Box::new(Independent::single("", Grace::Off)),
            Self::ScriptsOff => Box::new(Independent::single("?scripts=off", Grace::Off)),
            Self::Redlock => Box::new(Independent::quorum(Grace::Off)),
            Self::Sentinel => Box::new(Watched::start(Acks::None, Grace::Off)),
            Self::SentinelReplicas => Box::new(Watched::start(Acks::Replica, Grace::Off)),
            Self::Cluster => Box::new(Sharded::start(Acks::None, Grace::Off)),
            Self::ClusterReplicas => Box::new(Sharded::start(Acks::Replica, Grace::Off)),
            Self::Redisson => Box::new(Independent::single("?layout=redisson", Grace::Off)),
            Self::SingleGrace => Box::new(Independent::single("", Grace::On)),
            Self::RedlockGrace => Box::new(Independent::quorum(Grace::On)),
            Self::SentinelGrace => Box::new(Watched::start(Acks::None, Grace::On)),
            Self::ClusterGrace => Box::new(Sharded::start(Acks::None, Grace::On)),
            Self::Clock => Box::new(OwnClock::start()),
            Self::Kvrocks => Box::new(Independent::kvrocks()),
            Self::Mysql => Box::new(Sessions::start(MySql)),
            Self::Postgres => Box::new(Sessions::start(Postgres)),
            Self::Zookeeper => Box::new(Sessions::start(ZooKeeper)),
            Self::ZookeeperEnsemble => Box::new(ZooKeepers::start()),
        }
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
