//! Reads a Redis URL: its options, its hosts and its credentials. docs/redis.md lists them all.

use std::collections::HashSet;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use url::Url;

use crate::backend::login::Login;
#[cfg(feature = "tls")]
use crate::backend::tls::Tls;
use crate::backend::url::{DeploymentKind, StoreUrl, host};
use crate::types::credentials::{Credentials, Provider};
use crate::types::error::{Error, Result};
use crate::types::options::MAX_DURATION;

/// How locks are stored, as the options `scripts=` and `layout=` choose.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layout {
    /// distlock's own format, through its Lua scripts. A Redlock also uses this.
    Native,
    /// The same keys without Lua, for `scripts=off`.
    NoScripts,
    /// The format of Redisson's `RLock`, for `layout=redisson`.
    Redisson,
}

/// The URL options that change how locks behave.
pub(super) struct RedisOptions {
    pub(super) layout: Layout,
    /// How many replicas must confirm a write before it counts.
    pub(super) replicas: u32,
    /// How long a server must have been up before it grants a lock.
    pub(super) restart_grace: Option<Duration>,
}

impl RedisOptions {
    /// Takes these options out of the URL, and rejects combinations that cannot work.
    pub(super) fn from_url(store_url: &mut StoreUrl, kind: DeploymentKind) -> Result<Self> {
        let replicas = match store_url.take("replicas") {
            Some(count) => count
                .parse()
                .map_err(|_| Error::config("URL option replicas must be a number"))?,
            None => 0,
        };
        let uses_scripts = store_url.take_switch("scripts")?.unwrap_or(true);
        let is_redisson = match store_url.take("layout").as_deref() {
            None | Some("distlock") => false,
            Some("redisson") => true,
            Some(_) => {
                return Err(Error::config(
                    "URL option layout must be distlock or redisson",
                ));
            }
        };
        let restart_grace = restart_grace(store_url)?;

        let native_only_feature = if replicas > 0 {
            Some("replicas")
        } else {
            (kind == DeploymentKind::Redlock).then_some("redlock://")
        };
        let layout = match (uses_scripts, is_redisson, native_only_feature) {
            (true, false, _) => Ok(Layout::Native),
            (true, true, None) => Ok(Layout::Redisson),
            (false, false, None) => Ok(Layout::NoScripts),
            (false, true, _) => Err(Error::unsupported("scripts=off", "layout=redisson")),
            (true, true, Some(feature)) => Err(Error::unsupported(feature, "layout=redisson")),
            (false, false, Some(feature)) => {
                Err(Error::unsupported(feature, "Redis with scripts=off"))
            }
        }?;
        Ok(Self {
            layout,
            replicas,
            restart_grace,
        })
    }
}

/// The address of one server.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Endpoint {
    Tcp(String, u16),
    Unix(PathBuf),
}

impl Endpoint {
    fn from_url(url: &Url, default_port: u16) -> Result<Self> {
        Ok(Self::Tcp(host(url)?, url.port().unwrap_or(default_port)))
    }

    /// The endpoint for an address that this server announced. An empty host means this server's
    /// own host, and `?` means that the server does not know it.
    pub(super) fn resolve(&self, host: &str, port: u16) -> Option<Self> {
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

/// How to connect and log in. It is the same for every server of a deployment.
#[derive(Clone)]
pub(super) struct ConnectOptions {
    pub(super) login: Arc<Login>,
    pub(super) database: u32,
    /// The request timeout, which also limits the handshake.
    pub(super) timeout: Duration,
    #[cfg(feature = "tls")]
    pub(super) tls: Option<Tls>,
}

impl ConnectOptions {
    pub(super) fn from_url(
        store_url: &mut StoreUrl,
        kind: DeploymentKind,
        provider: Option<Provider>,
        timeout: Duration,
    ) -> Result<Self> {
        let (credentials, database) = if kind == DeploymentKind::Socket {
            // The URL of a Unix socket has only a path, so these are given as options.
            let (user, password) = (store_url.take("user"), store_url.take("pass"));
            (
                Credentials { user, password },
                store_url.take("db").unwrap_or_default(),
            )
        } else {
            let path = store_url.url.path().trim_start_matches('/');
            let database = match kind {
                DeploymentKind::Sentinel => {
                    path.split_once('/').map_or("", |(_, database)| database)
                }
                _ => path,
            };
            (store_url.credentials()?, database.to_owned())
        };
        Ok(Self {
            login: Arc::new(Login::new(
                credentials,
                store_url.take("password_file"),
                provider,
                timeout,
            )?),
            database: parse_database(&database)?,
            timeout,
            #[cfg(feature = "tls")]
            tls: crate::backend::url::wants_tls(store_url.url.scheme())
                .then(|| tls_from_url(store_url, kind))
                .transpose()?,
        })
    }

    /// The options for the Sentinels themselves, which have their own credentials and no databases.
    #[cfg(feature = "sentinel")]
    pub(super) fn for_sentinels(&self, store_url: &mut StoreUrl) -> Self {
        Self {
            login: Arc::new(Login::fixed(Credentials {
                user: store_url.take("sentinel_user"),
                password: store_url.take("sentinel_password"),
            })),
            database: 0,
            ..self.clone()
        }
    }
}

/// The hosts in the URL.
pub(super) fn endpoints(store_url: &StoreUrl, default_port: u16) -> Result<Vec<Endpoint>> {
    let endpoints = (store_url.hosts.iter()).map(|url| Endpoint::from_url(url, default_port));
    let endpoints = endpoints.collect::<Result<Vec<_>>>()?;
    // A server that is named twice would have two votes, in a Redlock or among Sentinels.
    if endpoints.iter().collect::<HashSet<_>>().len() < endpoints.len() {
        return Err(Error::config("the URL names one server twice"));
    }
    Ok(endpoints)
}

/// The name under which the Sentinels know the primary.
#[cfg(feature = "sentinel")]
pub(super) fn primary_name(store_url: &StoreUrl) -> Result<String> {
    match store_url.url.path().split('/').nth(1) {
        None | Some("") => Err(Error::config(
            "the URL does not name the primary, as in redis+sentinel://host:26379/mymaster",
        )),
        Some(name) => crate::backend::url::decode(name),
    }
}

/// Returns `None` if the option is missing or zero.
fn restart_grace(store_url: &mut StoreUrl) -> Result<Option<Duration>> {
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

#[cfg(feature = "tls")]
fn tls_from_url(store_url: &mut StoreUrl, kind: DeploymentKind) -> Result<Tls> {
    let other_names = match kind {
        // These announce their servers by address, unless they are set up to use names.
        DeploymentKind::Cluster | DeploymentKind::Sentinel => {
            store_url.hosts.iter().map(host).collect::<Result<_>>()?
        }
        _ => Vec::new(),
    };
    Tls::from_url(store_url, other_names, &[])
}

fn parse_database(text: &str) -> Result<u32> {
    match text.trim_matches('/') {
        "" => Ok(0),
        number => number
            .parse()
            .map_err(|_| Error::config("the database in the URL must be a number, as in /0")),
    }
}
