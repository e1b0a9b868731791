//! A Redis primary with one replica, monitored by three Sentinels.

use distlock_test_support::SentinelGroup;
use fastrand::Rng;

use super::proxies::Proxies;
use super::replicated::{self, Replication};
use super::restart::{self, ANY_SLOT, RestartGrace};
use super::{Injection, Store, redis};
use crate::fault::{Fault, random_duration};
use crate::history::KeyLoss;

const SERVERS: usize = 2;
const SENTINELS: usize = 3;

pub struct Sentinel {
    /// Each worker's proxies to the servers come first, and then those to the Sentinels.
    proxies: Proxies,
    group: SentinelGroup,
    replication: Replication,
    grace: RestartGrace,
}

impl Sentinel {
    pub fn start(replication: Replication, grace: RestartGrace) -> Self {
        let group = SentinelGroup::start_with(&replicated::group_options());
        let addresses = [&group.servers, &group.sentinels].map(|all| redis::addresses(all));
        Self {
            proxies: Proxies::start_translating(&addresses.concat()),
            group,
            replication,
            grace,
        }
    }
}

impl Store for Sentinel {
    fn url(&self, worker: usize) -> String {
        let hosts = self
            .proxies
            .hosts_among(worker, SERVERS..SERVERS + SENTINELS);
        let url = format!("redis+sentinel://{hosts}/{}", SentinelGroup::NAME);
        self.grace.add_to(self.replication.add_to(url))
    }

    fn faults(&self) -> Vec<Fault> {
        replicated::faults_with(Fault::FreezeSentinel)
    }

    fn inject(&mut self, injection: &Injection, rng: &mut Rng) -> Vec<KeyLoss> {
        let group = &mut self.group;
        let old = group.primary_index();
        // On a busy machine any fault can cause a failover, so the writes are always logged.
        let log = self.replication.log_writes(&group.servers[old]);
        let primary = &mut group.servers[old];
        let mut losses = Vec::new();
        match injection.fault {
            Fault::FreezeServer => {
                let server = &group.servers[rng.usize(..SERVERS)];
                redis::freeze(server, replicated::short_duration(rng));
            }
            Fault::FreezeSentinel => {
                let sentinel = &group.sentinels[rng.usize(..SENTINELS)];
                redis::freeze(sentinel, random_duration(rng) / 2);
            }
            Fault::SlowLoad => {
                restart::slowly(primary, ANY_SLOT);
                restart::remove_fillers(group.primary(), ANY_SLOT);
            }
            Fault::RestartEmpty => {
                losses = restart::empty(&mut [primary], 1, self.grace, injection)
            }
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
                replicated::promote_lagging(&group.servers[1 - old], rng, || {
                    group.fail_over();
                });
            }
            _ => replicated::inject_at_primary(primary, old, &self.proxies, injection, rng),
        }
        group.sync();
        let new = group.primary_index();
        if let Some(log) = log {
            losses.extend(log.finish(injection.fault, (new != old).then(|| &group.servers[new])));
        }
        losses
    }

    fn leftovers(&self) -> Vec<String> {
        redis::leftovers(&self.group.servers, 0.0)
    }
}
