//! A lease table on one MySQL or PostgreSQL server. None of its faults excuses an overlap.

use distlock_test_support::{LeaseTable, Store as StoreKind};
use fastrand::Rng;

use super::proxies::Proxies;
use super::{Injection, Store};
use crate::fault::Fault;
use crate::history::KeyLoss;

pub struct TableStore {
    proxies: Proxies,
    table: LeaseTable,
}

impl TableStore {
    pub fn start(kind: StoreKind) -> Self {
        let table = LeaseTable::on(kind.alone());
        Self {
            proxies: Proxies::start(&[table.address()]),
            table,
        }
    }
}

impl Store for TableStore {
    fn url(&self, worker: usize) -> String {
        self.table.url_via(self.proxies.hosts(worker))
    }

    fn faults(&self) -> Vec<Fault> {
        let own = [Fault::DropClients, Fault::RestartWithData];
        [&own[..], &Fault::NETWORK_FAULTS].concat()
    }

    fn inject(&mut self, injection: &Injection, rng: &mut Rng) -> Vec<KeyLoss> {
        match injection.fault {
            Fault::DropClients => self.table.space.kill_sessions(),
            Fault::RestartWithData => self.table.space.restart(),
            _ => self.proxies.inject(injection, rng),
        }
        Vec::new()
    }

    fn leftovers(&self) -> Vec<String> {
        self.table.locks()
    }
}
