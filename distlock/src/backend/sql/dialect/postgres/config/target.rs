//! Chooses the hosts and the database, which decide where the locks are.
//!
//! Release 0.1.0 reads no environment variable, and needs a host in the URL. If a variable moved the
//! locks of such a URL, a process of that release and a newer one could both hold the same key. So that
//! is an error.

use std::fmt;
use std::net::IpAddr;

use super::parameters::Parameters;
use crate::types::error::{Error, Result};

const DEFAULT_PORT: u16 = 5432;

/// Words in `options` with which the proxy of a hosting service chooses a server, or which change the
/// host that counts as writable.
const ROUTING_OPTIONS: [&str; 5] = [
    "endpoint=",
    "project=",
    "reference=",
    "cluster=",
    "transaction_read_only=",
];

pub(crate) struct Host {
    /// A host name, an IP address, or the directory of a Unix socket.
    pub(crate) name: String,
    /// If this is set, `name` serves only for TLS and the password file.
    pub(crate) address: Option<IpAddr>,
    pub(crate) port: u16,
}

impl Host {
    pub(crate) fn is_socket(&self) -> bool {
        self.address.is_none() && self.name.starts_with(['/', '@'])
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, port, .. } = self;
        match (self.is_socket(), name.contains(':')) {
            (true, _) => write!(f, "{name}/.s.PGSQL.{port}"),
            (false, true) => write!(f, "[{name}]:{port}"),
            (false, false) => write!(f, "{name}:{port}"),
        }
    }
}

pub(crate) struct Target {
    /// It is never empty.
    pub(crate) hosts: Vec<Host>,
    /// It is `None` if no parameter names one, and neither does the operating system.
    user: Option<String>,
    /// If it is `None`, the database has the name of `user`.
    database: Option<String>,
}

impl Target {
    pub(crate) fn new(parameters: &Parameters) -> Result<Self> {
        let this = Self {
            hosts: hosts(parameters)?,
            user: (parameters.get("user").map(String::from)).or_else(|| whoami::username().ok()),
            database: parameters.get("dbname").map(String::from),
        };
        let names_host = parameters.is_in_url("host") && parameters.get("host").is_some();
        if names_host && !parameters.is_in_url("service") {
            this.check_unmoved(parameters)?;
        }
        Ok(this)
    }

    /// The user and the database for a login. `provided` is the user that a provider has returned.
    pub(crate) fn user_and_database(&self, provided: Option<String>) -> Result<(String, String)> {
        let Some(user) = provided.or_else(|| self.user.clone()) else {
            return Err(Error::config(
                "this process's account has no name; put a user in the URL",
            ));
        };
        match &self.database {
            Some(database) => Ok((user, database.clone())),
            None if self.user.as_ref() == Some(&user) => Ok((user.clone(), user)),
            None => Err(Error::config(
                "the URL names no database, so the locks would move with each user that the \
                 credentials provider returns; put the database in the URL",
            )),
        }
    }

    /// Fails if the URL alone leads to another server or database.
    fn check_unmoved(&self, parameters: &Parameters) -> Result<()> {
        let outside_url = |name| parameters.get(name).filter(|_| !parameters.is_in_url(name));
        let moved = |name, place: &str, remedy: &str| {
            let problem = format!(
                "would move the locks to another {place} than the URL alone gives, where processes \
                 without it would not see them; unset it, or write {remedy} in the URL"
            );
            Err(parameters.error(name, &problem))
        };
        if outside_url("port").is_some()
            && let Some(host) = self.hosts.iter().find(|host| host.port != DEFAULT_PORT)
        {
            let remedy = format!("port={DEFAULT_PORT} (to stay) or port={}", host.port);
            return moved("port", "server", &remedy);
        }
        let is_elsewhere = |it: &Host| it.address.is_some() && it.address != it.name.parse().ok();
        if outside_url("hostaddr").is_some() && self.hosts.iter().any(is_elsewhere) {
            return moved(
                "hostaddr",
                "server",
                "hostaddr= (to stay) or hostaddr=<address>",
            );
        }
        if outside_url("options").is_some_and(|it| ROUTING_OPTIONS.iter().any(|w| it.contains(w))) {
            return moved(
                "options",
                "server",
                "options= (to stay) or options=<its value>",
            );
        }
        let cause = match (outside_url("dbname"), outside_url("user")) {
            (Some(_), _) => "dbname",
            (None, Some(_)) if self.database.is_none() => "user",
            _ => return Ok(()),
        };
        let by_url = match outside_url("user") {
            Some(_) => whoami::username().ok(),
            None => self.user.clone(),
        };
        match by_url.as_deref().zip(parameters.get(cause)) {
            Some((old, new)) if old != new => moved(
                cause,
                "database",
                &format!("dbname={old} (to stay) or dbname={new}"),
            ),
            _ => Ok(()),
        }
    }
}

/// Pairs up the lists `host`, `hostaddr` and `port`.
fn hosts(parameters: &Parameters) -> Result<Vec<Host>> {
    let list = |name| {
        let entries = parameters
            .get(name)
            .into_iter()
            .flat_map(|it| it.split(','));
        Vec::from_iter(entries)
    };
    let (names, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
    let count = names.len().max(addresses.len()).max(1);
    if !names.is_empty() && !addresses.is_empty() && names.len() != addresses.len() {
        return Err(parameters.error("hostaddr", "must have one entry for each host"));
    }
    if ports.len() > 1 && ports.len() != count {
        return Err(parameters.error("port", "must have one entry, or one for each host"));
    }
    let bad_address =
        |_| parameters.error("hostaddr", "must be an IP address; a name goes in host");
    let bad_port = |_| parameters.error("port", "must be a number up to 65535");
    let host = |index: usize| {
        let [name, address, port] = [
            names.get(index),
            addresses.get(index),
            ports.get(index).or(ports.first()),
        ]
        .map(|entry| entry.copied().filter(|entry| !entry.is_empty()));
        let name = name.or(address).ok_or_else(no_host)?;
        let port = port.map(|port| port.trim().parse()).transpose();
        Ok(Host {
            name: name.to_owned(),
            address: address.map(str::parse).transpose().map_err(bad_address)?,
            port: port.map_err(bad_port)?.unwrap_or(DEFAULT_PORT),
        })
    };
    (0..count).map(host).collect()
}

/// libpq would use a Unix socket, in a directory that is chosen when it is built. A guess at it
/// could lead each machine to a server of its own, as when a URL's template has an empty variable
/// for the host.
fn no_host() -> Error {
    Error::config(
        "the URL names no host; put one in it, or set PGHOST. For psql's default, add the directory \
         of the server's socket, which is usually host=/var/run/postgresql or host=/tmp",
    )
}
