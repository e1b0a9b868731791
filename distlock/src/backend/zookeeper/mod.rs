//! ZooKeeper, through its usual lock recipe of ephemeral sequential nodes.
//!
//! Each key has a *lock node* under the root, which is named by the key's digest. Each handle that
//! holds the key or waits for it has a *child* of that node. The children, in the order of their
//! sequence numbers, are the wait queue, and the first of them hold the key. The server deletes a
//! child when its session ends.
//!
//! - `handle.rs` acquires, renews and releases one key. Its header gives the algorithm.
//! - `doctor.rs` reports on the ensemble, for `distlock doctor`.
//! - `lock_node.rs` has the requests on one lock node and its children.
//! - `counter.rs` spares readers and permit holders the reading of a long queue.
//! - `queue.rs` decides, from the children's names, who holds the key.
//! - `sessions.rs` opens the sessions, and chooses one for each child.
//!
//! # Why this does not use `zookeeper_client::Client::lock`
//!
//! - That recipe grants the lock only to the first child, so it has no shared locks and no permits.
//! - It returns only once it has the lock. It cannot report that a key is busy, nor who holds it.
//! - It finds that the lock is granted by a read, and a lease can be counted only from a write.
//!   `handle.rs` explains why.

mod counter;
mod doctor;
mod handle;
mod lock_node;
mod queue;
mod sessions;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use zookeeper_client::Client;
use zookeeper_client::Error::NoNode;

use self::counter::Counters;
use self::handle::ZooKeeperHandle;
use self::lock_node::LockNode;
use self::queue::{Entry, Queue};
use self::sessions::{STORE, Sessions, store_error};
use super::url::StoreUrl;
use super::{Backend, BackendFuture, Capabilities, LockHandle, digest};
use crate::runtime::clock::wall_clock;
use crate::runtime::thread;
use crate::types::credentials::Provider;
use crate::types::diagnostic::Diagnostic;
use crate::types::error::{Error, Result};
use crate::types::options::LockOptions;
use crate::types::status::Status;

/// How many locks `list` reads concurrently, under one request timeout.
const LIST_PAGE_SIZE: usize = 256;

pub(super) fn open(
    mut store_url: StoreUrl,
    prefix: String,
    provider: Option<Provider>,
    request_timeout: Duration,
) -> Result<Box<dyn Backend>> {
    let sessions = Arc::new(Sessions::new(&mut store_url, provider, request_timeout)?);
    store_url.finish()?;
    Ok(Box::new(ZooKeeperBackend {
        sessions,
        counters: Arc::default(),
        prefix,
    }))
}

struct ZooKeeperBackend {
    sessions: Arc<Sessions>,
    counters: Arc<Counters>,
    prefix: String,
}

impl ZooKeeperBackend {
    /// The path of the key's lock node.
    fn path(&self, key: &str) -> String {
        let name = hex::encode(digest(&self.prefix, key));
        format!("{}/{name}", self.sessions.root)
    }

    /// A client whose server has just caught up with the leader, so that its reads are up to date.
    async fn synced_client(&self) -> Result<Client> {
        let sessions = self.sessions.clone();
        thread::run(async move {
            let synced = async {
                let client = sessions.admin_client().await?;
                client.sync(&sessions.root).await.map_err(store_error)?;
                Ok(client)
            };
            sessions.with_timeout(synced).await
        })
        .await
    }

    /// Reads the lock node at `path`. It returns `None` if the key is free or has another prefix.
    async fn inspect(&self, client: &Client, path: String) -> Result<Option<(Status, Queue)>> {
        let read = async {
            let ((data, stat), children) =
                tokio::try_join!(client.get_data(&path), client.list_children(&path))?;
            let queue = Queue::new(children);
            let first = format!("{path}/{}", queue.holders().first().ok_or(NoNode)?.name);
            let created = client.check_stat(&first).await?.map_or(0, |it| it.ctime);
            // A holder that did not wait got the key when its child was created. One that waited
            // wrote to the lock node when it got the key.
            let granted_at = Duration::from_millis(created.max(stat.mtime).unsigned_abs());
            Ok((data, queue, granted_at))
        };
        let (data, queue, granted_at) = match read.await {
            Err(NoNode) => return Ok(None),
            result => result.map_err(store_error)?,
        };
        let prefixed_key = String::from_utf8(data).unwrap_or_default();
        let Some(key) = prefixed_key.strip_prefix(&self.prefix) else {
            return Ok(None);
        };
        // The layers above count this `Locker`'s own waiters.
        let other_waiters =
            (queue.waiters().iter()).filter(|it| !it.name.contains(&self.sessions.locker_id));
        let status = Status {
            key: key.to_owned(),
            holder: queue.first_holder(),
            holders: queue.holders().iter().filter_map(Entry::holder).collect(),
            is_released: false,
            held_for: Some(wall_clock().saturating_sub(granted_at)),
            time_left: None,
            waiters: other_waiters.count(),
        };
        Ok(Some((status, queue)))
    }
}

impl Backend for ZooKeeperBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities::server(true)
    }

    /// Reads the root, which checks our access to it, or creates it if it is missing.
    fn ping(&self) -> BackendFuture<'_, ()> {
        Box::pin(async move {
            let (client, sessions) = (self.synced_client().await?, &self.sessions);
            let check_root = async {
                match client.get_data(&sessions.root).await {
                    Err(NoNode) => sessions.create_root(&client).await,
                    result => result.map(drop).map_err(store_error),
                }
            };
            sessions.with_timeout(check_root).await
        })
    }

    fn supports(&self, options: &LockOptions) -> Result<()> {
        match options.min_hold.is_zero() {
            true => Ok(()),
            // `min_hold` must outlast the process and then end by itself. An ephemeral node cannot
            // do the first, and a persistent node cannot do the second.
            false => Err(Error::unsupported("min_hold", STORE)),
        }
    }

    fn handle(&self, key: &Arc<str>, options: &LockOptions) -> Arc<dyn LockHandle> {
        let prefixed_key = format!("{}{key}", self.prefix);
        let path = self.path(key);
        let counter = self.counters.get(&path, options.mode);
        let node = LockNode::new(path, prefixed_key);
        Arc::new(ZooKeeperHandle::new(
            self.sessions.clone(),
            node,
            counter,
            options,
        ))
    }

    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async move {
            let client = self.synced_client().await?;
            let lock = self.inspect(&client, self.path(key)).await?;
            Ok(lock.map(|(status, _)| status))
        })
    }

    fn list<'a>(&'a self, start: &'a str) -> BackendFuture<'a, Vec<Status>> {
        Box::pin(async move {
            let (client, sessions) = (self.synced_client().await?, &self.sessions);
            let root = &sessions.root;
            let names = async { client.list_children(root).await.map_err(store_error) };
            let mut names = sessions.with_timeout(names).await?;
            // The root may have children that belong to others. A lock node is named by a digest alone.
            names.retain(|name| hex::decode_to_slice(name, &mut [0; 32]).is_ok());
            let mut held = Vec::new();
            for page in names.chunks(LIST_PAGE_SIZE) {
                let inspect = |name| self.inspect(&client, format!("{root}/{name}"));
                let reads: Vec<_> = page.iter().map(inspect).collect();
                let locks = sessions.with_timeout(try_join_all(reads)).await?;
                held.extend(locks.into_iter().flatten().map(|(status, _)| status));
            }
            held.retain(|status| status.key.starts_with(start));
            Ok(held)
        })
    }

    fn diagnose(&self) -> BackendFuture<'_, Vec<Diagnostic>> {
        Box::pin(async move {
            let (client, sessions) = (self.synced_client().await?, &self.sessions);
            sessions
                .with_timeout(doctor::diagnose(sessions, &client))
                .await
        })
    }

    /// Deletes the holders' children. Each holder finds that out at its next renewal.
    fn force_release<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async move {
            let (client, path) = (self.synced_client().await?, self.path(key));
            let Some((status, queue)) = self.inspect(&client, path.clone()).await? else {
                return Ok(None);
            };
            for holder in queue.holders() {
                let child_path = format!("{path}/{}", holder.name);
                match client.delete(&child_path, None).await {
                    Ok(()) | Err(NoNode) => {}
                    Err(cause) => return Err(store_error(cause)),
                }
            }
            Ok(Some(status))
        })
    }
}
