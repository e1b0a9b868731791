//! MySQL, PostgreSQL and ZooKeeper, one server each.

use distlock_test_support::{Space, Store as Kind};
use fastrand::Rng;

use super::Store;
use super::links::Links;
use crate::fault::{Exclusion, Fault};

pub struct Sessions {
    /// Whether a session ends with its connection, and its locks before their holder can know.
    is_sql: bool,
    links: Links,
    space: Space,
}

impl Sessions {
    pub fn start(kind: Kind) -> Self {
        let space = kind.alone();
        Self {
            is_sql: kind != Kind::ZooKeeper,
            links: Links::start(&[space.address()]),
            space,
        }
    }
}

impl Store for Sessions {
    fn url(&self, place: usize) -> String {
        self.space.url_via(self.links.hosts(place))
    }

    fn faults(&self) -> Vec<Fault> {
        let mut faults = Fault::OF_LINKS.to_vec();
        faults.push(Fault::RestartWithData);
        faults.extend(self.is_sql.then_some(Fault::DropClients));
        faults
    }

    fn suffer(&mut self, fault: Fault, place: usize, rng: &mut Rng) -> Exclusion {
        match fault {
            Fault::DropClients => self.space.kill_sessions(),
            Fault::RestartWithData => self.space.restart(),
            _ => self.links.suffer(fault, place, rng),
        }
        match fault {
            Fault::DropClients | Fault::RestartWithData | Fault::CutLink if self.is_sql => {
                Exclusion::NotPromised
            }
            _ => Exclusion::Promised,
        }
    }

    fn leftovers(&self) -> Vec<String> {
        self.space.locks()
    }
}
