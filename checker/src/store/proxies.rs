//! Network faults. Each worker reaches each server through its own TCP proxy, so that a fault can
//! affect one worker alone. This works for any protocol.

use std::net::SocketAddr;
use std::ops::Range;
use std::thread::sleep;
use std::time::Duration;

use distlock_test_support::Proxy;
use fastrand::Rng;

use super::Injection;
use crate::fault::{Fault, random_duration};
use crate::wait::wait_until;
use crate::workload::WORKERS;

/// Indexed by worker, and then by server.
pub struct Proxies(Vec<Vec<Proxy>>);

impl Proxies {
    pub fn start(servers: &[SocketAddr]) -> Self {
        let to_each_server = |_| servers.iter().copied().map(Proxy::start).collect();
        Self((0..WORKERS).map(to_each_server).collect())
    }

    /// For Redis servers that announce each other's addresses. The proxies replace those ports with
    /// their own, so that a worker keeps using them after a failover or a redirection.
    pub fn start_translating(servers: &[SocketAddr]) -> Self {
        let this = Self::start(servers);
        for proxies in &this.0 {
            let ports = servers.iter().zip(proxies);
            let ports = ports.map(|(server, proxy)| (server.port(), proxy.address().port()));
            let ports = Vec::from_iter(ports);
            proxies
                .iter()
                .for_each(|proxy| proxy.translate_ports(&ports));
        }
        this
    }

    /// The addresses of this worker's proxies, separated by commas as in a URL.
    pub fn hosts(&self, worker: usize) -> String {
        self.hosts_among(worker, 0..self.0[worker].len())
    }

    /// Like [`hosts`](Self::hosts), for only some of the servers.
    pub fn hosts_among(&self, worker: usize, servers: Range<usize>) -> String {
        let proxies = self.0[worker][servers].iter();
        Vec::from_iter(proxies.map(|proxy| proxy.address().to_string())).join(",")
    }

    /// The source ports of this worker's connections, as the servers see them.
    pub fn client_ports(&self, worker: usize) -> Vec<u16> {
        self.0[worker]
            .iter()
            .flat_map(Proxy::client_ports)
            .collect()
    }

    /// Whether any worker has a connection to this server.
    pub fn has_clients(&self, server: usize) -> bool {
        (self.0.iter()).any(|proxies| !proxies[server].client_ports().is_empty())
    }

    /// Closes this worker's connections. It can reconnect at once.
    pub fn cut(&self, worker: usize) {
        self.0[worker].iter().for_each(Proxy::cut);
    }

    /// Injects one of [`Fault::NETWORK_FAULTS`] between a worker and some or all of the servers.
    pub fn inject(&self, injection: &Injection, rng: &mut Rng) {
        let server = rng.usize(..self.0[injection.worker].len());
        self.disturb(server, injection, rng);
    }

    /// Like [`inject`](Self::inject), but the fault always includes the connection to `server`.
    /// It first waits until the worker has such a connection.
    pub fn inject_including(&self, server: usize, injection: &Injection, rng: &mut Rng) {
        wait_until(
            "the worker connects to the server through its proxy",
            || !self.0[injection.worker][server].client_ports().is_empty(),
        );
        self.disturb(server, injection, rng);
    }

    /// Like [`inject`](Self::inject), for a worker that uses one server at a time. The fault includes
    /// that server, if the worker is connected.
    pub fn inject_where_connected(&self, injection: &Injection, rng: &mut Rng) {
        let mut proxies = self.0[injection.worker].iter();
        match proxies.position(|proxy| !proxy.client_ports().is_empty()) {
            Some(server) => self.disturb(server, injection, rng),
            None => self.inject(injection, rng),
        }
    }

    /// Applies the fault to the proxy for `server` and to a random selection of the others.
    fn disturb(&self, server: usize, injection: &Injection, rng: &mut Rng) {
        let mut others = Vec::from_iter(&self.0[injection.worker]);
        let required = others.remove(server);
        let count = rng.usize(..=others.len());
        let mut proxies = rng.choose_multiple(others, count);
        proxies.push(required);
        for proxy in &proxies {
            match injection.fault {
                Fault::DelayConnection => proxy.delay(Duration::from_millis(rng.u64(20..400))),
                Fault::CutConnection => proxy.refuse(),
                Fault::SilenceConnection => proxy.silence(),
                Fault::StallRequests => proxy.hold_requests(),
                Fault::StallReplies => proxy.hold_replies(),
                Fault::StallMessages => proxy.hold_messages(),
                fault => unreachable!("{fault:?} is not a network fault"),
            }
        }
        sleep(random_duration(rng));
        proxies.iter().for_each(|proxy| proxy.heal());
    }
}
