//! The stores on Redis and Valkey. docs/redis.md describes their URLs, and docs/redis-format.md
//! describes what they store.
//!
//! A request moves down through these folders, and each may use only those after it:
//!
//! | Folder | Its job |
//! | --- | --- |
//! | `locks` | It implements the contract of a store, and decides what to send. |
//! | `admin` | It lists locks and checks a server's settings. Locking does not go through it. |
//! | `deployment` | It finds the server that has a key, and retries. |
//! | `connection` | It batches requests onto one socket, and matches the replies to them. |
//! | `protocol` | It has the key names, the operations, their encoding and the Lua scripts. |
//!
//! `config.rs` reads the URL, and this file assembles a backend from it.

mod admin;
mod config;
mod connection;
mod deployment;
mod locks;
mod protocol;

use std::sync::Arc;
use std::time::Duration;

use self::config::{ConnectOptions, Endpoint, Layout, RedisOptions, endpoints};
use self::connection::{HandshakeChecks, Replication};
use self::deployment::{ContentionHint, Deployment, NodeFactory, Router, Single, Topology};
use self::locks::{Native, NoScripts, Redisson, Redlock};
use self::protocol::KeySpace;
use super::url::{DeploymentKind, StoreUrl};
use super::{Backend, DEFAULT_PREFIX};
use crate::types::credentials::Provider;
use crate::types::error::{Error, Result};

const REDIS_PORT: u16 = 6379;

#[cfg(feature = "sentinel")]
const SENTINEL_PORT: u16 = 26379;

/// Builds the backend that the URL describes, without waiting for any server.
pub(super) fn open(
    mut store_url: StoreUrl,
    kind: DeploymentKind,
    prefix: Option<String>,
    provider: Option<Provider>,
    timeout: Duration,
) -> Result<Box<dyn Backend>> {
    let RedisOptions {
        layout,
        replicas,
        restart_grace,
    } = RedisOptions::from_url(&mut store_url, kind)?;
    let is_cluster = kind == DeploymentKind::Cluster;
    let is_redlock = kind == DeploymentKind::Redlock;

    let default_prefix = match layout {
        Layout::Redisson => "",
        Layout::Native | Layout::NoScripts => DEFAULT_PREFIX,
    };
    let keyspace = KeySpace::new(prefix.unwrap_or_else(|| default_prefix.to_owned()));
    let factory = NodeFactory {
        options: ConnectOptions::from_url(&mut store_url, kind, provider, timeout)?,
        checks: HandshakeChecks {
            // A replica in a cluster redirects every write by itself.
            role: !is_cluster,
            // In a cluster all keys of a script call must be in one slot.
            batching: layout == Layout::Native && !is_cluster,
            restart_grace,
            needs_wait: replicas > 0,
            watch_key: (layout == Layout::NoScripts).then(|| keyspace.channel().as_bytes().into()),
            is_sentinel: false,
        },
        notifications: Arc::default(),
        channel: (layout != Layout::NoScripts && !is_redlock).then(|| keyspace.channel()),
        // `WAIT` must end well within the request timeout, so that a missing replica is reported
        // as such and not as a server that does not reply.
        replication: (replicas > 0).then(|| Replication {
            replicas,
            timeout: (timeout / 2).min(Duration::from_secs(1)),
        }),
    };
    let topologies = topologies(&mut store_url, kind, &factory)?;
    store_url.finish()?;

    let has_warned = Arc::default();
    let deployments = Vec::from_iter(topologies.into_iter().map(|topology| {
        Arc::new(Deployment {
            router: Router { topology, timeout },
            notifications: factory.notifications.clone(),
            contention_hint: ContentionHint::new(),
            is_replicated: replicas > 0,
            is_redlock_member: is_redlock,
            restart_grace,
            has_warned: Arc::clone(&has_warned),
        })
    }));
    if is_redlock {
        return Ok(Box::new(Redlock::new(deployments, keyspace)));
    }
    let Ok([deployment]) = <[_; 1]>::try_from(deployments) else {
        return Err(Error::config(
            "this URL scheme takes one host; for several use redis+sentinel, redis+cluster or redlock",
        ));
    };
    Ok(match layout {
        Layout::Native => Box::new(Native::new(deployment, keyspace)),
        Layout::NoScripts => Box::new(NoScripts::new(deployment, keyspace)),
        Layout::Redisson => Box::new(Redisson::new(deployment, keyspace)),
    })
}

/// One topology for a Sentinel group or a cluster, and otherwise one for each host in the URL.
fn topologies(
    store_url: &mut StoreUrl,
    kind: DeploymentKind,
    factory: &NodeFactory,
) -> Result<Vec<Arc<dyn Topology>>> {
    let single = |endpoint| Arc::new(Single(factory.node(endpoint))) as _;
    Ok(match kind {
        DeploymentKind::Socket => vec![single(Endpoint::Unix(store_url.local_path()?))],
        #[cfg(feature = "sentinel")]
        DeploymentKind::Sentinel => {
            let name = config::primary_name(store_url)?;
            let sentinel_factory = NodeFactory {
                options: factory.options.for_sentinels(store_url),
                checks: HandshakeChecks {
                    is_sentinel: true,
                    ..HandshakeChecks::default()
                },
                channel: None,
                ..factory.clone()
            };
            let sentinels = endpoints(store_url, SENTINEL_PORT)?
                .into_iter()
                .map(|endpoint| sentinel_factory.node(endpoint))
                .collect();
            vec![deployment::Sentinels::start(
                sentinels,
                &name,
                factory.clone(),
            )?]
        }
        #[cfg(feature = "cluster")]
        DeploymentKind::Cluster => {
            let seeds = endpoints(store_url, REDIS_PORT)?;
            vec![deployment::Cluster::start(seeds, factory.clone())?]
        }
        _ => endpoints(store_url, REDIS_PORT)?
            .into_iter()
            .map(single)
            .collect(),
    })
}
