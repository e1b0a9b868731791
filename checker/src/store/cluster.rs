//! Three shards, each with one replica.

use std::thread::sleep;

use distlock_test_support::Cluster;
use fastrand::Rng;

use super::Store;
use super::redis::{self, Acks};
use crate::fault::{Exclusion, Fault, span};
use crate::workload::Kind;

pub struct Sharded {
    cluster: Cluster,
    acks: Acks,
}

impl Sharded {
    pub fn start(acks: Acks) -> Self {
        Self {
            cluster: Cluster::start_with(&redis::group_options()),
            acks,
        }
    }

    fn slot_of(&self, kind: Kind, rng: &mut Rng) -> u16 {
        let key = rng.choice(kind.keys()).expect("a key");
        self.cluster.slot(&format!("lock:{key}"))
    }

    /// Rests halfway, where a lock and its helper keys may be on two nodes.
    fn reshard(&self, kind: Kind, rng: &mut Rng) {
        let slot = self.slot_of(kind, rng);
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

impl Store for Sharded {
    fn url(&self, _place: usize) -> String {
        self.acks.url(self.cluster.url())
    }

    fn faults(&self) -> Vec<Fault> {
        let own = [Fault::DropClients, Fault::FreezeServer, Fault::Reshard];
        [&own[..], &Fault::FAILOVERS].concat()
    }

    fn suffer(&mut self, fault: Fault, _place: usize, rng: &mut Rng) -> Exclusion {
        let before = self.cluster.primaries();
        // A shard with a lock that is held for long.
        let old = self.cluster.owner(self.slot_of(Kind::Long, rng));
        let cluster = &mut self.cluster;
        match fault {
            Fault::DropClients => redis::drop_clients(&cluster.servers[old]),
            Fault::FreezeServer => redis::freeze_briefly(&cluster.servers[old], rng),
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
                cluster.servers[old].pause();
                cluster.successor_of(old);
                cluster.servers[old].resume();
            }
            Fault::Switchover => {
                cluster.fail_over(old);
                // Unlike Sentinel's, it stops the primary's writes until the replica has them all.
                return Exclusion::Promised;
            }
            Fault::LaggingFailover => {
                let replica = &cluster.servers[cluster.replicas_of(old)[0]];
                redis::lag(replica, rng, || {
                    replica.run(&["CLUSTER", "FAILOVER", "TAKEOVER"])
                });
                cluster.successor_of(old);
            }
            _ => unreachable!("{fault:?} is not a fault of this store"),
        }
        self.cluster.sync();
        match Fault::FAILOVERS.contains(&fault) || self.cluster.primaries() != before {
            true => self.acks.across_failover(),
            false => Exclusion::Promised,
        }
    }

    fn leftovers(&self) -> Vec<String> {
        redis::leftovers(&self.cluster.servers)
    }
}
