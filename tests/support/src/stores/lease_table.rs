//! A space on MySQL or PostgreSQL whose locks are leases in a table.

use std::net::SocketAddr;
use std::time::UNIX_EPOCH;

use super::{PgBouncer, Space};

/// The table is called `locks`. It does not exist until distlock creates it.
pub struct LeaseTable {
    pooler: Option<PgBouncer>,
    pub space: Space,
}

impl LeaseTable {
    /// Lets the space's user create the table and use it.
    pub fn on(space: Space) -> Self {
        let table = Self {
            pooler: None,
            space,
        };
        let user = &table.space.name;
        table.space.sql(&match table.is_postgres() {
            true => format!("GRANT CREATE ON SCHEMA public TO {user}"),
            false => format!("GRANT CREATE, SELECT, INSERT, UPDATE, DELETE ON {user}.* TO {user}"),
        });
        table
    }

    /// Like [`on`](Self::on), with a PgBouncer in transaction mode in front of the server.
    pub fn behind_pgbouncer(space: Space) -> Self {
        Self {
            pooler: Some(PgBouncer::start(&space, "transaction", 3, "")),
            ..Self::on(space)
        }
    }

    /// Makes the server sync each commit to disk, as it does by default. The tests' PostgreSQL does not.
    pub fn sync_commits(&self) {
        if self.is_postgres() {
            self.space.sql("ALTER SYSTEM SET fsync = on");
            self.space.restart();
        }
    }

    pub fn is_postgres(&self) -> bool {
        self.space.url().starts_with("postgres")
    }

    /// The address of the pooler if there is one, and otherwise that of the server.
    pub fn address(&self) -> SocketAddr {
        (self.pooler.as_ref()).map_or(self.space.address(), PgBouncer::address)
    }

    pub fn url(&self) -> String {
        self.url_via(self.address())
    }

    /// The URL with other hosts, such as the address of a proxy.
    pub fn url_via(&self, hosts: impl ToString) -> String {
        // Each space has a table of its own, so it needs no prefix.
        let url = self.space.url_via(hosts);
        format!("{}?table=locks", url.split('?').next().unwrap_or(&url))
    }

    /// The table's name with its schema, for the administrator's statements.
    pub fn name(&self) -> String {
        match self.is_postgres() {
            true => "public.locks".to_owned(),
            false => format!("{}.locks", self.space.name),
        }
    }

    /// The log of each row, whether or not it has expired. The fencing counter is left out.
    pub fn logs(&self) -> Vec<String> {
        let statement = format!("SELECT log FROM {} WHERE log <> ''", self.name());
        self.space.sql(&statement)
    }

    /// Each log that has a lease or a place in the queue that has not expired.
    pub fn locks(&self) -> Vec<String> {
        let now = UNIX_EPOCH.elapsed().expect("read the clock").as_micros();
        Vec::from_iter(self.logs().into_iter().filter(|log| last_expiry(log) > now))
    }
}

/// Reads the format in docs/lease-table.md. A lease counts even if a later line has released it.
fn last_expiry(log: &str) -> u128 {
    let mut time = 0;
    let expiries = log.lines().map(|line| {
        let fields = Vec::from_iter(line.split(' '));
        let number = |index: usize| fields[index].parse::<u128>().expect(line);
        match fields[0] {
            "acquire" => time + number(3).max(number(4)),
            "renew" | "release" => time + number(2),
            "holder" | "kept" | "waiter" => number(4),
            "dl1" => {
                time = number(1);
                0
            }
            _ => 0,
        }
    });
    expiries.max().unwrap_or(0)
}
