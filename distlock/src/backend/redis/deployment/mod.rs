//! Finds the server that has a key, sends a request to it, and retries where that helps.
//!
//! A [`Deployment`] is one place that stores locks: a single server, a primary that Sentinels
//! name, or a whole cluster. A Redlock has one for each of its servers.
//!
//! A request moves through this folder in three steps:
//!
//! 1. The [`Router`] asks the `topology` which [`Node`] serves the key's slot.
//! 2. The node returns its connection for the current tokio runtime, and opens one if needed.
//! 3. The router submits the request there. After a redirection or a closed connection, it goes
//!    back to the first step.
//!
//! So a request can run more than once, and [`Response::was_repeated`] tells when it may have.

mod commands;
mod contention_hint;
mod node;
mod router;
mod status;
mod topology;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::select_ok;
use redis::InfoDict;

pub(super) use self::commands::submit_commands;
pub(super) use self::contention_hint::ContentionHint;
pub(super) use self::node::{ConnectionRole, Node, NodeFactory};
pub(super) use self::router::{Response, Route, Router, unexpected_reply};
pub(super) use self::status::ServerStatus;
#[cfg(feature = "cluster")]
pub(super) use self::topology::Cluster;
#[cfg(feature = "sentinel")]
pub(super) use self::topology::Sentinels;
pub(super) use self::topology::{Single, Topology};
use super::connection::{Access, Connection, Notifications, Payload};
use super::protocol::{KeySpace, LockOwner, Op, OpKind};
use crate::runtime::logging;
use crate::runtime::thread;
use crate::types::error::{Error, Result};
use crate::types::options::{LockOptions, Mode};

/// One server, one Sentinel group or one cluster.
pub(super) struct Deployment {
    pub(super) router: Router,
    pub(super) notifications: Arc<Notifications>,
    pub(super) contention_hint: ContentionHint,
    /// Whether the URL has `replicas=N`, so that a write counts only once replicas have it.
    pub(super) is_replicated: bool,
    /// Whether it is one of the servers of a `redlock://` URL.
    pub(super) is_redlock_member: bool,
    /// How long a server must have been up before it grants a lock.
    pub(super) restart_grace: Option<Duration>,
    /// Whether the warning about eviction has been logged. All deployments of a `Locker` share it.
    pub(super) has_warned: Arc<AtomicBool>,
}

impl Deployment {
    /// Rejects a `ttl` that is longer than `restart_grace`. Such a lease could still be valid, and
    /// its key not yet restored, when a restarted server begins to grant locks.
    pub(super) fn supports(&self, options: &LockOptions) -> Result<()> {
        match self.restart_grace {
            Some(grace) if options.ttl > grace => Err(Error::invalid(format!(
                "ttl ({:?}) is longer than the URL's restart_grace ({grace:?}); \
                 shorten the one or lengthen the other",
                options.ttl
            ))),
            _ => Ok(()),
        }
    }

    /// Whether a release that keeps the key for `keep` must renew it first. The renewal restores a
    /// key that a restart has lost, so that there is a key to keep for `min_hold`.
    pub(super) fn must_renew_before_release(&self, keep: Duration) -> bool {
        self.restart_grace.is_some() && !keep.is_zero()
    }

    /// The connection for a renewal or a fence, whose success must wait for replicas if the URL
    /// asks for that.
    pub(super) fn durable_role(&self) -> ConnectionRole {
        if self.is_replicated {
            ConnectionRole::Blocking
        } else {
            ConnectionRole::Shared
        }
    }

    /// Succeeds as soon as one primary replies. The others are still checked in the background.
    pub(super) async fn ping(&self) -> Result<()> {
        let first = self.router.node(0).await?;
        let mut nodes = self.router.topology.nodes();
        nodes.retain(|node| !Arc::ptr_eq(node, &first));
        let runtime = thread::runtime()?;
        let checks = [first].into_iter().chain(nodes).map(|node| {
            let check = runtime.spawn(check_node(node, self.has_warned.clone()));
            Box::pin(thread::joined(check))
        });
        select_ok(checks).await.map(drop)
    }

    /// Runs `Status` or `ForceRelease` on `key`. Both reply with the lock's status.
    pub(super) async fn inspect(
        &self,
        kind: OpKind,
        keyspace: &Arc<KeySpace>,
        key: &str,
    ) -> Result<Option<ServerStatus>> {
        let owner = LockOwner::new(keyspace, &key.into(), 0, Mode::Exclusive);
        let route = match kind {
            OpKind::ForceRelease => Route::for_force_release(owner.slot()),
            _ => Route::new(owner.slot(), Access::Read),
        };
        let payload = |_: &Arc<Connection>| Payload::Op(Op::new(kind, &owner, 0));
        ServerStatus::parse(key, &self.router.send(route, payload).await?.value)
    }
}

/// Pings `node`, and logs a warning if its eviction policy could delete a held lock.
async fn check_node(node: Arc<Node>, has_warned: Arc<AtomicBool>) -> Result<()> {
    if node.ping().await?.proxy.is_some() {
        return Ok(());
    }
    // A narrow ACL may deny `INFO`, which is no reason to fail the ping.
    if let Ok(Some(policy)) = node
        .info(Some("memory"))
        .await
        .map(|info| risky_eviction_policy(&info))
        && !has_warned.swap(true, Ordering::Relaxed)
    {
        let server = node.target.endpoint.clone();
        logging::emit(move || {
            tracing::warn!(
                %server,
                policy,
                "this Redis can evict a held lock when its memory is full; set maxmemory-policy to noeviction"
            );
        });
    }
    Ok(())
}

/// The server's eviction policy, if that could delete a held lock.
pub(super) fn risky_eviction_policy(info: &InfoDict) -> Option<String> {
    let policy = info.get::<String>("maxmemory_policy")?;
    (policy != "noeviction" && info.get("maxmemory") != Some(0_u64)).then_some(policy)
}
