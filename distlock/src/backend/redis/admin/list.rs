//! Finding the locks among a server's keys.

use std::collections::BTreeSet;

use futures_util::future::{BoxFuture, try_join_all};
use redis::{cmd, from_redis_value_ref};

use crate::backend::Backend;
use crate::backend::redis::deployment::Server;
use crate::backend::redis::deployment::node::Node;
use crate::backend::redis::deployment::router::unexpected;
use crate::backend::redis::protocol::keys::Names;
use crate::types::error::{Error, Result};
use crate::types::status::Status;

/// Keys in one `SCAN`, and looked at together.
const PAGE: usize = 1000;

/// The held locks of a `backend` that has one server.
pub(crate) async fn list(
    backend: &impl Backend,
    server: &Server,
    names: &Names,
    start: &str,
) -> Result<Vec<Status>> {
    let keys = keys(server, names, start).await?;
    let held = statuses(&keys, |key| backend.status(key)).await?;
    Ok(drop_data(held, names))
}

/// The keys that begin with `start` on every primary, without the prefix.
pub(crate) async fn keys(server: &Server, names: &Names, start: &str) -> Result<BTreeSet<String>> {
    // A cluster's map is empty until it has been asked for.
    server.router.node(0).await?;
    let nodes = server.router.topology.nodes();
    let scans = nodes.iter().map(|node| scan(node, names, start));
    Ok(try_join_all(scans).await?.into_iter().flatten().collect())
}

async fn scan(node: &Node, names: &Names, start: &str) -> Result<Vec<String>> {
    // With each byte escaped, none has a meaning in the pattern.
    let escaped = names.lock(start).into_iter().flat_map(|byte| [b'\\', byte]);
    let pattern: Vec<u8> = escaped.chain([b'*']).collect();
    let (prefix, mut found, mut cursor) = (names.lock(""), Vec::new(), 0);
    loop {
        let mut scan = cmd("SCAN");
        (scan.arg(cursor).arg("MATCH").arg(&pattern).arg("COUNT")).arg(PAGE);
        let reply = node.query(vec![scan]).await?.pop().unwrap_or_default();
        let page: Vec<Vec<u8>>;
        (cursor, page) = from_redis_value_ref(&reply).map_err(|_| unexpected(&reply))?;
        // A helper's name is not text.
        let keys =
            (page.iter()).filter_map(|name| str::from_utf8(name.strip_prefix(&*prefix)?).ok());
        found.extend(keys.filter(|key| !key.is_empty()).map(str::to_owned));
        if cursor == 0_u64 {
            return Ok(found);
        }
    }
}

/// Those of `keys` that are held.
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

/// With no prefix the application's own keys are among them, and only a token shows a lock.
pub(crate) fn drop_data(mut statuses: Vec<Status>, names: &Names) -> Vec<Status> {
    let has_prefix = !names.lock("").is_empty();
    statuses.retain(|status| has_prefix || status.holder.is_some());
    statuses
}

/// Whether there is a lock to evict. What is not ours and has no expiry may be the application's
/// data, and is refused.
pub(crate) fn is_evictable(status: Option<Status>) -> Result<bool> {
    match status {
        Some(status) if status.holder.is_none() && status.time_left.is_none() => Err(not_a_lock()),
        status => Ok(status.is_some()),
    }
}

pub(crate) fn not_a_lock() -> Error {
    Error::invalid("this key may be data and not a lock; if it is a lock, delete it with redis-cli")
}
