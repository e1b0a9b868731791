//! The deployments under test. A new one is a variant of [`Form`] and an implementation of
//! [`Store`]; the workers, their faults and the checks need no change.

mod cluster;
mod independent;
mod sentinel;
mod sessions;

mod links;
mod redis;

use std::fmt;

use clap::ValueEnum;
use distlock_test_support::Store::{MySql, Postgres, ZooKeeper};
use fastrand::Rng;

use self::cluster::Sharded;
use self::independent::Independent;
use self::redis::Acks;
use self::sentinel::Watched;
use self::sessions::Sessions;
use crate::fault::{Exclusion, Fault};

pub trait Store {
    /// For the worker in this place.
    fn url(&self, place: usize) -> String;

    /// Those that [`suffer`](Self::suffer) knows.
    fn faults(&self) -> Vec<Fault>;

    /// Causes the fault, and returns once the store is whole again. A fault of a link is for the
    /// worker in `place`.
    fn suffer(&mut self, fault: Fault, place: usize, rng: &mut Rng) -> Exclusion;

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
    Mysql,
    Postgres,
    Zookeeper,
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
            Self::Single => Box::new(Independent::start("redis", 1, "")),
            Self::ScriptsOff => Box::new(Independent::start("redis", 1, "?scripts=off")),
            Self::Redlock => Box::new(Independent::start("redlock", 3, "")),
            Self::Sentinel => Box::new(Watched::start(Acks::None)),
            Self::SentinelReplicas => Box::new(Watched::start(Acks::Replica)),
            Self::Cluster => Box::new(Sharded::start(Acks::None)),
            Self::ClusterReplicas => Box::new(Sharded::start(Acks::Replica)),
            Self::Redisson => Box::new(Independent::start("redis", 1, "?layout=redisson")),
            Self::Mysql => Box::new(Sessions::start(MySql)),
            Self::Postgres => Box::new(Sessions::start(Postgres)),
            Self::Zookeeper => Box::new(Sessions::start(ZooKeeper)),
        }
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
