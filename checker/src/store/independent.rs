//! Servers with no replicas: one alone, or a quorum.

use std::thread::sleep;

use distlock_test_support::{Quorum, RedisServer};
use fastrand::Rng;

use super::links::Links;
use super::redis::{self, Grace};
use super::{Store, Target, restart};
use crate::fault::{Fault, span};
use crate::history::KeyLoss;
use crate::workload::TTL;

/// Kvrocks has no `CLIENT PAUSE` and no `BUSY`, and keeps its data on disk with nothing to load.
const OF_KVROCKS: [Fault; 3] = [
    Fault::DropClients,
    Fault::FreezeServer,
    Fault::RestartWithData,
];
const TAG: &str = "filler";

pub struct Independent {
    scheme: &'static str,
    query: &'static str,
    grace: Grace,
    faults: Vec<Fault>,
    links: Links,
    servers: Vec<RedisServer>,
}

impl Independent {
    pub fn single(query: &'static str, grace: Grace) -> Self {
        Self::of("redis", vec![RedisServer::start()], query, grace)
    }

    pub fn quorum(grace: Grace) -> Self {
        Self::of("redlock", Quorum::start(3).servers, "", grace)
    }

    pub fn kvrocks() -> Self {
        Self {
            faults: OF_KVROCKS.to_vec(),
            ..Self::of("redis", vec![RedisServer::kvrocks()], "", Grace::Off)
        }
    }

    fn of(
        scheme: &'static str,
        servers: Vec<RedisServer>,
        query: &'static str,
        grace: Grace,
    ) -> Self {
        Self {
            scheme,
            query,
            grace,
            faults: [&Fault::OF_REDIS[..], &[Fault::LongOutage]].concat(),
            links: Links::start(&redis::addresses(&servers)),
            servers,
        }
    }
}

impl Store for Independent {
    fn url(&self, place: usize) -> String {
        let hosts = self.links.hosts(place);
        (self.grace).url(format!("{}://{hosts}{}", self.scheme, self.query))
    }

    fn faults(&self) -> Vec<Fault> {
        [&Fault::OF_LINKS[..], &self.faults].concat()
    }

    fn suffer(&mut self, target: &Target, rng: &mut Rng) -> Vec<KeyLoss> {
        // A minority or a majority.
        let count = rng.usize(1..=self.servers.len() / 2 + 1);
        let mut servers = Vec::from_iter(&mut self.servers);
        rng.shuffle(&mut servers);
        let (victims, time, links) = (&mut servers[..count], span(rng), &self.links);
        match target.fault {
            Fault::DropClients => at_once(victims, |server| redis::drop_clients(server)),
            Fault::FreezeServer => at_once(victims, |server| redis::freeze(server, time)),
            Fault::PauseClients | Fault::PauseWrites => {
                at_once(victims, |server| redis::pause(server, target.fault, time));
            }
            Fault::BusyScript => at_once(victims, |server| {
                redis::run_busy_script(server, time, || links.cut(target.place));
            }),
            Fault::RestartWithData => at_once(victims, |server| server.restart_with_data(&[])),
            Fault::SlowLoad => at_once(victims, |server| {
                restart::slowly(server, TAG);
                restart::remove_fillers(server, TAG);
            }),
            Fault::LongOutage => at_once(victims, |server| {
                server.stop();
                sleep(TTL);
                server.restart();
            }),
            Fault::RestartEmpty => return restart::empty(&mut servers, count, self.grace, target),
            fault => links.suffer(fault, target.place, rng),
        }
        Vec::new()
    }

    fn leftovers(&self) -> Vec<String> {
        redis::leftovers(&self.servers, 0.0)
    }
}

fn at_once(servers: &mut [&mut RedisServer], fault: impl Fn(&mut RedisServer) + Sync) {
    std::thread::scope(|scope| {
        for server in servers {
            scope.spawn(|| fault(server));
        }
    });
}
