//! The operator's requests: `status`, `list` and `force_release`.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use prost::bytes::Bytes;

use super::format::{Entry, State, split};
use super::proto::{LeaseTimeToLiveRequest, TxnRequest};
use super::queue::Queue;
use super::store::Store;
use super::txn;
use crate::types::error::{Error, Result};
use crate::types::status::Status;

/// How many keys `list` reads in one request.
const PAGE_SIZE: i64 = 500;

/// How many leases are looked up, or holders deleted, at once.
const MAX_CONCURRENT: usize = 64;

/// The time that is left of each lease, by its id.
type TimesLeft = HashMap<i64, Duration>;

pub(super) async fn status(store: &Store, key: &str) -> Result<Option<Status>> {
    Ok(inspect(store, key).await?.0)
}

/// Deletes the entries that it has seen as holders, so it cannot take the lock from a later one. Each
/// holder finds out at its next renewal.
pub(super) async fn force_release(store: &Store, key: &str) -> Result<Option<Status>> {
    let (status, queue) = inspect(store, key).await?;
    let delete = |holder: &Entry| TxnRequest {
        compare: vec![txn::created_at(&holder.key, holder.create_revision)],
        success: vec![txn::delete(&holder.key)],
        failure: Vec::new(),
    };
    let deletions = stream::iter(Vec::from_iter(queue.holders().iter().map(delete)));
    let deletions = deletions.map(|request| store.client.call_once(request));
    deletions
        .buffer_unordered(MAX_CONCURRENT)
        .map_ok(drop)
        .try_collect::<()>()
        .await?;
    Ok(status)
}

/// The pages are read one after another, so the result is not a snapshot of one moment.
pub(super) async fn list(store: &Store, start: &str) -> Result<Vec<Status>> {
    let prefix = &store.names.prefix;
    let mut page = txn::beginning_with(&format!("{prefix}{start}").into());
    page.limit = PAGE_SIZE;
    let mut locks = HashMap::<String, Vec<Entry>>::new();
    loop {
        let reply = store.client.call(page.clone()).await?;
        let last = reply.kvs.last().filter(|_| reply.more);
        let next = last.map(|it| Bytes::from([&it.key[..], &[0]].concat()));
        for entry in reply.kvs.into_iter().filter_map(Entry::parse) {
            let directory = split(&entry.key).0;
            let key = str::from_utf8(&directory).ok();
            let key = key.and_then(|it| it.strip_prefix(prefix)?.strip_suffix('/'));
            if let Some(key) = key.filter(|key| !key.is_empty() && key.starts_with(start)) {
                locks.entry(key.to_owned()).or_default().push(entry);
            }
        }
        match next {
            Some(next) => page.key = next,
            None => break,
        }
    }
    let (keys, queues): (Vec<_>, Vec<_>) = (locks.into_iter())
        .map(|(key, entries)| (key, Queue::of(entries)))
        .unzip();
    let times_left = times_left(store, &queues).await?;
    let describe = |(key, queue)| describe(store, key, queue, &times_left);
    Ok(keys.into_iter().zip(&queues).filter_map(describe).collect())
}

async fn inspect(store: &Store, key: &str) -> Result<(Option<Status>, Queue)> {
    let directory = store.names.directory(key);
    let reply = store.client.call(txn::beginning_with(&directory)).await?;
    let queue = Queue::new(&directory, reply.kvs);
    let times_left = times_left(store, std::slice::from_ref(&queue)).await?;
    Ok((describe(store, key.to_owned(), &queue, &times_left), queue))
}

/// Looks up the holders' leases. etcd tells only whole seconds, and rounds down.
async fn times_left(store: &Store, queues: &[Queue]) -> Result<TimesLeft> {
    let ids = HashSet::<_>::from_iter(queues.iter().flat_map(Queue::holders).map(|it| it.lease));
    let look_up = |id| async move {
        let reply = store.client.call(LeaseTimeToLiveRequest { id }).await?;
        Ok::<_, Error>((id, Duration::from_secs(reply.ttl.max(0).unsigned_abs())))
    };
    let lookups = stream::iter(ids).map(look_up);
    lookups.buffer_unordered(MAX_CONCURRENT).try_collect().await
}

fn describe(store: &Store, key: String, queue: &Queue, times_left: &TimesLeft) -> Option<Status> {
    let holders = Some(queue.holders()).filter(|holders| !holders.is_empty())?;
    let values = || holders.iter().filter_map(|entry| entry.value.as_ref());
    let released = values().filter(|value| value.state == State::Released);
    let time_left = holders.iter().filter_map(|it| times_left.get(&it.lease));
    // The layers above count this `Locker`'s own waiters.
    let other_waiters = queue.waiters().iter().filter(|it| !store.names.is_own(it));
    Some(Status {
        key,
        holder: queue.first_holder(),
        holders: values().map(|value| value.holder.clone()).collect(),
        is_released: released.count() == holders.len(),
        held_for: values().find_map(|value| value.held_for()),
        time_left: time_left.max().copied(),
        waiters: other_waiters.count(),
    })
}
