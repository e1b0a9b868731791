//! A primary, one replica and three Sentinels.

use distlock_test_support::SentinelGroup;
use fastrand::Rng;

use super::links::Links;
use super::redis::{self, Acks, Grace};
use super::{Store, Target, restart};
use crate::fault::{Fault, span};
use crate::history::KeyLoss;

const TAG: &str = "filler";

pub struct Watched {
    /// To the two servers, and then to the Sentinels.
    links: Links,
    group: SentinelGroup,
    acks: Acks,
    grace: Grace,
}

impl Watched {
    pub fn start(acks: Acks, grace: Grace) -> Self {
        let group = SentinelGroup::start_with(&redis::group_options());
        let addresses = [&group.servers, &group.sentinels].map(|all| redis::addresses(all));
        Self {
            links: Links::start_translating(&addresses.concat()),
            group,
            acks,
            grace,
        }
    }
}

impl Store for Watched {
    fn url(&self, place: usize) -> String {
        let hosts = self.links.hosts_among(place, 2..5);
        let plain = format!("redis+sentinel://{hosts}/{}", SentinelGroup::NAME);
        self.grace.url(self.acks.url(plain))
    }

    fn faults(&self) -> Vec<Fault> {
        Fault::of_replicated_redis(Fault::FreezeSentinel)
    }

    fn suffer(&mut self, target: &Target, rng: &mut Rng) -> Vec<KeyLoss> {
        let (group, links) = (&mut self.group, &self.links);
        let old = group.primary_index();
        // A loaded machine can turn any fault into a failover.
        let writes = self.acks.log_writes(&group.servers[old]);
        let (primary, time) = (&mut group.servers[old], redis::brief_span(rng));
        let mut losses = Vec::new();
        match target.fault {
            Fault::DropClients => redis::drop_clients(primary),
            Fault::FreezeServer => redis::freeze(&group.servers[rng.usize(..2)], time),
            Fault::FreezeSentinel => redis::freeze(&group.sentinels[rng.usize(..3)], span(rng) / 2),
            Fault::PauseClients | Fault::PauseWrites => redis::pause(primary, target.fault, time),
            Fault::BusyScript => redis::run_busy_script(primary, time, || links.cut(target.place)),
            Fault::RestartWithData => primary.restart_with_data(&[]),
            Fault::SlowLoad => {
                restart::slowly(primary, TAG);
                restart::remove_fillers(group.primary(), TAG);
            }
            Fault::RestartEmpty => losses = restart::empty(&mut [primary], 1, self.grace, target),
            Fault::KillPrimary => {
                let killed = group.kill_primary();
                group.restart(killed);
            }
            Fault::FreezePrimary => {
                primary.pause();
                group.successor_of(old);
                group.servers[old].resume();
            }
            Fault::Switchover => drop(group.fail_over()),
            Fault::LaggingFailover => {
                redis::lag(&group.servers[1 - old], rng, || {
                    group.fail_over();
                });
            }
            fault => links.suffer_at_primary(old, fault, target.place, rng),
        }
        group.sync();
        let new = group.primary_index();
        let successor = (new != old).then(|| &group.servers[new]);
        losses.extend(
            writes
                .into_iter()
                .flat_map(|log| log.finish(target.fault, successor)),
        );
        losses
    }

    fn leftovers(&self) -> Vec<String> {
        redis::leftovers(&self.group.servers, 0.0)
    }
}
