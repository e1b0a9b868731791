//! Two Redis servers behind twemproxy. The network faults are between a worker and twemproxy.

use distlock_test_support::{RedlockGroup, ShardingProxy, Twemproxy};
use fastrand::Rng;

use super::proxies::Proxies;
use super::{Injection, Store, redis};
use crate::fault::{Fault, random_duration};
use crate::history::KeyLoss;

/// The faults of one shard. None loses a key, so no overlap is excused.
const SHARD_FAULTS: [Fault; 5] = [
    Fault::DropClients,
    Fault::FreezeServer,
    Fault::PauseWrites,
    Fault::BusyScript,
    Fault::RestartWithData,
];

/// With a timeout, twemproxy reports a failure for a request that a frozen shard still runs later. With two
/// connections to each shard, it can reorder the requests of one client.
const SETTINGS: &str = "timeout: 400\n  server_connections: 2";

pub struct Sharded {
    proxies: Proxies,
    twemproxy: ShardingProxy,
}

impl Sharded {
    pub fn start() -> Self {
        let twemproxy = Twemproxy::start_with(RedlockGroup::start(2).servers, SETTINGS);
        Self {
            proxies: Proxies::start(&[twemproxy.address()]),
            twemproxy,
        }
    }
}

impl Store for Sharded {
    fn url(&self, worker: usize) -> String {
        format!("redis://{}", self.proxies.hosts(worker))
    }

    fn faults(&self) -> Vec<Fault> {
        [&Fault::NETWORK_FAULTS[..], &SHARD_FAULTS].concat()
    }

    fn inject(&mut self, injection: &Injection, rng: &mut Rng) -> Vec<KeyLoss> {
        if injection.fault.is_on_the_network() {
            self.proxies.inject(injection, rng);
        } else {
            let shard = &mut self.twemproxy.shards[rng.usize(..2)];
            redis::inject(shard, &self.proxies, injection, random_duration(rng));
        }
        Vec::new()
    }

    fn leftovers(&self) -> Vec<String> {
        redis::leftovers(&self.twemproxy.shards, 0.0)
    }
}
