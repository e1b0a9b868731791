//! A proxy between each worker and each server, whatever the protocol.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use distlock_test_support::Proxy;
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

    /// The hosts of this worker's URL.
    pub fn hosts(&self, place: usize) -> String {
        let addresses = self.0[place].iter().map(|link| link.address().to_string());
        addresses.collect::<Vec<_>>().join(",")
    }

    /// One of [`Fault::OF_LINKS`], on some or all of this worker's links.
    pub fn suffer(&self, fault: Fault, place: usize, rng: &mut Rng) {
        let count = rng.usize(1..=self.0[place].len());
        let links = rng.choose_multiple(&self.0[place], count);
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
