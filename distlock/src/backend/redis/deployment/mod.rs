//! One place that keeps locks: a server, a primary with its replicas, or a cluster.

pub(crate) mod commands;
pub(crate) mod contention_hint;
pub(crate) mod node;
pub(crate) mod router;
pub(crate) mod topology;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::select_ok;
use redis::{InfoDict, Value, cmd};

use self::commands::only_once;
use self::contention_hint::Demand;
use self::node::{Lane, Node};
use self::router::{Route, Router, unexpected};
use super::connection::Link;
use super::connection::notifications::Mailboxes;
use super::connection::pipeline::{Access, Manner, Payload};
use super::protocol::keys::{Names, parse_token};
use super::protocol::op::{Op, Subject, Verb};
use crate::runtime::logging;
use crate::runtime::thread;
use crate::types::error::{Error, Result};
use crate::types::options::{LockOptions, Mode};
use crate::types::status::Status;

pub(crate) struct Server {
    pub(crate) router: Router,
    pub(crate) mailboxes: Arc<Mailboxes>,
    pub(crate) demand: Demand,
    /// Whether a write counts only once replicas have it.
    pub(crate) is_replicated: bool,
    /// Whether it is one of the servers of a `redlock://` URL.
    pub(crate) is_in_quorum: bool,
    pub(crate) restart_grace: Option<Duration>,
    /// Shared by the servers of one `Locker`.
    pub(crate) has_warned: Arc<AtomicBool>,
}

impl Server {
    /// Refuses a lease that could outlast the `restart_grace` without having been put back.
    pub(crate) fn supports(&self, options: &LockOptions) -> Result<()> {
        match self.restart_grace {
            Some(grace) if options.ttl > grace => Err(Error::invalid(format!(
                "ttl ({:?}) is longer than the URL's restart_grace ({grace:?}); \
                 shorten the one or lengthen the other",
                options.ttl
            ))),
            _ => Ok(()),
        }
    }

    /// Whether a release must be preceded by a renewal, which puts back a key that a restart has
    /// lost, so that there is one to keep for `min_hold`.
    pub(crate) fn restores_before_release(&self, keep: Duration) -> bool {
        self.restart_grace.is_some() && !keep.is_zero()
    }

    /// Where an operation goes whose success someone will rely on.
    pub(crate) fn durable_lane(&self) -> Lane {
        if self.is_replicated {
            Lane::Side
        } else {
            Lane::Main
        }
    }

    /// Succeeds once one primary answers; the others are looked at in the background.
    pub(crate) async fn ping(&self) -> Result<()> {
        let first = self.router.node(0).await?;
        let mut nodes = self.router.topology.nodes();
        nodes.retain(|node| !Arc::ptr_eq(node, &first));
        let runtime = thread::runtime()?;
        let checks = [first].into_iter().chain(nodes).map(|node| {
            let check = runtime.spawn(check_up(node, self.has_warned.clone()));
            Box::pin(thread::joined(check))
        });
        select_ok(checks).await.map(drop)
    }

    /// `verb` is `Status`, or `Evict`, which answers alike.
    pub(crate) async fn inspect(
        &self,
        verb: Verb,
        names: &Arc<Names>,
        key: &str,
    ) -> Result<Option<Status>> {
        let subject = Subject::new(names, &key.into(), 0, Mode::Exclusive);
        let is_eviction = verb == Verb::Evict;
        let access = match is_eviction {
            true => Access::Write,
            false => Access::Read,
        };
        let route = Route::new(subject.slot(), access);
        let talk = |link: Arc<Link>, manner: Manner| {
            // A call that fails as a whole is sent again.
            let manner = Manner {
                alone: is_eviction || manner.alone,
                ..manner
            };
            let outcome = link.submit(Payload::Op(Op::new(verb, &subject, 0)), manner);
            outcome.map(move |outcome| {
                if is_eviction {
                    only_once(outcome)
                } else {
                    outcome
                }
            })
        };
        parse_status(key, &self.router.converse(route, talk).await?.value)
    }
}

async fn check_up(node: Arc<Node>, has_warned: Arc<AtomicBool>) -> Result<()> {
    node.query(vec![cmd("PING")]).await?;
    // A narrow ACL may deny this, which is no reason to refuse.
    if let Ok(Some(policy)) = node
        .info(Some("memory"))
        .await
        .map(|info| risky_policy(&info))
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

/// The eviction policy, if it can take a held lock.
pub(crate) fn risky_policy(info: &InfoDict) -> Option<String> {
    let policy = info.get::<String>("maxmemory_policy")?;
    (policy != "noeviction" && info.get("maxmemory") != Some(0_u64)).then_some(policy)
}

fn parse_status(key: &str, value: &Value) -> Result<Option<Status>> {
    use Value::{BulkString, Int};
    let duration = |ms: &i64| u64::try_from(*ms).ok().map(Duration::from_millis);
    match (value, value.as_sequence()) {
        (Int(0), _) => Ok(None),
        (_, Some([BulkString(holder), Int(left), Int(held), Int(waiters)])) => Ok(Some(Status {
            key: key.to_owned(),
            holder: parse_token(holder),
            held_for: duration(held),
            time_left: duration(left),
            waiters: usize::try_from(*waiters).unwrap_or(0),
        })),
        _ => Err(unexpected(value)),
    }
}
