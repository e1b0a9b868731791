//! One place that keeps locks: a server, a primary with its replicas, or a cluster.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::select_ok;
use redis::{InfoDict, Value, cmd, from_redis_value_ref};

use super::demand::Demand;
use super::mailbox::Mailboxes;
use super::names::{Names, parse_token};
use super::node::{Lane, Node};
use super::op::{Op, Subject, Verb};
use super::pipeline::Payload;
use super::router::{Route, Router, unexpected};
use crate::background;
use crate::error::Result;
use crate::status::Status;
use crate::terms::Mode;

pub(super) struct Server {
    pub(super) router: Router,
    pub(super) mailboxes: Arc<Mailboxes>,
    pub(super) demand: Demand,
    /// Whether a write counts only once replicas have it.
    pub(super) is_replicated: bool,
    /// Shared by the servers of one `Locker`.
    pub(super) has_warned: Arc<AtomicBool>,
}

impl Server {
    /// Where an operation goes whose success someone will rely on.
    pub(super) fn durable_lane(&self) -> Lane {
        if self.is_replicated {
            Lane::Side
        } else {
            Lane::Main
        }
    }

    /// Succeeds once one primary answers; the others are looked at in the background.
    pub(super) async fn probe(&self) -> Result<()> {
        let first = self.router.node(0).await?;
        let mut nodes = self.router.topology.nodes();
        nodes.retain(|node| !Arc::ptr_eq(node, &first));
        let runtime = background::runtime()?;
        let checks = [first].into_iter().chain(nodes).map(|node| {
            let check = runtime.spawn(check_up(node, self.has_warned.clone()));
            Box::pin(background::joined(check))
        });
        select_ok(checks).await.map(drop)
    }

    pub(super) async fn status(&self, names: &Arc<Names>, key: &str) -> Result<Option<Status>> {
        let subject = Subject::new(names, &key.into(), 0, Mode::Exclusive);
        let route = Route {
            slot: subject.slot(),
            ..Route::default()
        };
        let op = |_: &_| Payload::Op(Op::new(Verb::Status, &subject, 0));
        parse_status(key, &self.router.send(route, op).await?.value)
    }
}

async fn check_up(node: Arc<Node>, has_warned: Arc<AtomicBool>) -> Result<()> {
    node.query(vec![cmd("PING")]).await?;
    // A narrow ACL may deny this, which is no reason to refuse.
    let Ok(memory) = node.query(vec![cmd("INFO").arg("memory").clone()]).await else {
        return Ok(());
    };
    let policy = memory.first().and_then(|reply| {
        let info: InfoDict = from_redis_value_ref(reply).ok()?;
        info.get::<String>("maxmemory_policy")
            .filter(|_| info.get("maxmemory") != Some(0_u64))
    });
    if let Some(policy) = policy.filter(|policy| policy != "noeviction")
        && !has_warned.swap(true, Ordering::Relaxed)
    {
        let server = &node.target.endpoint;
        tracing::warn!(
            %server,
            policy,
            "this Redis can evict a held lock when its memory is full; set maxmemory-policy to noeviction"
        );
    }
    Ok(())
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
