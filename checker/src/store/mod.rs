//! The deployments under test. To add one, add a variant to [`Deployment`] and implement [`Store`].
//! The workers and the checks need no change.

// Each of these implements `Store`.
mod clock_jumps;
mod cluster;
mod ensemble;
mod etcd;
mod independent;
mod lease_table;
mod sentinel;
mod sessions;
mod sharded;

// These are the parts that the implementations share.
mod holders;
mod proxies;
mod redis;
mod replicated;
mod restart;
mod write_log;

use std::fmt;

use clap::ValueEnum;
use distlock_test_support::Store::{MySql, Postgres, ZooKeeper};
use fastrand::Rng;

use self::clock_jumps::ClockJumps;
use self::cluster::Cluster;
use self::ensemble::ZooKeeperEnsemble;
use self::etcd::Etcd;
use self::independent::Independent;
use self::lease_table::TableStore;
use self::replicated::Replication::{Acknowledged, Asynchronous};
use self::restart::RestartGrace;
use self::sentinel::Sentinel;
use self::sessions::SessionStore;
use self::sharded::Sharded;
use crate::fault::Fault;
use crate::history::{KeyLoss, ProcessId};

/// A fault to inject, and what a store needs to know about the workers to do so.
pub struct Injection {
    pub fault: Fault,
    /// The index of the worker whose connections are disturbed, if the fault disturbs any.
    pub worker: usize,
    /// The id of the running process at each worker index.
    pub process_ids: Vec<ProcessId>,
    /// The operating system's id of every process started so far, indexed by [`ProcessId`].
    pub pids: Vec<u32>,
}

/// The running servers of one deployment. They are stopped on drop.
pub trait Store {
    /// The URL that the worker with this index connects to.
    fn url(&self, worker: usize) -> String;

    /// The faults that [`inject`](Self::inject) supports.
    fn faults(&self) -> Vec<Fault>;

    /// Injects the fault, and returns once the store is healthy again.
    ///
    /// The result lists the locks that the store was seen to lose. It must be empty wherever
    /// docs/guarantees.md promises exclusion, so that an overlap there is never excused.
    fn inject(&mut self, injection: &Injection, rng: &mut Rng) -> Vec<KeyLoss>;

    /// Lists what the store contains that it should not contain when no lock is in use.
    fn leftovers(&self) -> Vec<String>;
}

/// A set of servers, together with the URL options that the workers use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Deployment {
    /// One Redis server.
    Single,
    /// One Redis server, with `scripts=off`.
    ScriptsOff,
    /// Three independent Redis servers.
    Redlock,
    /// A primary, a replica and three Sentinels.
    Sentinel,
    /// `sentinel` with `replicas=1`.
    SentinelReplicas,
    /// Three shards, each with one replica.
    Cluster,
    /// `cluster` with `replicas=1`.
    ClusterReplicas,
    /// One Redis server, with `layout=redisson`.
    Redisson,
    /// `single` with `restart_grace`.
    SingleGrace,
    /// `redlock` with `restart_grace`.
    RedlockGrace,
    /// `sentinel` with `restart_grace`.
    SentinelGrace,
    /// `cluster` with `restart_grace`.
    ClusterGrace,
    /// One Redis server whose clock is controlled by libfaketime.
    Clock,
    /// One Redis server without `HELLO`, so that messages and replies use separate connections.
    Resp2,
    /// Two Redis servers behind twemproxy.
    Twemproxy,
    /// One Kvrocks server.
    Kvrocks,
    /// One MariaDB or MySQL server.
    Mysql,
    /// One PostgreSQL server.
    Postgres,
    /// A lease table on one MariaDB or MySQL server.
    MysqlTable,
    /// A lease table on one PostgreSQL server.
    PostgresTable,
    /// One ZooKeeper server.
    Zookeeper,
    /// Three ZooKeeper servers.
    ZookeeperEnsemble,
    /// Three etcd members.
    Etcd,
}

impl Deployment {
    /// The most [`Kind::Bulk`](crate::Kind::Bulk) tasks that a worker may have.
    ///
    /// Without scripts, a process runs one transaction at a time. With many tasks on a busy machine
    /// the renewals would queue for longer than the `ttl`, and no lease would last until a fault.
    pub(crate) fn max_extra_tasks(self) -> usize {
        if self == Self::ScriptsOff {
            4
        } else {
            usize::MAX
        }
    }

    /// Returns whether the first release supports these servers and URL options.
    pub(crate) fn is_in_first_release(self) -> bool {
        matches!(
            self,
            Self::Single
                | Self::ScriptsOff
                | Self::Redisson
                | Self::Clock
                | Self::Redlock
                | Self::Sentinel
                | Self::SentinelReplicas
                | Self::Cluster
                | Self::ClusterReplicas
                | Self::Mysql
                | Self::Postgres
                | Self::Zookeeper
                | Self::ZookeeperEnsemble
        )
    }

    pub(crate) fn start(self) -> Box<dyn Store> {
        match self {
            Self::Single => Box::new(Independent::single("", RestartGrace::Off)),
            Self::ScriptsOff => Box::new(Independent::single("?scripts=off", RestartGrace::Off)),
            Self::Redlock => Box::new(Independent::redlock(RestartGrace::Off)),
            Self::Sentinel => Box::new(Sentinel::start(Asynchronous, RestartGrace::Off)),
            Self::SentinelReplicas => Box::new(Sentinel::start(Acknowledged, RestartGrace::Off)),
            Self::Cluster => Box::new(Cluster::start(Asynchronous, RestartGrace::Off)),
            Self::ClusterReplicas => Box::new(Cluster::start(Acknowledged, RestartGrace::Off)),
            Self::Redisson => Box::new(Independent::single("?layout=redisson", RestartGrace::Off)),
            Self::SingleGrace => Box::new(Independent::single("", RestartGrace::On)),
            Self::RedlockGrace => Box::new(Independent::redlock(RestartGrace::On)),
            Self::SentinelGrace => Box::new(Sentinel::start(Asynchronous, RestartGrace::On)),
            Self::ClusterGrace => Box::new(Cluster::start(Asynchronous, RestartGrace::On)),
            Self::Clock => Box::new(ClockJumps::start()),
            Self::Resp2 => Box::new(Independent::resp2()),
            Self::Twemproxy => Box::new(Sharded::start()),
            Self::Kvrocks => Box::new(Independent::kvrocks()),
            Self::Mysql => Box::new(SessionStore::start(MySql)),
            Self::Postgres => Box::new(SessionStore::start(Postgres)),
            Self::MysqlTable => Box::new(TableStore::start(MySql)),
            Self::PostgresTable => Box::new(TableStore::start(Postgres)),
            Self::Zookeeper => Box::new(SessionStore::start(ZooKeeper)),
            Self::ZookeeperEnsemble => Box::new(ZooKeeperEnsemble::start()),
            Self::Etcd => Box::new(Etcd::start()),
        }
    }
}

impl fmt::Display for Deployment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
