//! Where a server is and how to log in, read from the URL.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use url::{Host, Url};

use crate::address::{Address, decode};
use crate::error::{Error, Result};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Endpoint {
    Tcp(String, u16),
    Unix(PathBuf),
}

impl Endpoint {
    pub(super) fn of(url: &Url, default_port: u16) -> Result<Self> {
        let host = match url.host() {
            Some(Host::Ipv6(ip)) => ip.to_string(),
            Some(host) => host.to_string(),
            None => return Err(Error::config("the URL names no host")),
        };
        Ok(Self::Tcp(host, url.port().unwrap_or(default_port)))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "{}", path.display()),
        }
    }
}

/// How to open a connection, to whichever server.
#[derive(Clone)]
pub(super) struct Login {
    pub(super) user: Option<String>,
    pub(super) password: Option<String>,
    pub(super) database: u32,
    pub(super) timeout: Duration,
}

impl Login {
    /// From `user:password@` and a path that is the database's number.
    pub(super) fn of(url: &Url, database: &str, timeout: Duration) -> Result<Self> {
        let user = Some(url.username()).filter(|user| !user.is_empty());
        Ok(Self {
            user: user.map(decode).transpose()?,
            password: url.password().map(decode).transpose()?,
            database: parse_database(database)?,
            timeout,
        })
    }

    /// A socket's URL has no place for these but its options.
    pub(super) fn of_socket(address: &mut Address, timeout: Duration) -> Result<Self> {
        Ok(Self {
            user: address.take("user"),
            password: address.take("pass"),
            database: parse_database(&address.take("db").unwrap_or_default())?,
            timeout,
        })
    }
}

fn parse_database(text: &str) -> Result<u32> {
    match text.trim_matches('/') {
        "" => Ok(0),
        number => number
            .parse()
            .map_err(|_| Error::config("the database in the URL must be a number, as in /0")),
    }
}
