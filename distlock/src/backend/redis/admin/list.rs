//! Finds the locks among a deployment's keys, and tells locks from the application's data.

use std::collections::BTreeSet;

use futures_util::future::{BoxFuture, try_join_all};
use redis::{cmd, from_redis_value_ref};

use crate::backend::Backend;
use crate::backend::redis::deployment::{Deployment, Node, unexpected_reply};
use crate::backend::redis::protocol::KeySpace;
use crate::types::error::{Error, Result};
use crate::types::status::Status;

/// How many keys one `SCAN` examines, and how many statuses are requested at once.
const PAGE: usize = 1000;

/// The held locks whose keys begin with `start`, for a `backend` that has one deployment.
pub(crate) async fn list(
    backend: &impl Backend,
    deployment: &Deployment,
    keyspace: &KeySpace,
    start: &str,
) -> Result<Vec<Status>> {
    let keys = scan_keys(deployment, keyspace, start).await?;
    let held = statuses(&keys, |key| backend.status(key)).await?;
    Ok(retain_locks(held, keyspace))
}

/// The keys that begin with `start`, from every primary and without the prefix.
pub(crate) async fn scan_keys(
    deployment: &Deployment,
    keyspace: &KeySpace,
    start: &str,
) -> Result<BTreeSet<String>> {
    // This waits for the first topology refresh, before which no nodes are known.
    deployment.router.node(0).await?;
    let nodes = deployment.router.topology.nodes();
    let scans = nodes.iter().map(|node| scan_node(node, keyspace, start));
    Ok(try_join_all(scans).await?.into_iter().flatten().collect())
}

async fn scan_node(node: &Node, keyspace: &KeySpace, start: &str) -> Result<Vec<String>> {
    if let Some(proxy) = node.ping().await?.proxy {
        let remedy = "it cannot scan its shards, so list the locks of each shard directly";
        return Err(Error::unsupported("list", &proxy.to_string()).with_note(remedy));
    }
    // Every byte is escaped, so that none acts as a wildcard in the pattern.
    let escaped = keyspace
        .lock(start)
        .into_iter()
        .flat_map(|byte| [b'\\', byte]);
    let pattern: Vec<u8> = escaped.chain([b'*']).collect();
    let (prefix, mut found, mut cursor) = (keyspace.lock(""), Vec::new(), 0);
    loop {
        let mut scan = cmd("SCAN");
        (scan.arg(cursor).arg("MATCH").arg(&pattern).arg("COUNT")).arg(PAGE);
        let reply = node.query(vec![scan]).await?.pop().unwrap_or_default();
        let page: Vec<Vec<u8>>;
        (cursor, page) = from_redis_value_ref(&reply).map_err(|_| unexpected_reply(&reply))?;
        // This skips auxiliary keys, because their names are not valid UTF-8.
        let keys =
            (page.iter()).filter_map(|name| str::from_utf8(name.strip_prefix(&*prefix)?).ok());
        found.extend(keys.filter(|key| !key.is_empty()).map(str::to_owned));
        if cursor == 0_u64 {
            return Ok(found);
        }
    }
}

/// The status of each of `keys` that is held.
pub(crate) async fn statuses<'a>(
    keys: &'a BTreeSet<String>,
    status: impl Fn(&'a str) -> BoxFuture<'a, Result<Option<Status>>>,
) -> Result<Vec<Status>> {
    let (keys, mut held) = (Vec::from_iter(keys), Vec::new());
    for page in keys.chunks(PAGE) {
        let statuses: Vec<_> = page.iter().map(|&key| status(key)).collect();
        held.extend(try_join_all(statuses).await?.into_iter().flatten());
    }
    Ok(held)
}

/// Removes keys that may not be locks. With an empty prefix the scan also finds the application's
/// own keys, so only those whose value is an owner token are kept.
pub(crate) fn retain_locks(mut statuses: Vec<Status>, keyspace: &KeySpace) -> Vec<Status> {
    let has_prefix = !keyspace.lock("").is_empty();
    statuses.retain(|status| has_prefix || status.holder.is_some());
    statuses
}

/// Whether there is a lock to release by force. It fails for a key that has neither an owner token
/// nor an expiry, because that may be the application's data.
pub(crate) fn can_force_release(status: Option<Status>) -> Result<bool> {
    match status {
        Some(status) if status.holder.is_none() && status.time_left.is_none() => Err(not_a_lock()),
        status => Ok(status.is_some()),
    }
}

pub(crate) fn not_a_lock() -> Error {
    Error::invalid("this key may be data and not a lock; if it is a lock, delete it with redis-cli")
}
