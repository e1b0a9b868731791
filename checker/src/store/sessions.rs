//! One server of a store whose locks belong to a session: MySQL, PostgreSQL or ZooKeeper.

use distlock_test_support::{Space, Store as StoreKind};
use fastrand::Rng;

use super::proxies::Proxies;
use super::{Injection, Store};
use crate::clock::now;
use crate::fault::Fault;
use crate::history::KeyLoss;
use crate::wait::wait_until;
use crate::workload::WORKERS;

pub struct SessionStore {
    kind: StoreKind,
    proxies: Proxies,
    space: Space,
}

impl SessionStore {
    pub fn start(kind: StoreKind) -> Self {
        let space = kind.alone();
        Self {
            kind,
            proxies: Proxies::start(&[space.address()]),
            space,
        }
    }

    /// An SQL session ends with its connection, so its locks are lost before their holder can know.
    /// A ZooKeeper session outlives its connection.
    fn is_sql(&self) -> bool {
        self.kind != StoreKind::ZooKeeper
    }

    /// Lists the server's sessions by the source port of their connections.
    fn session_ports(&self) -> Vec<u16> {
        let ports = self.space.sql(match self.kind {
            StoreKind::MySql => {
                "SELECT SUBSTRING_INDEX(host, ':', -1) FROM information_schema.processlist"
            }
            _ => "SELECT client_port FROM pg_stat_activity",
        });
        ports.iter().filter_map(|port| port.parse().ok()).collect()
    }

    /// Calls `inject`, which should end the sessions of the workers with these indexes. Returns a
    /// loss for each of those workers that had a session before and has lost it.
    fn end_sessions(
        &self,
        workers: &[usize],
        injection: &Injection,
        inject: impl FnOnce(),
    ) -> Vec<KeyLoss> {
        let before = self.session_ports();
        let sessions_of = |&worker: &usize| {
            let mut ports = self.proxies.client_ports(worker);
            ports.retain(|port| before.contains(port));
            (worker, ports)
        };
        let mut sessions = Vec::from_iter(workers.iter().map(sessions_of));
        let earliest = now();
        inject();
        let mut remaining = Vec::new();
        wait_until("the sessions end", || {
            remaining = self.session_ports();
            let mut ports = sessions.iter().flat_map(|(_, ports)| ports);
            // A session that is waiting for a lock may not notice that its connection was cut.
            injection.fault == Fault::CutConnection || !ports.any(|port| remaining.contains(port))
        });
        let latest = now();
        sessions.retain(|(_, ports)| ports.iter().any(|port| !remaining.contains(port)));
        let loss = |(worker, _): (usize, _)| KeyLoss {
            holder: Some(injection.process_ids[worker]),
            ..KeyLoss::between(injection.fault, earliest, latest)
        };
        sessions.into_iter().map(loss).collect()
    }
}

impl Store for SessionStore {
    fn url(&self, worker: usize) -> String {
        self.space.url_via(self.proxies.hosts(worker))
    }

    fn faults(&self) -> Vec<Fault> {
        let mut faults = Fault::NETWORK_FAULTS.to_vec();
        faults.push(Fault::RestartWithData);
        faults.extend(self.is_sql().then_some(Fault::DropClients));
        faults
    }

    fn inject(&mut self, injection: &Injection, rng: &mut Rng) -> Vec<KeyLoss> {
        let mut inject = || match injection.fault {
            Fault::DropClients => self.space.kill_sessions(),
            Fault::RestartWithData => self.space.restart(),
            _ => self.proxies.inject(injection, rng),
        };
        match injection.fault {
            Fault::CutConnection if self.is_sql() => {
                self.end_sessions(&[injection.worker], injection, inject)
            }
            Fault::DropClients | Fault::RestartWithData if self.is_sql() => {
                self.end_sessions(&Vec::from_iter(0..WORKERS), injection, inject)
            }
            _ => {
                inject();
                Vec::new()
            }
        }
    }

    fn leftovers(&self) -> Vec<String> {
        self.space.locks()
    }
}
