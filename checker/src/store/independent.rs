//! Servers with no replicas: one alone, or a quorum.

use std::path::Path;
use std::thread::sleep;

use distlock_test_support::{Quorum, RedisServer};
use fastrand::Rng;

use super::links::Links;
use super::{Store, redis};
use crate::fault::{Exclusion, Fault, span};
use crate::workload::TTL;

const OF_SERVERS: [Fault; 5] = [
    Fault::DropClients,
    Fault::FreezeServer,
    Fault::RestartWithData,
    Fault::LongOutage,
    Fault::RestartEmpty,
];

pub struct Independent {
    scheme: &'static str,
    query: &'static str,
    links: Links,
    servers: Vec<RedisServer>,
}

impl Independent {
    pub fn start(scheme: &'static str, count: usize, query: &'static str) -> Self {
        let servers = Quorum::start(count).servers;
        let addresses: Vec<_> = servers.iter().map(RedisServer::address).collect();
        Self {
            scheme,
            query,
            links: Links::start(&addresses),
            servers,
        }
    }
}

impl Store for Independent {
    fn url(&self, place: usize) -> String {
        format!(
            "{}://{}{}",
            self.scheme,
            self.links.hosts(place),
            self.query
        )
    }

    fn faults(&self) -> Vec<Fault> {
        [Fault::OF_LINKS, OF_SERVERS].concat()
    }

    fn suffer(&mut self, fault: Fault, place: usize, rng: &mut Rng) -> Exclusion {
        // A minority or a majority.
        let count = rng.usize(1..=self.servers.len() / 2 + 1);
        let mut servers = rng.choose_multiple(&mut self.servers, count);
        match fault {
            Fault::DropClients => servers
                .iter()
                .for_each(|server| redis::drop_clients(server)),
            Fault::FreezeServer => {
                servers.iter().for_each(|server| server.pause());
                sleep(span(rng));
                servers.iter().for_each(|server| server.resume());
            }
            Fault::RestartWithData => servers.into_iter().for_each(restart_with_data),
            Fault::LongOutage => {
                servers.iter_mut().for_each(|server| server.stop());
                sleep(TTL);
                servers.into_iter().for_each(RedisServer::restart);
            }
            Fault::RestartEmpty => {
                servers.into_iter().for_each(RedisServer::restart);
                return Exclusion::NotPromised;
            }
            _ => self.links.suffer(fault, place, rng),
        }
        Exclusion::Promised
    }

    fn leftovers(&self) -> Vec<String> {
        redis::leftovers(&self.servers)
    }
}

fn restart_with_data(server: &mut RedisServer) {
    // Under a name that a restart does not clear away.
    const KEPT: &str = "kept.rdb";
    let setting = |name| server.query::<(String, String)>(&["CONFIG", "GET", name]).1;
    let saved = Path::new(&setting("dir")).join(setting("dbfilename"));
    let reply = server.try_query::<()>(&["SHUTDOWN", "SAVE"]);
    assert!(
        reply.is_err_and(|error| error.is_io_error()),
        "it did not shut down"
    );
    std::fs::rename(&saved, saved.with_file_name(KEPT)).expect("the server has saved");
    server.restart_with(&["--dbfilename", KEPT]);
}
