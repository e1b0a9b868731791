//! Where a server is and how to log in, read from the URL.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use url::Url;

use crate::backend::url::DeploymentKind;
use crate::backend::url::{StoreUrl, host};
use crate::types::error::{Error, Result};
use crate::types::options::MAX_DURATION;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Endpoint {
    Tcp(String, u16),
    Unix(PathBuf),
}

impl Endpoint {
    pub(super) fn of(url: &Url, default_port: u16) -> Result<Self> {
        Ok(Self::Tcp(host(url)?, url.port().unwrap_or(default_port)))
    }

    /// An address that this server gave. With no host it means this server's own.
    pub(super) fn beside(&self, host: &str, port: u16) -> Option<Self> {
        match (host, self) {
            ("", Self::Tcp(own, _)) => Some(Self::Tcp(own.clone(), port)),
            ("" | "?", _) => None,
            _ => Some(Self::Tcp(host.to_owned(), port)),
        }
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
    #[cfg(feature = "tls")]
    pub(super) tls: Option<super::tls::Tls>,
}

impl Login {
    pub(super) fn of(
        store_url: &mut StoreUrl,
        form: DeploymentKind,
        timeout: Duration,
    ) -> Result<Self> {
        let (user, password, database) = if form == DeploymentKind::Socket {
            // A socket's URL has no place for these but its options.
            (
                store_url.take("user"),
                store_url.take("pass"),
                store_url.take("db").unwrap_or_default(),
            )
        } else {
            let (user, password) = store_url.login()?;
            let path = store_url.url.path().trim_start_matches('/');
            let database = match form {
                DeploymentKind::Sentinel => {
                    path.split_once('/').map_or("", |(_, database)| database)
                }
                _ => path,
            };
            (user, password, database.to_owned())
        };
        Ok(Self {
            user,
            password,
            database: parse_database(&database)?,
            timeout,
            #[cfg(feature = "tls")]
            tls: crate::backend::url::wants_tls(store_url.url.scheme())
                .then(|| super::tls::Tls::of(store_url))
                .transpose()?,
        })
    }

    #[cfg(feature = "sentinel")]
    pub(super) fn for_sentinels(&self, store_url: &mut StoreUrl) -> Self {
        Self {
            user: store_url.take("sentinel_user"),
            password: store_url.take("sentinel_password"),
            database: 0,
            ..self.clone()
        }
    }
}

#[cfg(feature = "sentinel")]
pub(super) fn primary_name(store_url: &StoreUrl) -> Result<String> {
    match store_url.url.path().split('/').nth(1) {
        None | Some("") => Err(Error::config(
            "the URL does not name the primary, as in redis+sentinel://host:26379/mymaster",
        )),
        Some(name) => crate::backend::url::decode(name),
    }
}

/// `None` if the option is missing or zero.
pub(super) fn restart_grace(store_url: &mut StoreUrl) -> Result<Option<Duration>> {
    let Some(text) = store_url.take("restart_grace") else {
        return Ok(None);
    };
    let grace = humantime::parse_duration(text.trim()).map_err(|cause| {
        Error::config("URL option restart_grace must be a duration with a unit, such as 30s")
            .with_source(cause)
    })?;
    if grace > MAX_DURATION {
        return Err(Error::config(
            "URL option restart_grace is over the limit of 365 days",
        ));
    }
    Ok((!grace.is_zero()).then_some(grace))
}

fn parse_database(text: &str) -> Result<u32> {
    match text.trim_matches('/') {
        "" => Ok(0),
        number => number
            .parse()
            .map_err(|_| Error::config("the database in the URL must be a number, as in /0")),
    }
}
