//! A Redis Cluster of three shards, each with one replica.

use std::thread::sleep;

use fastrand::Rng;

use super::proxies::Proxies;
use super::replicated::{self, Replication};
use super::restart::{self, RestartGrace};
use super::{Injection, Store, redis};
use crate::fault::{Fault, random_duration};
use crate::history::KeyLoss;
use crate::workload::Kind;

const SHARDS: usize = 3;

pub struct Cluster {
    proxies: Proxies,
    /// Servers `i` and `i + SHARDS` form a shard.
    nodes: distlock_test_support::Cluster,
    replication: Replication,
    grace: RestartGrace,
}

impl Cluster {
    pub fn start(replication: Replication, grace: RestartGrace) -> Self {
        let nodes = distlock_test_support::Cluster::start_with(&replicated::group_options());
        Self {
            proxies: Proxies::start_translating(&redis::addresses(&nodes.servers)),
            nodes,
            replication,
            grace,
        }
    }

    /// Moves the slot of one lock of this kind to another shard. It pauses after the first key has
    /// moved, because the lock and its auxiliary keys may then be on different nodes.
    fn reshard(nodes: &distlock_test_support::Cluster, kind: Kind, rng: &mut Rng) {
        let slot = nodes.slot(&random_lock(kind, rng));
        let (owner, mut others) = (nodes.owner(slot), nodes.primaries());
        others.retain(|&index| index != owner);
        let moving = nodes.begin_move(slot, rng.choice(others).expect("another shard"));
        // The number of keys varies between runs. A fork keeps that from changing later choices.
        if let Some(key) = rng.fork().choice(moving.keys_left()) {
            moving.move_key(key);
        }
        sleep(random_duration(rng) / 3);
        moving.finish();
    }
}

/// The name in Redis of one of this kind's locks.
fn random_lock(kind: Kind, rng: &mut Rng) -> String {
    format!("lock:{}", rng.choice(kind.keys()).expect("a key"))
}

impl Store for Cluster {
    /// Names only the nodes that start as replicas, so the worker has to discover the primaries.
    fn url(&self, worker: usize) -> String {
        let seeds = self.proxies.hosts_among(worker, SHARDS..2 * SHARDS);
        self.grace
            .add_to(self.replication.add_to(format!("redis+cluster://{seeds}")))
    }

    fn faults(&self) -> Vec<Fault> {
        replicated::faults_with(Fault::Reshard)
    }

    fn inject(&mut self, injection: &Injection, rng: &mut Rng) -> Vec<KeyLoss> {
        let nodes = &mut self.nodes;
        // On a busy machine any fault can cause a failover in any shard, so the writes of every
        // primary are logged. A switchover is the exception: Cluster, unlike Sentinel, pauses the
        // primary's writes until the replica has them all, so it must lose nothing.
        let mut logged = nodes.primaries();
        logged.retain(|_| injection.fault != Fault::Switchover);
        let log = |index| Some((index, self.replication.log_writes(&nodes.servers[index])?));
        let logs = Vec::from_iter(logged.into_iter().filter_map(log));

        // The victim is a shard with a long-held lock, so that the fault is likely to hit a holder.
        let lock = random_lock(Kind::LongHeld, rng);
        let slot = nodes.slot(&lock);
        let old = nodes.owner(slot);
        let primary = &mut nodes.servers[old];
        let mut losses = Vec::new();
        match injection.fault {
            Fault::SlowLoad => {
                restart::slowly(primary, &lock);
                nodes.sync();
                restart::remove_fillers(&nodes.servers[nodes.owner(slot)], &lock);
            }
            Fault::RestartEmpty => {
                losses = restart::empty(&mut [primary], 1, self.grace, injection)
            }
            Fault::Reshard => {
                for kind in [Kind::LongHeld, Kind::Contended, Kind::Reader, Kind::Permit] {
                    Self::reshard(nodes, kind, rng);
                }
            }
            Fault::KillPrimary => {
                nodes.kill_primary(old);
                nodes.restart(old);
            }
            Fault::FreezePrimary => {
                primary.pause();
                nodes.successor_of(old);
                nodes.servers[old].resume();
            }
            Fault::Switchover => drop(nodes.fail_over(old)),
            Fault::LaggingFailover => {
                let replica = &nodes.servers[nodes.replicas_of(old)[0]];
                replicated::promote_lagging(replica, rng, || {
                    replica.run(&["CLUSTER", "FAILOVER", "TAKEOVER"]);
                });
                nodes.successor_of(old);
            }
            _ => replicated::inject_at_primary(primary, old, &self.proxies, injection, rng),
        }
        nodes.sync();
        for (index, log) in logs {
            let other = &nodes.servers[(index + SHARDS) % nodes.servers.len()];
            losses.extend(log.finish(injection.fault, other.is_primary().then_some(other)));
        }
        losses
    }

    fn leftovers(&self) -> Vec<String> {
        redis::leftovers(&self.nodes.servers, 0.0)
    }
}
