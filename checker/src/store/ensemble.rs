//! An ensemble of three ZooKeeper servers. None of its faults excuses an overlap.

use distlock_test_support::Ensemble;
use fastrand::Rng;

use super::proxies::Proxies;
use super::{Injection, Store};
use crate::fault::Fault;
use crate::history::KeyLoss;

const ROOT: &str = "/checker";

pub struct ZooKeeperEnsemble {
    proxies: Proxies,
    ensemble: Ensemble,
}

impl ZooKeeperEnsemble {
    pub fn start() -> Self {
        let ensemble = Ensemble::start();
        Self {
            proxies: Proxies::start(&ensemble.addresses()),
            ensemble,
        }
    }
}

impl Store for ZooKeeperEnsemble {
    fn url(&self, worker: usize) -> String {
        format!("zookeeper://{}{ROOT}", self.proxies.hosts(worker))
    }

    fn faults(&self) -> Vec<Fault> {
        let own = [Fault::KillPrimary, Fault::FreezePrimary];
        [&own[..], &Fault::NETWORK_FAULTS].concat()
    }

    fn inject(&mut self, injection: &Injection, rng: &mut Rng) -> Vec<KeyLoss> {
        match injection.fault {
            Fault::KillPrimary => self.ensemble.kill_and_restart_leader(),
            Fault::FreezePrimary => self.ensemble.freeze_leader_until_replaced(),
            _ => self.proxies.inject(injection, rng),
        }
        Vec::new()
    }

    fn leftovers(&self) -> Vec<String> {
        self.ensemble.locks(ROOT)
    }
}
