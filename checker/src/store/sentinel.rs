//! A primary, one replica and three Sentinels.

use distlock_test_support::SentinelGroup;
use fastrand::Rng;

use super::Store;
use super::redis::{self, Acks};
use crate::fault::{Exclusion, Fault, span};

pub struct Watched {
    group: SentinelGroup,
    acks: Acks,
}

impl Watched {
    pub fn start(acks: Acks) -> Self {
        Self {
            group: SentinelGroup::start_with(&redis::group_options()),
            acks,
        }
    }
}

impl Store for Watched {
    fn url(&self, _place: usize) -> String {
        self.acks.url(self.group.url())
    }

    fn faults(&self) -> Vec<Fault> {
        let own = [
            Fault::DropClients,
            Fault::FreezeServer,
            Fault::FreezeSentinel,
        ];
        [&own[..], &Fault::FAILOVERS].concat()
    }

    fn suffer(&mut self, fault: Fault, _place: usize, rng: &mut Rng) -> Exclusion {
        let group = &mut self.group;
        let old = group.primary_index();
        match fault {
            Fault::DropClients => redis::drop_clients(&group.servers[old]),
            Fault::FreezeServer => redis::freeze_briefly(&group.servers[rng.usize(..2)], rng),
            Fault::FreezeSentinel => redis::freeze(&group.sentinels[rng.usize(..3)], span(rng) / 2),
            Fault::KillPrimary => {
                let killed = group.kill_primary();
                group.restart(killed);
            }
            Fault::FreezePrimary => {
                group.servers[old].pause();
                group.successor_of(old);
                group.servers[old].resume();
            }
            Fault::Switchover => drop(group.fail_over()),
            Fault::LaggingFailover => {
                redis::lag(&group.servers[1 - old], rng, || {
                    group.fail_over();
                });
            }
            _ => unreachable!("{fault:?} is not a fault of this store"),
        }
        group.sync();
        match Fault::FAILOVERS.contains(&fault) || group.primary_index() != old {
            true => self.acks.across_failover(),
            false => Exclusion::Promised,
        }
    }

    fn leftovers(&self) -> Vec<String> {
        redis::leftovers(&self.group.servers)
    }
}
