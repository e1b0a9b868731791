//! A proxy between each worker and each server, whatever the protocol.

use std::net::SocketAddr;
use std::ops::Range;
use std::thread::sleep;
use std::time::Duration;

use distlock_test_support::{Proxy, eventually_blocking};
use fastrand::Rng;

use crate::fault::{Fault, span};
use crate::workload::WORKERS;

/// By worker, then by server.
pub struct Links(Vec<Vec<Proxy>>);

impl Links {
    pub fn start(servers: &[SocketAddr]) -> Self {
        let to_each = |_| servers.iter().copied().map(Proxy::start).collect();
        Self((0..WORKERS).map(to_each).collect())
    }

    /// For Redis servers that name each other: a worker is told of its own links in their place.
    pub fn start_translating(servers: &[SocketAddr]) -> Self {
        let this = Self::start(servers);
        for links in &this.0 {
            let ports = servers.iter().zip(links);
            let ports = ports.map(|(server, link)| (server.port(), link.address().port()));
            let ports = Vec::from_iter(ports);
            links.iter().for_each(|link| link.translate_ports(&ports));
        }
        this
    }

    /// The hosts of this worker's URL.
    pub fn hosts(&self, place: usize) -> String {
        self.hosts_among(place, 0..self.0[place].len())
    }

    pub fn hosts_among(&self, place: usize, servers: Range<usize>) -> String {
        let links = self.0[place][servers].iter();
        Vec::from_iter(links.map(|link| link.address().to_string())).join(",")
    }

    /// The ports from which this worker's connections reach the servers.
    pub fn client_ports(&self, place: usize) -> Vec<u16> {
        self.0[place].iter().flat_map(Proxy::client_ports).collect()
    }

    /// Closes this worker's connections. New ones work.
    pub fn cut(&self, place: usize) {
        self.0[place].iter().for_each(Proxy::cut);
    }

    /// One of [`Fault::OF_LINKS`], on some or all of this worker's links.
    pub fn suffer(&self, fault: Fault, place: usize, rng: &mut Rng) {
        let first = rng.usize(..self.0[place].len());
        self.suffer_with(first, fault, place, rng);
    }

    /// The same, where the link to this primary is one of them.
    pub fn suffer_at_primary(&self, primary: usize, fault: Fault, place: usize, rng: &mut Rng) {
        eventually_blocking("the worker reaches the primary through its link", || {
            !self.0[place][primary].client_ports().is_empty()
        });
        self.suffer_with(primary, fault, place, rng);
    }

    fn suffer_with(&self, server: usize, fault: Fault, place: usize, rng: &mut Rng) {
        let mut others = Vec::from_iter(&self.0[place]);
        let first = others.remove(server);
        let count = rng.usize(..=others.len());
        let mut links = rng.choose_multiple(others, count);
        links.push(first);
        for link in &links {
            match fault {
                Fault::DelayLink => link.delay(Duration::from_millis(rng.u64(20..400))),
                Fault::CutLink => link.refuse(),
                Fault::SilenceLink => link.silence(),
                Fault::StallRequests => link.hold_requests(),
                Fault::StallReplies => link.hold_replies(),
                _ => unreachable!("{fault:?} is not a fault of a link"),
            }
        }
        sleep(span(rng));
        links.iter().for_each(|link| link.heal());
    }
}
