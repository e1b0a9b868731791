//! ZooKeeper: a lock is a node under the root, named by its key's digest, and its queue is that
//! node's ephemeral children.

// Each module uses only those listed below it.
mod handle;

mod queue;
mod sessions;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use zookeeper_client::Client;
use zookeeper_client::Error::NoNode;

use self::handle::NodeTicket;
use self::queue::Queue;
use self::sessions::{STORE, Sessions, failed};
use super::url::StoreUrl;
use super::{Backend, BackendFuture, Capabilities, LockHandle, digest};
use crate::runtime::clock::wall_clock;
use crate::runtime::thread;
use crate::types::error::{Error, Result};
use crate::types::options::LockOptions;
use crate::types::status::Status;

/// Locks that `list` looks at together.
const PAGE: usize = 256;

pub(super) fn open(
    store_url: &StoreUrl,
    prefix: String,
    timeout: Duration,
) -> Result<Box<dyn Backend>> {
    store_url.finish()?;
    let sessions = Arc::new(Sessions::new(store_url, timeout)?);
    Ok(Box::new(ZooKeeper { sessions, prefix }))
}

struct ZooKeeper {
    sessions: Arc<Sessions>,
    prefix: String,
}

impl ZooKeeper {
    fn path(&self, key: &str) -> String {
        let name = hex::encode(digest(&self.prefix, key));
        format!("{}/{name}", self.sessions.root)
    }

    /// A session whose reads are up to date.
    async fn reader(&self) -> Result<Client> {
        let sessions = self.sessions.clone();
        let synced = async move {
            let client = sessions.any().await?;
            client.sync(&sessions.root).await.map_err(failed)?;
            Ok(client)
        };
        let sessions = self.sessions.clone();
        thread::run(async move { sessions.in_time(synced).await }).await
    }

    /// The lock at `path`, if it is held and has our prefix.
    async fn look(&self, client: &Client, path: String) -> Result<Option<(Status, Queue)>> {
        let looking = async {
            let ((name, lock), children) =
                tokio::try_join!(client.get_data(&path), client.list_children(&path))?;
            let queue = Queue::of(children);
            let first = format!("{path}/{}", queue.0.first().ok_or(NoNode)?.name);
            let created = client.check_stat(&first).await?.map_or(0, |it| it.ctime);
            Ok((name, queue, created.max(lock.mtime)))
        };
        let (name, queue, granted) = match looking.await {
            Err(NoNode) => return Ok(None),
            seen => seen.map_err(failed)?,
        };
        let name = String::from_utf8(name).unwrap_or_default();
        let waiters = queue.0[queue.holders().len()..].iter();
        let status = name.strip_prefix(&self.prefix).map(|key| Status {
            key: key.to_owned(),
            holder: queue.0.first().and_then(|first| first.holder()),
            held_for: Some(
                wall_clock().saturating_sub(Duration::from_millis(granted.unsigned_abs())),
            ),
            time_left: None,
            waiters: waiters
                .filter(|it| !it.name.contains(&self.sessions.id))
                .count(),
        });
        Ok(status.map(|status| (status, queue)))
    }
}

impl Backend for ZooKeeper {
    fn capabilities(&self) -> Capabilities {
        Capabilities::server(true)
    }

    fn ping(&self) -> BackendFuture<'_, ()> {
        Box::pin(async move {
            let client = self.reader().await?;
            let (sessions, root) = (&self.sessions, &self.sessions.root);
            let checked = async {
                match client.get_data(root).await {
                    Err(NoNode) => sessions.make_root(&client).await,
                    read => read.map(drop).map_err(failed),
                }
            };
            sessions.in_time(checked).await
        })
    }

    fn supports(&self, options: &LockOptions) -> Result<()> {
        match options.min_hold.is_zero() {
            true => Ok(()),
            // It must outlast the process, and end by itself. No node does both.
            false => Err(Error::unsupported("min_hold", STORE)),
        }
    }

    fn handle(&self, key: &Arc<str>, options: &LockOptions) -> Arc<dyn LockHandle> {
        let (sessions, name) = (self.sessions.clone(), format!("{}{key}", self.prefix));
        Arc::new(NodeTicket::new(sessions, self.path(key), name, options))
    }

    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async move {
            let seen = self.look(&self.reader().await?, self.path(key)).await?;
            Ok(seen.map(|(status, _)| status))
        })
    }

    fn list<'a>(&'a self, start: &'a str) -> BackendFuture<'a, Vec<Status>> {
        Box::pin(async move {
            let (client, sessions) = (self.reader().await?, &self.sessions);
            let names = async { client.list_children(&sessions.root).await.map_err(failed) };
            let mut held = Vec::new();
            let mut names = sessions.in_time(names).await?;
            // The root may have other children, which are not ours to read.
            names.retain(|name| hex::decode_to_slice(name, &mut [0; 32]).is_ok());
            for page in names.chunks(PAGE) {
                let look = |name| self.look(&client, format!("{}/{name}", sessions.root));
                let looks: Vec<_> = page.iter().map(look).collect();
                let seen = sessions.in_time(try_join_all(looks)).await?;
                held.extend(seen.into_iter().flatten().map(|(status, _)| status));
            }
            held.retain(|status| status.key.starts_with(start));
            Ok(held)
        })
    }

    fn force_release<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async move {
            let (client, path) = (self.reader().await?, self.path(key));
            let Some((status, queue)) = self.look(&client, path.clone()).await? else {
                return Ok(None);
            };
            for holder in queue.holders() {
                match client
                    .delete(&format!("{path}/{}", holder.name), None)
                    .await
                {
                    Ok(()) | Err(NoNode) => {}
                    Err(cause) => return Err(failed(cause)),
                }
            }
            Ok(Some(status))
        })
    }
}
