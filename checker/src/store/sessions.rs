//! MySQL, PostgreSQL and ZooKeeper, one server each.

use distlock_test_support::{Space, Store as Kind, eventually_blocking};
use fastrand::Rng;

use super::links::Links;
use super::{Store, Target};
use crate::clock::now;
use crate::fault::Fault;
use crate::history::KeyLoss;
use crate::workload::WORKERS;

pub struct Sessions {
    kind: Kind,
    links: Links,
    space: Space,
}

impl Sessions {
    pub fn start(kind: Kind) -> Self {
        let space = kind.alone();
        Self {
            kind,
            links: Links::start(&[space.address()]),
            space,
        }
    }

    /// Whether a session ends with its connection, and its locks before their holder can know.
    fn is_sql(&self) -> bool {
        self.kind != Kind::ZooKeeper
    }

    /// The client's port of each session that the server has.
    fn session_ports(&self) -> Vec<u16> {
        let ports = self.space.sql(match self.kind {
            Kind::MySql => {
                "SELECT SUBSTRING_INDEX(host, ':', -1) FROM information_schema.processlist"
            }
            _ => "SELECT client_port FROM pg_stat_activity",
        });
        ports.iter().filter_map(|port| port.parse().ok()).collect()
    }

    /// Causes a fault that ends the sessions of the workers in these places, and sees which did.
    fn end_sessions(
        &self,
        places: &[usize],
        target: &Target,
        fault: impl FnOnce(),
    ) -> Vec<KeyLoss> {
        let before = self.session_ports();
        let own = |&place: &usize| {
            let mut ports = self.links.client_ports(place);
            ports.retain(|port| before.contains(port));
            (place, ports)
        };
        let sessions = Vec::from_iter(places.iter().map(own));
        let after = now();
        fault();
        let mut left = Vec::new();
        eventually_blocking("the sessions end", || {
            left = self.session_ports();
            let ports = sessions.iter().flat_map(|(_, ports)| ports);
            // One that waits for a lock may not notice that its connection was cut.
            target.fault == Fault::CutLink || !ports.into_iter().any(|port| left.contains(port))
        });
        let by = now();
        let ended = sessions.iter();
        let ended = ended.filter(|(_, ports)| ports.iter().any(|port| !left.contains(port)));
        let loss = |&(place, _): &(usize, _)| KeyLoss {
            fault: target.fault,
            key: None,
            holder: Some(target.workers[place]),
            after,
            by,
        };
        ended.map(loss).collect()
    }
}

impl Store for Sessions {
    fn url(&self, place: usize) -> String {
        self.space.url_via(self.links.hosts(place))
    }

    fn faults(&self) -> Vec<Fault> {
        let mut faults = Fault::OF_LINKS.to_vec();
        faults.push(Fault::RestartWithData);
        faults.extend(self.is_sql().then_some(Fault::DropClients));
        faults
    }

    fn suffer(&mut self, target: &Target, rng: &mut Rng) -> Vec<KeyLoss> {
        let mut cause = || match target.fault {
            Fault::DropClients => self.space.kill_sessions(),
            Fault::RestartWithData => self.space.restart(),
            fault => self.links.suffer(fault, target.place, rng),
        };
        match target.fault {
            Fault::CutLink if self.is_sql() => self.end_sessions(&[target.place], target, cause),
            Fault::DropClients | Fault::RestartWithData if self.is_sql() => {
                self.end_sessions(&Vec::from_iter(0..WORKERS), target, cause)
            }
            _ => {
                cause();
                Vec::new()
            }
        }
    }

    fn leftovers(&self) -> Vec<String> {
        self.space.locks()
    }
}
