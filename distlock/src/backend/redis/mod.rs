//! Redis and Valkey, in each form that a URL can name. docs/redis-format.md describes what is stored.

mod admin;
mod config;
mod connection;
mod deployment;
mod locks;
mod protocol;
#[cfg(feature = "tls")]
mod tls;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use self::config::{Endpoint, Login};
use self::connection::handshake::Checks;
use self::connection::pipeline::Replication;
use self::deployment::Server;
use self::deployment::node::Dialer;
use self::deployment::router::Router;
use self::deployment::topology::{Single, Topology};
use self::locks::native::Scripted;
use self::locks::no_scripts::Unscripted;
use self::locks::redisson::Redisson;
use self::locks::redlock::Quorum;
use self::protocol::keys::Names;
use super::url::DeploymentKind;
use super::url::StoreUrl;
use super::{Backend, DEFAULT_PREFIX};
use crate::types::error::{Error, Result};

pub(super) fn open(
    mut store_url: StoreUrl,
    form: DeploymentKind,
    prefix: Option<String>,
    timeout: Duration,
) -> Result<Box<dyn Backend>> {
    let replicas = match store_url.take("replicas") {
        Some(count) => count
            .parse()
            .map_err(|_| Error::config("URL option replicas must be a number"))?,
        None => 0,
    };
    let scripts = match store_url.take("scripts").as_deref() {
        None | Some("on") => true,
        Some("off") => false,
        Some(_) => return Err(Error::config("URL option scripts must be on or off")),
    };
    let is_redisson = match store_url.take("layout").as_deref() {
        None | Some("distlock") => false,
        Some("redisson") => true,
        Some(_) => {
            return Err(Error::config(
                "URL option layout must be distlock or redisson",
            ));
        }
    };
    let restart_grace = config::restart_grace(&mut store_url)?;
    let needs_lock_script = [
        (replicas > 0, "replicas"),
        (form == DeploymentKind::Redlock, "redlock://"),
    ];
    let other = needs_lock_script.into_iter().find(|(is_on, _)| *is_on);
    match (other.map(|(_, name)| name), scripts, is_redisson) {
        (_, false, true) => return Err(Error::unsupported("scripts=off", "layout=redisson")),
        (Some(other), _, true) => return Err(Error::unsupported(other, "layout=redisson")),
        (Some(other), false, _) => return Err(Error::unsupported(other, "Redis with scripts=off")),
        _ => {}
    }

    let default_prefix = if is_redisson { "" } else { DEFAULT_PREFIX };
    let names = Names::new(prefix.unwrap_or_else(|| default_prefix.to_owned()));
    let dialer = Dialer {
        login: Login::of(&mut store_url, form, timeout)?,
        checks: Checks {
            // A replica in a cluster redirects every write, and a script there serves one lock.
            role: form != DeploymentKind::Cluster,
            batching: scripts && !is_redisson && form != DeploymentKind::Cluster,
            restart_grace,
        },
        mailboxes: Arc::default(),
        channel: (scripts && form != DeploymentKind::Redlock).then(|| names.channel()),
        // Half, so that a missing replica is reported as that, and not as a silent server.
        replication: (replicas > 0).then(|| Replication {
            replicas,
            timeout: (timeout / 2).min(Duration::from_secs(1)),
        }),
    };
    let topologies = topologies(&mut store_url, form, &dialer)?;
    store_url.finish()?;

    let has_warned = Arc::default();
    let servers = topologies.into_iter().map(|topology| {
        Arc::new(Server {
            router: Router { topology, timeout },
            mailboxes: dialer.mailboxes.clone(),
            demand: deployment::contention_hint::Demand::new(),
            is_replicated: replicas > 0,
            is_in_quorum: form == DeploymentKind::Redlock,
            restart_grace,
            has_warned: Arc::clone(&has_warned),
        })
    });
    let servers: Vec<_> = servers.collect();
    Ok(match &servers[..] {
        _ if form == DeploymentKind::Redlock => Box::new(Quorum::new(servers, names)),
        [server] if is_redisson => Box::new(Redisson {
            server: server.clone(),
            names,
        }),
        [server] if scripts => Box::new(Scripted {
            server: server.clone(),
            names,
        }),
        [server] => Box::new(Unscripted {
            server: server.clone(),
            names,
        }),
        _ => {
            return Err(Error::config(
                "this URL scheme takes one host; for several use redis+sentinel, redis+cluster or redlock",
            ));
        }
    })
}

fn topologies(
    store_url: &mut StoreUrl,
    form: DeploymentKind,
    dialer: &Dialer,
) -> Result<Vec<Arc<dyn Topology>>> {
    let single = |endpoint| Arc::new(Single(dialer.node(endpoint))) as _;
    Ok(match form {
        DeploymentKind::Socket => vec![single(Endpoint::Unix(store_url.local_path()?))],
        #[cfg(feature = "sentinel")]
        DeploymentKind::Sentinel => {
            let name = config::primary_name(store_url)?;
            let to_sentinels = Dialer {
                login: dialer.login.for_sentinels(store_url),
                checks: Checks::default(),
                channel: None,
                ..dialer.clone()
            };
            let sentinels = endpoints(store_url, 26379)?
                .into_iter()
                .map(|at| to_sentinels.node(at));
            vec![deployment::topology::sentinel::Sentinels::watch(
                sentinels.collect(),
                &name,
                dialer.clone(),
            )?]
        }
        #[cfg(feature = "cluster")]
        DeploymentKind::Cluster => vec![deployment::topology::cluster::Cluster::watch(
            endpoints(store_url, 6379)?,
            dialer.clone(),
        )?],
        _ => endpoints(store_url, 6379)?
            .into_iter()
            .map(single)
            .collect(),
    })
}

fn endpoints(store_url: &StoreUrl, default_port: u16) -> Result<Vec<Endpoint>> {
    let endpoints = (store_url.hosts.iter()).map(|url| Endpoint::of(url, default_port));
    let endpoints = endpoints.collect::<Result<Vec<_>>>()?;
    // It would have two votes, in a quorum or among Sentinels.
    if endpoints.iter().collect::<HashSet<_>>().len() < endpoints.len() {
        return Err(Error::config("the URL names one server twice"));
    }
    Ok(endpoints)
}
