//! Three shards, each with one replica.

use std::thread::sleep;

use distlock_test_support::Cluster;
use fastrand::Rng;

use super::links::Links;
use super::redis::{self, Acks, Grace};
use super::{Store, Target, restart};
use crate::fault::{Fault, span};
use crate::history::KeyLoss;
use crate::workload::Kind;

const SHARDS: usize = 3;

pub struct Sharded {
    links: Links,
    cluster: Cluster,
    acks: Acks,
    grace: Grace,
}

impl Sharded {
    pub fn start(acks: Acks, grace: Grace) -> Self {
        let cluster = Cluster::start_with(&redis::group_options());
        Self {
            links: Links::start_translating(&redis::addresses(&cluster.servers)),
            cluster,
            acks,
            grace,
        }
    }

    /// Rests halfway, where a lock and its helper keys may be on two nodes.
    fn reshard(&self, kind: Kind, rng: &mut Rng) {
        let slot = self.cluster.slot(&lock_of(kind, rng));
        let (owner, mut others) = (self.cluster.owner(slot), self.cluster.primaries());
        others.retain(|&index| index != owner);
        let moving = self
            .cluster
            .begin_move(slot, rng.choice(others).expect("another shard"));
        // Forked, since the number of keys is not for the seed to say.
        if let Some(key) = rng.fork().choice(moving.keys_left()) {
            moving.move_key(key);
        }
        sleep(span(rng) / 3);
        moving.finish();
    }
}

fn lock_of(kind: Kind, rng: &mut Rng) -> String {
    format!("lock:{}", rng.choice(kind.keys()).expect("a key"))
}

impl Store for Sharded {
    /// The seeds start as replicas, so a worker has to learn of its links to the primaries.
    fn url(&self, place: usize) -> String {
        let seeds = self.links.hosts_among(place, SHARDS..2 * SHARDS);
        (self.grace).url(self.acks.url(format!("redis+cluster://{seeds}")))
    }

    fn faults(&self) -> Vec<Fault> {
        Fault::of_replicated_redis(Fault::Reshard)
    }

    fn suffer(&mut self, target: &Target, rng: &mut Rng) -> Vec<KeyLoss> {
        let (cluster, links) = (&mut self.cluster, &self.links);
        // A loaded machine can turn any fault into a failover, of any shard. Unlike Sentinel's, an
        // ordered one stops the primary's writes until the replica has them all.
        let mut logged = cluster.primaries();
        logged.retain(|_| target.fault != Fault::Switchover);
        let log = |index| Some((index, self.acks.log_writes(&cluster.servers[index])?));
        let logs = Vec::from_iter(logged.into_iter().filter_map(log));

        // A shard with a lock that is held for long.
        let lock = lock_of(Kind::Long, rng);
        let slot = cluster.slot(&lock);
        let old = cluster.owner(slot);
        let (primary, time) = (&mut cluster.servers[old], redis::brief_span(rng));
        let mut losses = Vec::new();
        match target.fault {
            Fault::DropClients => redis::drop_clients(primary),
            Fault::FreezeServer => redis::freeze(primary, time),
            Fault::PauseClients | Fault::PauseWrites => redis::pause(primary, target.fault, time),
            Fault::BusyScript => redis::run_busy_script(primary, time, || links.cut(target.place)),
            Fault::RestartWithData => primary.restart_with_data(&[]),
            Fault::SlowLoad => {
                restart::slowly(primary, &lock);
                cluster.sync();
                restart::remove_fillers(&cluster.servers[cluster.owner(slot)], &lock);
            }
            Fault::RestartEmpty => losses = restart::empty(&mut [primary], 1, self.grace, target),
            Fault::Reshard => {
                for kind in [Kind::Long, Kind::Hot, Kind::Reader, Kind::Permit] {
                    self.reshard(kind, rng);
                }
            }
            Fault::KillPrimary => {
                cluster.kill_primary(old);
                cluster.restart(old);
            }
            Fault::FreezePrimary => {
                primary.pause();
                cluster.successor_of(old);
                cluster.servers[old].resume();
            }
            Fault::Switchover => drop(cluster.fail_over(old)),
            Fault::LaggingFailover => {
                let replica = &cluster.servers[cluster.replicas_of(old)[0]];
                redis::lag(replica, rng, || {
                    replica.run(&["CLUSTER", "FAILOVER", "TAKEOVER"])
                });
                cluster.successor_of(old);
            }
            fault => links.suffer_at_primary(old, fault, target.place, rng),
        }
        self.cluster.sync();
        let servers = &self.cluster.servers;
        for (index, log) in logs {
            let other = &servers[(index + SHARDS) % servers.len()];
            losses.extend(log.finish(target.fault, other.is_primary().then_some(other)));
        }
        losses
    }

    fn leftovers(&self) -> Vec<String> {
        redis::leftovers(&self.cluster.servers, 0.0)
    }
}
