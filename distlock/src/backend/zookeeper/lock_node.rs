//! The requests on one key's lock node and its children. Nothing here keeps state between requests.
//!
//! The client sends a request as soon as its method is called, and the server runs the requests of
//! a session in order. So several requests can share one round trip.

use std::collections::HashSet;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use zookeeper_client::Error::{NoAuth, NoNode, NodeExists};
use zookeeper_client::{Acl, Acls, Client, CreateMode, MultiWriteResult, OneshotWatcher};

use super::counter::CountedChild;
use super::queue::{Entry, Queue, WatchTarget};
use super::sessions::{Sessions, store_error};
use crate::types::error::{Error, Result};

type ZkResult<T> = std::result::Result<T, zookeeper_client::Error>;

/// A key's lock node. It is a container node, which exists only while the key is in use.
pub(super) struct LockNode {
    path: String,
    /// The node's data. `list` reads the key from it, since the path has only a digest.
    prefixed_key: String,
}

impl LockNode {
    pub(super) fn new(path: String, prefixed_key: String) -> Self {
        Self { path, prefixed_key }
    }

    pub(super) fn child_path(&self, name: &str) -> String {
        format!("{}/{name}", self.path)
    }

    pub(super) async fn read_queue(&self, client: &Client) -> Result<Queue> {
        match client.list_children(&self.path).await {
            Err(NoNode) => Ok(Queue::new(Vec::new())),
            children => children.map(Queue::new).map_err(store_error),
        }
    }

    /// Creates the lock node if it is missing, creates a child whose name begins with
    /// `name_prefix`, and reads the queue. That normally takes one round trip.
    pub(super) async fn create_child(
        &self,
        sessions: &Sessions,
        client: &Client,
        name_prefix: &str,
    ) -> Result<Queue> {
        let path_prefix = self.child_path(name_prefix);
        let acl = sessions.node_acl(client).await?;
        let options = CreateMode::EphemeralSequential.with_acls(Acls::new(&acl));
        loop {
            let node_created = self.create(&acl, client).map_err(store_error)?;
            let child_created = client.create(&path_prefix, &[], &options);
            match tokio::join!(node_created, child_created, self.read_queue(client)) {
                (_, Ok(_), queue) => return queue,
                (Err(NoNode), Err(NoNode), _) => sessions.create_root(client).await?,
                // The lock node was removed between our two requests, so try again.
                (Ok(()) | Err(NodeExists), Err(NoNode), _) => {}
                (Err(cause), Err(NoNode), _) | (_, Err(cause), _) => {
                    return Err(store_error(cause));
                }
            }
        }
    }

    /// Creates a child in one transaction with a write to the counter at `counter_path`, and creates
    /// the lock node and the counter if they are missing. It returns `None`, and has created no child,
    /// if one of them is still missing or does not admit us.
    pub(super) async fn create_counted_child(
        &self,
        sessions: &Sessions,
        client: &Client,
        name_prefix: &str,
        counter_path: &str,
    ) -> Result<Option<CountedChild>> {
        let acl = sessions.node_acl(client).await?;
        let options = CreateMode::EphemeralSequential.with_acls(Acls::new(&acl));
        let create_child = async || {
            let mut transaction = client.new_multi_writer();
            transaction.add_create(&self.child_path(name_prefix), &[], &options)?;
            transaction.add_set_data(counter_path, &[], None)?;
            let (results, stat) = tokio::join!(transaction.commit(), client.check_stat(&self.path));
            ZkResult::Ok((results?, stat))
        };
        let mut created = create_child().await;
        if matches!(created, Err(NoNode)) {
            let node = self.create(&acl, client).map_err(store_error)?;
            let counter = create_container(client, counter_path, &[], &acl).map_err(store_error)?;
            (_, _, created) = tokio::join!(node, counter, create_child());
        }
        let (results, lock_node) = match created {
            Err(NoNode | NoAuth) => return Ok(None),
            created => created.map_err(store_error)?,
        };
        let [
            MultiWriteResult::Create { path, .. },
            MultiWriteResult::SetData { stat },
        ] = &results[..]
        else {
            return Err(Error::unavailable("ZooKeeper sent a malformed reply"));
        };
        Ok(Some(CountedChild {
            entry: Entry::parse(path.rsplit('/').next().unwrap_or(path).to_owned()),
            counter: *stat,
            lock_node: lock_node.map_err(store_error)?,
        }))
    }

    /// Sends the creation of the lock node.
    fn create<'a>(
        &self,
        acl: &[Acl],
        client: &'a Client,
    ) -> ZkResult<impl Future<Output = ZkResult<()>> + use<'a>> {
        create_container(client, &self.path, self.prefixed_key.as_bytes(), acl)
    }

    /// Rewrites the node's data, so that `status` can read the time of the grant from its
    /// modification time. It does not wait for the reply.
    pub(super) fn record_grant_time(&self, client: &Client) {
        drop(client.set_data(&self.path, self.prefixed_key.as_bytes(), None));
    }

    /// Sets a watch, and returns a future that resolves when the waiter should read the queue
    /// again. That future is ready at once if what it would wait for has happened since `queue` was
    /// read.
    pub(super) async fn watch(
        &self,
        client: &Client,
        queue: &Queue,
        target: WatchTarget<'_>,
    ) -> Result<BoxFuture<'static, ()>> {
        let watcher: Option<OneshotWatcher> = match target {
            // Unlike `exists`, a read of the data sets no watch if the child has gone. Such a watch
            // would never fire, because a child's name is not used again.
            WatchTarget::Child(name) => {
                match client.get_and_watch_data(&self.child_path(name)).await {
                    Err(NoNode) => None,
                    result => Some(result.map_err(store_error)?.2),
                }
            }
            WatchTarget::AllChildren => {
                let result = client.list_and_watch_children(&self.path).await;
                let (children, watcher) = result.map_err(store_error)?;
                let children = HashSet::<_>::from_iter(children);
                let has_same_holders = queue.holders().iter().all(|it| children.contains(&it.name));
                has_same_holders.then_some(watcher)
            }
        };
        Ok(match watcher {
            Some(watcher) => watcher.changed().map(drop).boxed(),
            None => std::future::ready(()).boxed(),
        })
    }

    /// Deletes the child at `child_path`, if there is one, and then the lock node if it is empty.
    /// It returns whether it deleted the child.
    pub(super) async fn delete_child(
        &self,
        client: &Client,
        child_path: Option<String>,
    ) -> Result<bool> {
        let child_deleted = child_path.map(|path| client.delete(&path, None));
        // The server refuses this while the node has other children, so its result is ignored.
        let node_deleted = client.delete(&self.path, None);
        let result = match child_deleted {
            Some(child_deleted) => child_deleted.await,
            None => Err(NoNode),
        };
        let _ = node_deleted.await;
        match result {
            Ok(()) => Ok(true),
            Err(NoNode) => Ok(false),
            // The server deletes the children of a session that has ended.
            Err(_) if client.state().is_terminated() => Ok(false),
            Err(cause) => Err(store_error(cause)),
        }
    }
}

/// Sends the creation of a container node.
///
/// The server removes an empty container only if it has had a child. A counter never has one, and this
/// client may die before it gives a lock node one. So the same transaction creates and deletes a
/// temporary child.
fn create_container<'a>(
    client: &'a Client,
    path: &str,
    data: &[u8],
    acl: &[Acl],
) -> ZkResult<impl Future<Output = ZkResult<()>> + use<'a>> {
    let container = CreateMode::Container.with_acls(Acls::new(acl));
    let persistent = CreateMode::Persistent.with_acls(Acls::new(acl));
    let temporary_child = format!("{path}/_");
    let mut transaction = client.new_multi_writer();
    transaction.add_create(path, data, &container)?;
    transaction.add_create(&temporary_child, &[], &persistent)?;
    transaction.add_delete(&temporary_child, None)?;
    let committed = transaction.commit();
    Ok(committed.map(|result| result.map(drop).map_err(Into::into)))
}
