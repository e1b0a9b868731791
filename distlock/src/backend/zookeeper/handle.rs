//! One attempt at a lock: an ephemeral sequential child of the lock's node.
//!
//! A lease counts from the sending of a write. A read proves nothing, since a server that is cut
//! off from its leader still answers those while the leader expires the session.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::task::AbortHandle;
use zookeeper_client::Error::{NoNode, NodeExists, SessionExpired};
use zookeeper_client::{Client, CreateMode, MultiWriteResult, OneshotWatcher};

use super::queue::{Obstacle, Queue, stem};
use super::sessions::{Reservation, Sessions, failed};
use crate::backend::{AcquireResult, BackendFuture, LockHandle, LossListener, Validity};
use crate::runtime::backoff::backoff;
use crate::runtime::thread;
use crate::types::error::{Error, Result};
use crate::types::options::LockOptions;

type ZkResult<T> = std::result::Result<T, zookeeper_client::Error>;

/// A watch is not lost, so this only keeps what a waiter knows of an outage fresh.
const RECHECK: Duration = Duration::from_secs(5);

pub(super) struct NodeTicket(Arc<Attempt>);

struct Attempt {
    sessions: Arc<Sessions>,
    /// The lock's node, and its data.
    path: String,
    name: String,
    options: LockOptions,
    /// Held through an ask or a release, so that neither overtakes the other.
    turn: tokio::sync::Mutex<()>,
    child: Mutex<Option<Child>>,
    was_asked: AtomicBool,
    watch: Mutex<Option<BoxFuture<'static, ()>>>,
    /// Removes the child unless another ask or a lease comes first.
    expiry: Mutex<Option<AbortHandle>>,
    /// Whether the lock was ours. Set by the release, after which no ask may go out.
    released: Mutex<Option<Shared<BoxFuture<'static, bool>>>>,
}

/// Noted before its creation is sent, since the reply may be lost.
#[derive(Clone)]
struct Child {
    client: Client,
    reservation: Arc<Reservation>,
    stem: String,
    /// Known once it has been seen.
    path: Option<String>,
}

impl NodeTicket {
    pub(super) fn new(
        sessions: Arc<Sessions>,
        path: String,
        name: String,
        options: &LockOptions,
    ) -> Self {
        Self(Arc::new(Attempt {
            sessions,
            path,
            name,
            options: *options,
            turn: Default::default(),
            child: Mutex::default(),
            was_asked: AtomicBool::new(false),
            watch: Mutex::default(),
            expiry: Mutex::default(),
            released: Mutex::default(),
        }))
    }
}

/// The leader hears of a session through its server's heartbeats, which may be a third of the
/// timeout behind.
fn max_ttl(client: &Client) -> Duration {
    client.session_timeout() * 2 / 3
}

impl Attempt {
    fn child(&self) -> Option<Child> {
        self.child.lock().clone()
    }

    async fn queue(&self, client: &Client) -> Result<Queue> {
        match client.list_children(&self.path).await {
            Err(NoNode) => Ok(Queue::of(Vec::new())),
            children => children.map(Queue::of).map_err(failed),
        }
    }

    /// The server removes an empty container only if it has had a child. Ours may never follow, so
    /// one comes and goes in the same transaction.
    fn make_container<'a>(
        &self,
        client: &'a Client,
    ) -> ZkResult<impl Future<Output = ZkResult<()>> + use<'a>> {
        let (sessions, passing) = (&self.sessions, format!("{}/_", self.path));
        let mut writer = client.new_multi_writer();
        let container = sessions.options(CreateMode::Container);
        writer.add_create(&self.path, self.name.as_bytes(), &container)?;
        writer.add_create(&passing, &[], &sessions.options(CreateMode::Persistent))?;
        writer.add_delete(&passing, None)?;
        Ok(writer
            .commit()
            .map(|made| made.map(drop).map_err(Into::into)))
    }

    /// Sends the creation of the lock's node and of our child, and reads the queue, in one trip.
    async fn enqueue(&self) -> Result<(Child, Queue)> {
        let sessions = &self.sessions;
        let stem = stem(self.options.mode, &sessions.next_ticket());
        let path = format!("{}/{stem}", self.path);
        let reservation = sessions.reserve(self.options.ttl, &path).await?;
        let child = Child {
            client: reservation.client().clone(),
            reservation: Arc::new(reservation),
            stem,
            path: None,
        };
        *self.child.lock() = Some(child.clone());
        let client = &child.client;
        let sequential = sessions.options(CreateMode::EphemeralSequential);
        loop {
            let parent = self.make_container(client).map_err(failed)?;
            let created = client.create(&path, &[], &sequential);
            match tokio::join!(parent, created, self.queue(client)) {
                (_, Ok(_), queue) => return Ok((child.clone(), queue?)),
                (Err(NoNode), Err(NoNode), _) => sessions.make_root(client).await?,
                // The last holder removed the node in between.
                (Ok(()) | Err(NodeExists), Err(NoNode), _) => {}
                (Err(cause), Err(NoNode), _) | (_, Err(cause), _) => return Err(failed(cause)),
            }
        }
    }

    /// The queue, if our child is still in it, read after a write.
    async fn revisit(&self) -> Result<Option<(Child, Queue)>> {
        let Some(child) = self.child().filter(|it| !it.client.state().is_terminated()) else {
            return Ok(None);
        };
        // Being a write, this also comes after a creation whose reply was lost.
        let (written, queue) = tokio::join!(
            touch(&child.client, &self.sessions.root),
            self.queue(&child.client)
        );
        let queue = written.and(queue)?;
        Ok(queue.place_of(&child.stem).map(|_| (child, queue)))
    }

    async fn acquire(&self, join: bool) -> Result<AcquireResult> {
        let sent = Instant::now();
        let known = self.revisit().await?;
        let has_waited = known.is_some();
        let (mut child, queue) = match known {
            Some(known) => known,
            None => self.enqueue().await?,
        };
        let removed = || Error::unavailable("the lock's ZooKeeper node was removed");
        let place = queue.place_of(&child.stem).ok_or_else(removed)?;
        child.path = Some(format!("{}/{}", self.path, queue.0[place].name));
        *self.child.lock() = Some(child.clone());
        if queue.0[place].has_overflowed() {
            self.remove().await?;
            return Err(Error::unavailable(
                "this lock's ZooKeeper sequence has run out; it starts afresh once the lock is free",
            ));
        }

        let client = &child.client;
        let Some(obstacle) = queue.obstacle(place) else {
            if has_waited {
                // Stamps the time of the grant, for `status`.
                drop(client.set_data(&self.path, self.name.as_bytes(), None));
            }
            let lease = self.options.ttl.min(max_ttl(client));
            return Ok(AcquireResult::Granted(Validity::Until { sent, lease }));
        };
        match join {
            true => *self.watch.lock() = Some(self.watch(client, &queue, obstacle).await?),
            false => drop(self.remove().await?),
        }
        Ok(AcquireResult::Busy {
            holder: queue.0.first().and_then(|first| first.holder()),
            retry: Some(if join { RECHECK } else { Duration::ZERO }),
        })
    }

    /// Resolves when the obstacle may be gone.
    async fn watch(
        &self,
        client: &Client,
        queue: &Queue,
        obstacle: Obstacle<'_>,
    ) -> Result<BoxFuture<'static, ()>> {
        let watcher: Option<OneshotWatcher> = match obstacle {
            // Unlike `exists`, this leaves no watch on a node that is gone for good.
            Obstacle::Child(name) => {
                match client
                    .get_and_watch_data(&format!("{}/{name}", self.path))
                    .await
                {
                    Err(NoNode) => None,
                    watched => Some(watched.map_err(failed)?.2),
                }
            }
            Obstacle::Children => {
                let watched = client.list_and_watch_children(&self.path).await;
                let (children, watcher) = watched.map_err(failed)?;
                let holders = queue.holders();
                (holders.iter().all(|it| children.contains(&it.name))).then_some(watcher)
            }
        };
        Ok(match watcher {
            Some(watcher) => watcher.changed().map(drop).boxed(),
            None => std::future::ready(()).boxed(),
        })
    }

    /// Deletes our child, and the lock's node if that empties it. True if the child was there.
    async fn remove(&self) -> Result<bool> {
        let Some(Child { client, path, .. }) = self.child() else {
            return Ok(false);
        };
        let path = match path {
            Some(path) => Some(path),
            None => self.revisit().await?.and_then(|(child, queue)| {
                let name = &queue.0[queue.place_of(&child.stem)?].name;
                Some(format!("{}/{name}", self.path))
            }),
        };
        let deleted = path.map(|path| client.delete(&path, None));
        let parent = client.delete(&self.path, None);
        let deleted = match deleted {
            Some(deleted) => deleted.await,
            None => Err(NoNode),
        };
        let _ = parent.await;
        if let Err(cause) = &deleted
            && *cause != NoNode
            && !client.state().is_terminated()
        {
            return Err(failed(cause.clone()));
        }
        *self.child.lock() = None;
        Ok(deleted.is_ok())
    }

    /// A child has no expiry of its own, so this goes on for as long as its session lives.
    async fn remove_for_good(self: Arc<Self>) -> bool {
        let _turn = self.turn.lock().await;
        *self.watch.lock() = None;
        let mut may_have_run = false;
        for pause in backoff(Duration::from_millis(250)) {
            match self.remove().await {
                Ok(was_there) => return was_there || may_have_run,
                Err(error) if !error.is_transient() => break,
                Err(_) => may_have_run = true,
            }
            tokio::time::sleep(pause).await;
        }
        // The server refuses the deletion, so a child that was made stays in its session.
        if let Some(child) = self.child().filter(|child| child.path.is_some()) {
            child.reservation.keep();
        }
        false
    }

    /// A waiter whose future is no longer polled would otherwise come to hold the lock for ever.
    fn expire_later(self: &Arc<Self>) {
        let expiry = self.child().map(|child| {
            let (attempt, lease) = (self.clone(), self.options.ttl.min(max_ttl(&child.client)));
            tokio::spawn(async move {
                tokio::time::sleep(RECHECK + lease).await;
                attempt.remove_for_good().await;
            })
        });
        self.set_expiry(expiry.map(|task| task.abort_handle()));
    }

    fn set_expiry(&self, expiry: Option<AbortHandle>) {
        let earlier = std::mem::replace(&mut *self.expiry.lock(), expiry);
        earlier.iter().for_each(AbortHandle::abort);
    }

    /// Runs one transaction if our child is there. With `needs_id`, it writes to the child and
    /// answers with the write's id, which rises through the whole ensemble whatever the node.
    async fn as_holder(&self, needs_id: bool) -> Result<Option<u64>> {
        let Some(Child {
            client,
            path: Some(path),
            ..
        }) = self.child()
        else {
            return Ok(None);
        };
        let mut writer = client.new_multi_writer();
        match needs_id {
            true => writer.add_set_data(&path, &[], None).map_err(failed)?,
            false => writer.add_check_version(&path, -1).map_err(failed)?,
        }
        match writer.commit().await.map_err(Into::into) {
            Ok(results) => Ok(Some(match results.last() {
                Some(MultiWriteResult::SetData { stat }) => stat.mzxid.unsigned_abs(),
                _ => 0,
            })),
            Err(NoNode | SessionExpired) => Ok(None),
            Err(cause) => Err(failed(cause)),
        }
    }
}

/// A write that changes nothing.
async fn touch(client: &Client, path: &str) -> Result<()> {
    let mut writer = client.new_multi_writer();
    writer.add_check_version(path, -1).map_err(failed)?;
    match writer.commit().await.map_err(Into::into) {
        // A check that fails has been through the leader too.
        Ok(_) | Err(NoNode) => Ok(()),
        Err(cause) => Err(failed(cause)),
    }
}

impl LockHandle for NodeTicket {
    fn try_acquire(self: Arc<Self>, join: bool) -> BackendFuture<'static, AcquireResult> {
        let attempt = self.0.clone();
        attempt.was_asked.store(true, SeqCst);
        Box::pin(thread::run(async move {
            // A deletion that it has sent already runs before the requests of this ask.
            attempt.set_expiry(None);
            let asking = async {
                let _turn = attempt.turn.lock().await;
                if attempt.released.lock().is_some() {
                    return Err(Error::unavailable("the attempt was given up"));
                }
                attempt.acquire(join).await
            };
            let answer = attempt.sessions.in_time(asking).await;
            attempt.expire_later();
            answer
        }))
    }

    fn on_loss(&self, _lease: Weak<dyn LossListener>) {
        self.0.set_expiry(None);
    }

    fn poll_notification(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut watch = self.0.watch.lock();
        ready!(watch.as_mut().map_or(Poll::Pending, |it| it.poll_unpin(cx)));
        *watch = None;
        Poll::Ready(())
    }

    fn max_ttl(&self) -> Duration {
        (self.0.child()).map_or(Duration::MAX, |child| max_ttl(&child.client))
    }

    fn renew(&self, _expiry: Duration) -> BackendFuture<'_, bool> {
        Box::pin(async move { Ok(self.0.as_holder(false).await?.is_some()) })
    }

    fn fence(&self) -> BackendFuture<'_, Option<u64>> {
        Box::pin(self.0.as_holder(true))
    }

    fn release(self: Arc<Self>, _keep: Duration) -> BackendFuture<'static, bool> {
        Box::pin(async move {
            let runtime = thread::runtime()?;
            self.0.set_expiry(None);
            let start = || {
                let removal = runtime.spawn(self.0.clone().remove_for_good());
                removal
                    .map(|was_ours| was_ours.unwrap_or(false))
                    .boxed()
                    .shared()
            };
            let released = self.0.released.lock().get_or_insert_with(start).clone();
            Ok(released.await)
        })
    }

    fn needs_release(&self) -> bool {
        self.0.was_asked.load(SeqCst)
    }
}
