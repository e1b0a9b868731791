//! Three ZooKeeper servers. No fault of theirs excuses an overlap.

use distlock_test_support::Ensemble;
use fastrand::Rng;

use super::links::Links;
use super::{Store, Target};
use crate::fault::Fault;
use crate::history::KeyLoss;

const ROOT: &str = "/checker";

pub struct ZooKeepers {
    links: Links,
    ensemble: Ensemble,
}

impl ZooKeepers {
    pub fn start() -> Self {
        let ensemble = Ensemble::start();
        Self {
            links: Links::start(&ensemble.addresses()),
            ensemble,
        }
    }
}

impl Store for ZooKeepers {
    fn url(&self, place: usize) -> String {
        format!("zookeeper://{}{ROOT}", self.links.hosts(place))
    }

    fn faults(&self) -> Vec<Fault> {
        let own = [Fault::KillPrimary, Fault::FreezePrimary];
        [&own[..], &Fault::OF_LINKS].concat()
    }

    fn suffer(&mut self, target: &Target, rng: &mut Rng) -> Vec<KeyLoss> {
        match target.fault {
            Fault::KillPrimary => self.ensemble.kill_and_restart_leader(),
            Fault::FreezePrimary => self.ensemble.freeze_leader_until_replaced(),
            fault => self.links.suffer(fault, target.place, rng),
        }
        Vec::new()
    }

    fn leftovers(&self) -> Vec<String> {
        self.ensemble.locks(ROOT)
    }
}
