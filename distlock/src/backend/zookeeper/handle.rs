//! Acquires, renews and releases one key, through an ephemeral sequential child of its lock node.
//!
//! # Algorithm
//!
//! 1. The first `try_acquire` creates the child and reads the queue. A later one finds the same
//!    child in the queue, or creates a new one if that has gone. A reader or a permit holder that
//!    joins a long queue mostly need not read it, as `counter.rs` explains.
//! 2. If the child is among the holders, the key is granted.
//! 3. Otherwise a waiter sets a watch on what is in its way, and tries again when that fires. A
//!    caller that will not wait deletes the child.
//!
//! A renewal checks that the child still exists, and a release deletes it.
//!
//! # Invariants
//!
//! - A lease counts from the time at which we sent a write. A read proves nothing, because a server
//!   that is cut off from the leader still answers reads while the leader expires the session.
//! - A lease is at most two thirds of the session's timeout, so it ends before the session expires.
//! - A handle has at most one child in a live session. The child's unique name is recorded before
//!   its creation is sent, so that it can be found and deleted even if the reply is lost.
//! - Acquires and deletions run on the background thread, one at a time, and go on if their caller
//!   is dropped. No acquire starts after the release.
//! - A child does not expire while its session lives. So a timer deletes a child for which neither
//!   another `try_acquire` nor a lease follows.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::task::AbortHandle;
use zookeeper_client::Error::{NoNode, SessionExpired};
use zookeeper_client::{Client, MultiWriteResult};

use super::counter::Counter;
use super::lock_node::LockNode;
use super::queue::{Entry, Queue, child_name_prefix};
use super::sessions::{Reservation, Sessions, store_error};
use crate::backend::{AcquireResult, BackendFuture, LockHandle, LossListener, Validity};
use crate::runtime::backoff::backoff;
use crate::runtime::thread;
use crate::types::error::{Error, Result};
use crate::types::options::LockOptions;

/// How often a waiter tries again if its watch does not fire. Watches are not lost, so this only
/// lets the waiter notice an outage, and shows the cleanup timer that it is still being polled.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// The longest pause between two tries at deleting a child, before jitter.
const MAX_DELETE_PAUSE: Duration = Duration::from_millis(250);

/// The version number that matches every version of a node.
const ANY_VERSION: i32 = -1;

/// Only `operation_lock` is held across an await. Each other mutex protects just its own field.
pub(super) struct ZooKeeperHandle {
    sessions: Arc<Sessions>,
    node: LockNode,
    /// It is `None` if the mode allows only one holder.
    counter: Option<Arc<Counter>>,
    options: LockOptions,
    /// Is held for the whole of an acquire or a deletion, so that neither overtakes the other.
    operation_lock: tokio::sync::Mutex<()>,
    /// Our child, if the server may have one. It is changed only while `operation_lock` is held.
    child: Mutex<Option<Child>>,
    /// Whether `try_acquire` has been called. It is set before the acquire is spawned, so that
    /// `needs_release` cannot miss an acquire that has not yet recorded its child.
    has_tried: AtomicBool,
    /// The time before which the holder's session cannot time out. It is `None` until the grant.
    session_valid_until: Mutex<Option<Instant>>,
    /// The watch that the last refused acquire set, until it fires.
    watch: Mutex<Option<BoxFuture<'static, ()>>>,
    /// The task that deletes the child unless another acquire or a lease comes first.
    cleanup_timer: Mutex<Option<AbortHandle>>,
    /// Is set by the first release, and gives each release the same result: whether the child was
    /// still there. No acquire may start once it is set.
    release: Mutex<Option<Shared<BackendFuture<'static, bool>>>>,
}

/// A child whose creation has been sent, or is about to be.
#[derive(Clone)]
struct Child {
    /// The session that owns the child.
    reservation: Arc<Reservation>,
    /// The child's name without its sequence number. No other child's name begins with it.
    name_prefix: String,
    /// The whole path, once the child has been seen in the queue.
    path: Option<String>,
}

impl Child {
    fn client(&self) -> &Client {
        self.reservation.client()
    }

    fn has_live_session(&self) -> bool {
        !self.client().state().is_terminated()
    }

    /// The longest lease that ends before the session can expire. The leader learns that a session
    /// is alive from its server's heartbeats, which may be a third of the timeout behind.
    fn max_ttl(&self) -> Duration {
        self.client().session_timeout() * 2 / 3
    }
}

/// Where a child is in the queue.
struct Place {
    entry: Entry,
    /// The queue and the child's position in it, or `None` if the child holds the key.
    waits_in: Option<(Arc<Queue>, usize)>,
}

impl Place {
    fn new(entry: Entry, queue: Arc<Queue>, position: usize) -> Self {
        let waits_in = (!queue.is_holder(position)).then_some((queue, position));
        Self { entry, waits_in }
    }
}

/// The two transactions that a holder runs on its child. Both fail if the child has gone.
enum HolderRequest {
    /// Changes nothing, but goes through the leader as a write does.
    Check,
    /// Writes to the child, to get a transaction id.
    Write,
}

impl ZooKeeperHandle {
    pub(super) fn new(
        sessions: Arc<Sessions>,
        node: LockNode,
        counter: Option<Arc<Counter>>,
        options: &LockOptions,
    ) -> Self {
        Self {
            sessions,
            node,
            counter,
            options: *options,
            operation_lock: Default::default(),
            child: Mutex::default(),
            has_tried: AtomicBool::new(false),
            session_valid_until: Mutex::default(),
            watch: Mutex::default(),
            cleanup_timer: Mutex::default(),
            release: Mutex::default(),
        }
    }

    fn child(&self) -> Option<Child> {
        self.child.lock().clone()
    }

    fn lease(&self, child: &Child) -> Duration {
        self.options.ttl.min(child.max_ttl())
    }

    /// Records that a write of the holder, which was sent at `sent`, has succeeded.
    fn record_write(&self, child: &Child, sent: Instant) {
        let valid_until = &mut *self.session_valid_until.lock();
        *valid_until = (*valid_until).max(Some(sent + child.max_ttl()));
    }

    /// The result of a deletion during which the session has ended. The client does not say why it
    /// ended, so the time decides: a session that ended before it could time out was taken from us.
    fn result_after_session_end(&self) -> Result<bool> {
        match *self.session_valid_until.lock() {
            Some(valid_until) if Instant::now() > valid_until => {
                Err(Error::unavailable("the ZooKeeper session timed out"))
            }
            _ => Ok(false),
        }
    }

    async fn acquire(&self, enqueue: bool) -> Result<AcquireResult> {
        let _operation = self.operation_lock.lock().await;
        if self.release.lock().is_some() {
            return Err(Error::unavailable("the attempt was given up"));
        }

        let sent = Instant::now();
        let existing = self.find_child().await?;
        let has_waited = existing.is_some();
        let (mut child, place) = match existing {
            Some((child, queue)) => {
                let place = self.place_in(queue, &child)?;
                (child, place)
            }
            None => self.create_child().await?,
        };
        child.path = Some(self.node.child_path(&place.entry.name));
        *self.child.lock() = Some(child.clone());
        if place.entry.has_overflowed() {
            self.delete_child().await?;
            return Err(Error::unavailable(
                "this lock's ZooKeeper sequence has run out; it starts afresh once the lock is free",
            ));
        }

        let Some((queue, position)) = place.waits_in else {
            if has_waited {
                self.node.record_grant_time(child.client());
            }
            self.record_write(&child, sent);
            let lease = self.lease(&child);
            return Ok(AcquireResult::Granted(Validity::Until { sent, lease }));
        };
        let retry = if enqueue {
            let target = queue.watch_target(position);
            let watch = self.node.watch(child.client(), &queue, target).await?;
            *self.watch.lock() = Some(watch);
            RETRY_INTERVAL
        } else {
            self.delete_child().await?;
            Duration::ZERO
        };
        Ok(AcquireResult::Busy {
            holder: queue.first_holder(),
            retry: Some(retry),
        })
    }

    /// Chooses a session, creates a new child in it, and finds its place.
    async fn create_child(&self) -> Result<(Child, Place)> {
        let (sessions, node) = (&self.sessions, &self.node);
        let name_prefix = child_name_prefix(self.options.mode, &sessions.next_owner_token());
        let path_prefix = node.child_path(&name_prefix);
        let child = Child {
            reservation: Arc::new(sessions.reserve(self.options.ttl, &path_prefix).await?),
            name_prefix,
            path: None,
        };
        *self.child.lock() = Some(child.clone());
        if let Some(place) = self.create_counted_child(&child).await? {
            return Ok((child, place));
        }
        let queue = node.create_child(sessions, child.client(), &child.name_prefix);
        let place = self.place_in(queue.await?, &child)?;
        Ok((child, place))
    }

    /// Returns `None`, and has created no child, if the queue is short or the counter cannot be used.
    async fn create_counted_child(&self, child: &Child) -> Result<Option<Place>> {
        let Some(counter) = self.counter.as_ref().filter(|it| it.is_worth_using()) else {
            return Ok(None);
        };
        let (node, client) = (&self.node, child.client());
        let created =
            node.create_counted_child(&self.sessions, client, &child.name_prefix, &counter.path);
        let Some(created) = created.await? else {
            return Ok(None);
        };
        let queue = counter.queue_unless_holder(&created, node.read_queue(client));
        Ok(Some(match queue.await? {
            Some(queue) => {
                let position = queue.position(&created.entry).ok_or_else(child_removed)?;
                Place::new(created.entry, queue, position)
            }
            None => Place {
                entry: created.entry,
                waits_in: None,
            },
        }))
    }

    fn place_in(&self, queue: Queue, child: &Child) -> Result<Place> {
        if let Some(counter) = &self.counter {
            counter.record_queue_length(queue.len());
        }
        let (position, entry) = queue.find(&child.name_prefix).ok_or_else(child_removed)?;
        Ok(Place::new(entry.clone(), Arc::new(queue), position))
    }

    /// Reads the queue again, and returns it if our child is in it.
    async fn find_child(&self) -> Result<Option<(Child, Queue)>> {
        let Some(child) = self.child().filter(Child::has_live_session) else {
            return Ok(None);
        };
        // The read follows a write for two reasons. A lease may start from it, and it must show a
        // child whose creation was sent earlier but whose reply was lost.
        let (written, queue) = tokio::join!(
            empty_write(child.client(), &self.sessions.root),
            self.node.read_queue(child.client())
        );
        let queue = written.and(queue)?;
        let is_queued = queue.find(&child.name_prefix).is_some();
        Ok(is_queued.then_some((child, queue)))
    }

    /// Tries once to delete our child, and returns whether it was there.
    async fn delete_child(&self) -> Result<bool> {
        let Some(child) = self.child() else {
            return Ok(false);
        };
        let path = match &child.path {
            Some(path) => Some(path.clone()),
            None => self.find_child().await?.and_then(|(_, queue)| {
                let (_, entry) = queue.find(&child.name_prefix)?;
                Some(self.node.child_path(&entry.name))
            }),
        };
        let was_there = self.node.delete_child(child.client(), path).await?;
        *self.child.lock() = None;
        Ok(was_there)
    }

    /// Deletes our child, and returns whether it was there. A child has no expiry of its own, so
    /// this retries through an outage for as long as the session lives. It fails if the server
    /// refuses the deletion, or if a holder's session times out first.
    async fn delete_child_with_retry(self: Arc<Self>) -> Result<bool> {
        let _operation = self.operation_lock.lock().await;
        *self.watch.lock() = None;
        let live_child = self.child().filter(Child::has_live_session);
        // A deletion whose reply was lost may have succeeded, and the next one then finds no child.
        let mut may_have_deleted = false;
        let mut pauses = backoff(MAX_DELETE_PAUSE);
        let error = loop {
            match self.delete_child().await {
                Ok(true) => return Ok(true),
                Ok(false) if live_child.as_ref().is_some_and(|it| !it.has_live_session()) => {
                    return self.result_after_session_end();
                }
                Ok(false) => return Ok(may_have_deleted),
                Err(error) if !error.is_transient() => break error,
                Err(_) => may_have_deleted = true,
            }
            tokio::time::sleep(pauses.next().unwrap_or(MAX_DELETE_PAUSE)).await;
        };
        // The server refuses the deletion. A child that was created stays until its session ends,
        // and must count against the session's capacity until then.
        if let Some(child) = self.child().filter(|child| child.path.is_some()) {
            child.reservation.keep_until_session_ends();
        }
        Err(error)
    }

    /// Starts the timer that deletes our child. Without it, a waiter whose future is no longer
    /// polled would reach the front of the queue and then hold the key for ever.
    ///
    /// The delay is longer than a waiter's pause between tries, and longer than a lease that the
    /// last try may have granted.
    fn start_cleanup_timer(self: &Arc<Self>) {
        let timer = self.child().map(|child| {
            let (handle, delay) = (self.clone(), RETRY_INTERVAL + self.lease(&child));
            tokio::spawn(async move {
                tokio::time::sleep(delay).await;
                // If the server refuses this, the handle's release tries again and reports that.
                let _ = handle.delete_child_with_retry().await;
            })
        });
        self.replace_cleanup_timer(timer.map(|task| task.abort_handle()));
    }

    fn cancel_cleanup_timer(&self) {
        self.replace_cleanup_timer(None);
    }

    fn replace_cleanup_timer(&self, timer: Option<AbortHandle>) {
        let previous = std::mem::replace(&mut *self.cleanup_timer.lock(), timer);
        if let Some(previous) = previous {
            previous.abort();
        }
    }

    /// Runs one transaction on our child, and returns `None` if the child or its session has gone.
    /// Otherwise it returns the transaction id of a `Write`, or 0 for a `Check`.
    async fn request_as_holder(&self, request: HolderRequest) -> Result<Option<u64>> {
        let Some(child) = self.child() else {
            return Ok(None);
        };
        let Some(path) = &child.path else {
            return Ok(None);
        };
        let mut transaction = child.client().new_multi_writer();
        match request {
            HolderRequest::Check => transaction.add_check_version(path, ANY_VERSION),
            HolderRequest::Write => transaction.add_set_data(path, &[], None),
        }
        .map_err(store_error)?;
        let sent = Instant::now();
        match transaction.commit().await.map_err(Into::into) {
            Ok(results) => {
                self.record_write(&child, sent);
                Ok(Some(match results.last() {
                    Some(MultiWriteResult::SetData { stat }) => stat.mzxid.unsigned_abs(),
                    _ => 0,
                }))
            }
            Err(NoNode | SessionExpired) => Ok(None),
            Err(cause) => Err(store_error(cause)),
        }
    }
}

fn child_removed() -> Error {
    Error::unavailable("the lock's ZooKeeper node was removed")
}

/// Runs a transaction that changes nothing, but goes through the leader as every write does.
async fn empty_write(client: &Client, path: &str) -> Result<()> {
    let mut transaction = client.new_multi_writer();
    (transaction.add_check_version(path, ANY_VERSION)).map_err(store_error)?;
    match transaction.commit().await.map_err(Into::into) {
        // A check that fails has been through the leader too.
        Ok(_) | Err(NoNode) => Ok(()),
        Err(cause) => Err(store_error(cause)),
    }
}

impl LockHandle for ZooKeeperHandle {
    fn try_acquire(self: Arc<Self>, enqueue: bool) -> BackendFuture<'static, AcquireResult> {
        self.has_tried.store(true, SeqCst);
        Box::pin(thread::run(async move {
            // The timer may have sent its deletion already. The server runs that before the
            // requests of this acquire, which then finds no child and creates a new one.
            self.cancel_cleanup_timer();
            let result = self.sessions.with_timeout(self.acquire(enqueue)).await;
            self.start_cleanup_timer();
            result
        }))
    }

    fn poll_notification(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut watch = self.watch.lock();
        ready!(watch.as_mut().map_or(Poll::Pending, |it| it.poll_unpin(cx)));
        *watch = None;
        Poll::Ready(())
    }

    fn max_ttl(&self) -> Duration {
        self.child().map_or(Duration::MAX, |child| child.max_ttl())
    }

    /// This call shows that a lease has started, so a release will delete the child. The listener
    /// is not used: a loss is found by a renewal, or by the end of the lease.
    fn on_loss(&self, _listener: Weak<dyn LossListener>) {
        self.cancel_cleanup_timer();
    }

    fn renew(&self, _expiry: Duration) -> BackendFuture<'_, bool> {
        let checked = self.request_as_holder(HolderRequest::Check);
        Box::pin(async move { Ok(checked.await?.is_some()) })
    }

    /// The fencing number is the id of a write to our child. Those ids rise through the whole
    /// ensemble, whichever node is written.
    fn fence(&self) -> BackendFuture<'_, Option<u64>> {
        Box::pin(self.request_as_holder(HolderRequest::Write))
    }

    fn release(self: Arc<Self>, _keep: Duration) -> BackendFuture<'static, bool> {
        Box::pin(async move {
            let runtime = thread::runtime()?;
            self.cancel_cleanup_timer();
            let start = || {
                runtime
                    .spawn(self.clone().delete_child_with_retry())
                    .map(|was_there| was_there.unwrap_or(Ok(false)))
                    .boxed()
                    .shared()
            };
            let release = self.release.lock().get_or_insert_with(start).clone();
            release.await
        })
    }

    fn can_retry_release(&self) -> bool {
        let release = self.release.lock();
        release.as_ref().and_then(Shared::peek).is_none()
    }

    fn needs_release(&self) -> bool {
        self.has_tried.load(SeqCst)
    }
}
