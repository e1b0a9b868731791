//! Redis or Kvrocks servers without replicas: a single server, or three for Redlock.

use std::thread::sleep;

use distlock_test_support::{RedisServer, RedlockGroup};
use fastrand::Rng;

use super::proxies::Proxies;
use super::restart::{self, ANY_SLOT, RestartGrace};
use super::{Injection, Store, redis};
use crate::fault::{Fault, random_duration};
use crate::history::KeyLoss;
use crate::workload::TTL;

/// Kvrocks has no `CLIENT PAUSE` and no `BUSY`, and keeps its data on disk with nothing to load.
const KVROCKS_FAULTS: [Fault; 3] = [
    Fault::DropClients,
    Fault::FreezeServer,
    Fault::RestartWithData,
];

pub struct Independent {
    scheme: &'static str,
    /// The options of the URL, with their leading `?`.
    query: &'static str,
    grace: RestartGrace,
    faults: Vec<Fault>,
    proxies: Proxies,
    servers: Vec<RedisServer>,
}

impl Independent {
    pub fn single(query: &'static str, grace: RestartGrace) -> Self {
        Self::new("redis", vec![RedisServer::start()], query, grace)
    }

    pub fn redlock(grace: RestartGrace) -> Self {
        Self::new("redlock", RedlockGroup::start(3).servers, "", grace)
    }

    pub fn resp2() -> Self {
        let server = RedisServer::builder().without("HELLO").start();
        let mut this = Self::new("redis", vec![server], "", RestartGrace::Off);
        this.faults.push(Fault::StallMessages);
        this
    }

    pub fn kvrocks() -> Self {
        Self {
            faults: KVROCKS_FAULTS.to_vec(),
            ..Self::new("redis", vec![RedisServer::kvrocks()], "", RestartGrace::Off)
        }
    }

    fn new(
        scheme: &'static str,
        servers: Vec<RedisServer>,
        query: &'static str,
        grace: RestartGrace,
    ) -> Self {
        Self {
            scheme,
            query,
            grace,
            faults: [&Fault::REDIS_FAULTS[..], &[Fault::LongOutage]].concat(),
            proxies: Proxies::start(&redis::addresses(&servers)),
            servers,
        }
    }
}

impl Store for Independent {
    fn url(&self, worker: usize) -> String {
        let hosts = self.proxies.hosts(worker);
        self.grace
            .add_to(format!("{}://{hosts}{}", self.scheme, self.query))
    }

    fn faults(&self) -> Vec<Fault> {
        [&Fault::NETWORK_FAULTS[..], &self.faults].concat()
    }

    fn inject(&mut self, injection: &Injection, rng: &mut Rng) -> Vec<KeyLoss> {
        // The fault affects either a minority or a majority of the servers.
        let count = rng.usize(1..=self.servers.len() / 2 + 1);
        let mut servers = Vec::from_iter(&mut self.servers);
        rng.shuffle(&mut servers);
        let (victims, proxies) = (&mut servers[..count], &self.proxies);
        let duration = random_duration(rng);
        match injection.fault {
            Fault::SlowLoad => in_parallel(victims, |server| {
                restart::slowly(server, ANY_SLOT);
                restart::remove_fillers(server, ANY_SLOT);
            }),
            Fault::LongOutage => in_parallel(victims, |server| {
                server.stop();
                sleep(TTL);
                server.restart();
            }),
            Fault::RestartEmpty => {
                return restart::empty(&mut servers, count, self.grace, injection);
            }
            fault if fault.is_on_the_network() => proxies.inject(injection, rng),
            _ => in_parallel(victims, |server| {
                redis::inject(server, proxies, injection, duration)
            }),
        }
        Vec::new()
    }

    fn leftovers(&self) -> Vec<String> {
        redis::leftovers(&self.servers, 0.0)
    }
}

fn in_parallel(servers: &mut [&mut RedisServer], fault: impl Fn(&mut RedisServer) + Sync) {
    std::thread::scope(|scope| {
        for server in servers {
            scope.spawn(|| fault(server));
        }
    });
}
