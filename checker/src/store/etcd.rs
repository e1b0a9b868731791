//! A cluster of three etcd members. None of its faults excuses an overlap.

use std::thread::sleep;

use distlock_test_support::{EtcdCluster, Outage};
use fastrand::Rng;

use super::proxies::Proxies;
use super::{Injection, Store};
use crate::fault::{Fault, random_duration};
use crate::history::KeyLoss;

/// Each fault of a member, with what happens and whether it happens to the leader.
const MEMBER_FAULTS: [(Fault, Outage, bool); 6] = [
    (Fault::KillPrimary, Outage::Kill, true),
    (Fault::FreezePrimary, Outage::Freeze, true),
    (Fault::CutOffPrimary, Outage::CutOff, true),
    (Fault::KillFollower, Outage::Kill, false),
    (Fault::FreezeFollower, Outage::Freeze, false),
    (Fault::CutOffFollower, Outage::CutOff, false),
];

pub struct Etcd {
    proxies: Proxies,
    cluster: EtcdCluster,
}

impl Etcd {
    pub fn start() -> Self {
        let cluster = EtcdCluster::start();
        Self {
            proxies: Proxies::start(&cluster.addresses()),
            cluster,
        }
    }

    /// A follower that a worker is connected to, if there is one.
    fn follower(&mut self, rng: &mut Rng) -> usize {
        let leader = self.cluster.leader();
        let mut followers = Vec::from_iter((0..EtcdCluster::SIZE).filter(|&it| it != leader));
        rng.shuffle(&mut followers);
        let used = followers.iter().find(|&&it| self.proxies.has_clients(it));
        *used.unwrap_or(&followers[0])
    }
}

impl Store for Etcd {
    /// Each worker begins with another member.
    fn url(&self, worker: usize) -> String {
        let hosts = self.proxies.hosts(worker);
        let mut hosts = Vec::from_iter(hosts.split(','));
        hosts.rotate_left(worker % EtcdCluster::SIZE);
        format!("etcd://{}", hosts.join(","))
    }

    fn faults(&self) -> Vec<Fault> {
        let own = MEMBER_FAULTS.map(|(fault, ..)| fault);
        [&own[..], &Fault::NETWORK_FAULTS].concat()
    }

    fn inject(&mut self, injection: &Injection, rng: &mut Rng) -> Vec<KeyLoss> {
        match MEMBER_FAULTS.iter().find(|it| it.0 == injection.fault) {
            Some(&(_, outage, is_leader)) => {
                let member = match is_leader {
                    true => self.cluster.leader(),
                    false => self.follower(rng),
                };
                self.cluster.begin(outage, member);
                sleep(random_duration(rng));
                self.cluster.end(outage, member);
            }
            None => self.proxies.inject_where_connected(injection, rng),
        }
        Vec::new()
    }

    fn leftovers(&self) -> Vec<String> {
        self.cluster.keys()
    }
}
