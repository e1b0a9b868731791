//! One multiplexed connection to one server, which many callers use at once.
//!
//! [`Connection`] is the callers' handle, and one task on their runtime owns the socket. A request
//! moves through this folder in these steps:
//!
//! 1. [`Connection::submit`] puts it in the `request_queue`, and returns a future for its `reply`.
//! 2. The `task` takes all queued requests. The `pipeline` encodes them, with operations for the
//!    same script sharing one call, and the task writes them to the `socket` together. No request
//!    is ever delayed by a timer in order to fill a batch.
//! 3. The task reads each `frame`. The `matcher` checks a reply against what is `expected`, and
//!    sends it to its caller. A published message goes to `notifications`, which wakes a waiter.
//!
//! Before it writes the first request, the task runs the `handshake`. If the server has no
//! RESP3, that opens a second socket for published messages, which the `subscriber` reads.
//!
//! # Invariants
//!
//! - A release or a renewal runs after every acquire that its handle submitted earlier to the same
//!   connection. Between two connections there is no order, and a proxy may use several.
//! - A caller gets the reply to its own request, or a [`SendError`] that tells whether the request
//!   may have run.
//! - A connection is never repaired. At its first failure it fails all of its requests and ends,
//!   and the next request opens a new one.
//!
//! # Why this is not the `redis` crate's `MultiplexedConnection`
//!
//! - It combines the operations of many callers into one script call. That needs the operations
//!   themselves at the moment of writing, and `MultiplexedConnection` sees only finished commands.
//! - It tells a request that was never written from one that may have run, even if the caller has
//!   gone. A release depends on that to know whether an acquire can still arrive after it.
//! - It keeps subscriptions, hand-off notifications and replies in one order. A subscription is
//!   written ahead of the acquire that needs it, and when the connection ends, every waiter is
//!   woken.
//!
//! The `redis` crate still parses the replies and encodes the plain commands.

mod channel_waiters;
mod connector;
mod errors;
mod expected;
mod frame;
mod handshake;
mod hello;
mod matcher;
mod notifications;
mod pipeline;
mod reply;
mod request;
mod request_queue;
mod requirements;
mod server_info;
mod signal;
mod socket;
mod subscriber;
mod subscriptions;
mod task;
mod uptime;

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::Handle;

pub(super) use self::channel_waiters::ChannelWaiters;
pub(super) use self::errors::{command_error, first_server_error};
use self::matcher::Event;
pub(super) use self::notifications::Notifications;
pub(super) use self::pipeline::Replication;
use self::reply::{ReplyFuture, ReplySender};
pub(super) use self::reply::{SendError, SendResult, Withheld};
use self::request::Request;
pub(super) use self::request::{Access, Payload, SendFlags};
use self::request_queue::RequestQueue;
pub(super) use self::server_info::{HandshakeChecks, PubSubMode, ServerInfo};
use self::uptime::ServerRun;
use super::config::{ConnectOptions, Endpoint};
use crate::types::error::Error;

/// Tells the connections of this process apart. The first one has the id 1.
pub(super) type ConnectionId = u32;

/// What all connections to one server share.
pub(super) struct ConnectTarget {
    pub(super) endpoint: Endpoint,
    pub(super) options: ConnectOptions,
    pub(super) checks: HandshakeChecks,
    /// Whether the server has ever replied to `HELLO`. Any handshake may set it, and none clears
    /// it.
    pub(super) answers_hello: AtomicBool,
    /// What the last handshake found. No grant depends on it, so it needs no ordering.
    pub(super) may_be_proxy: AtomicBool,
    pub(super) notifications: Arc<Notifications>,
    /// Whether the last handshake failed or the last connection timed out, with no reply since. It
    /// only decides which servers are worth waiting for, so it needs no ordering.
    pub(super) is_failing: AtomicBool,
}

impl ConnectTarget {
    pub(super) fn is_failing(&self) -> bool {
        self.is_failing.load(Ordering::Relaxed)
    }
}

/// The callers' handle on a connection. Once it is dropped, the task finishes the requests that it
/// has and then closes the socket.
pub(super) struct Connection {
    shared: Arc<Shared>,
    /// A transaction holds this from `WATCH` to `EXEC`, because a watch belongs to the whole
    /// connection.
    pub(super) transaction_lock: tokio::sync::Mutex<()>,
}

/// What the handle and the task share. Each field that changes has its own synchronization, and
/// no two of them are locked together.
struct Shared {
    id: ConnectionId,
    requests: RequestQueue,
    target: Arc<ConnectTarget>,
    /// The channel that the handshake subscribes to.
    channel: Option<Vec<u8>>,
    /// It is `None` until the handshake has ended. Only the task writes it.
    pubsub_mode: Mutex<Option<PubSubMode>>,
    /// The task sets this after the handshake, and before any reply.
    server_info: OnceLock<ServerInfo>,
    /// Since when the task has been waiting for the handshake or for the next reply. It is `None`
    /// while no reply is due. Only the task writes it.
    waiting_since: Mutex<Option<Instant>>,
}

impl Connection {
    /// Spawns the connection's task on `runtime`. Requests may be submitted at once.
    pub(super) fn open(
        runtime: &Handle,
        target: &Arc<ConnectTarget>,
        channel: Option<Vec<u8>>,
        replication: Option<Replication>,
    ) -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(1);
        let shared = Arc::new(Shared {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            requests: RequestQueue::default(),
            target: target.clone(),
            channel,
            pubsub_mode: Mutex::new(None),
            server_info: OnceLock::new(),
            waiting_since: Mutex::new(Some(Instant::now())),
        });
        task::spawn(runtime, shared.clone(), replication);
        Self {
            shared,
            transaction_lock: Default::default(),
        }
    }

    pub(super) fn id(&self) -> ConnectionId {
        self.shared.id
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        &self.shared.target.endpoint
    }

    /// The channel on which this connection receives notifications. During the handshake, this
    /// assumes that the subscription will succeed, unless the last one did not.
    pub(super) fn channel(&self) -> Option<&[u8]> {
        let is_subscribed = || match self.pubsub_mode() {
            Some(mode) => mode != PubSubMode::Disabled,
            None => self.shared.target.notifications.are_available(),
        };
        self.shared.channel.as_deref().filter(|_| is_subscribed())
    }

    /// Returns `None` until the handshake has ended.
    pub(super) fn pubsub_mode(&self) -> Option<PubSubMode> {
        *self.shared.pubsub_mode.lock()
    }

    /// Returns `None` until the handshake has ended, and always without `restart_grace=`.
    pub(super) fn server_run(&self) -> Option<&ServerRun> {
        self.server_info()?.run.as_ref()
    }

    /// Returns `None` until the handshake has ended.
    pub(super) fn server_info(&self) -> Option<&ServerInfo> {
        self.shared.server_info.get()
    }

    /// During the handshake, this is what the previous one found.
    pub(super) fn may_be_proxy(&self) -> bool {
        self.shared.target.may_be_proxy.load(Ordering::Relaxed)
    }

    /// Whether the commands that got `reply` may still reach the server, although they have failed.
    pub(super) fn may_still_run(&self, reply: &redis::Value) -> bool {
        self.may_be_proxy() && errors::may_still_run(reply)
    }

    pub(super) fn is_closed(&self) -> bool {
        self.shared.requests.is_closed()
    }

    /// Whether the connection has been waiting for the server for longer than `stall_timeout`.
    pub(super) fn is_stalled_for(&self, stall_timeout: Duration) -> bool {
        let since = *self.shared.waiting_since.lock();
        since.is_some_and(|since| since.elapsed() > stall_timeout)
    }

    /// Subscribes to `channel` ahead of the next request. The subscription ends about two seconds
    /// after `duration`, unless this is called again.
    pub(super) fn subscribe(&self, channel: &Arc<[u8]>, duration: Duration) {
        let payload = Payload::Subscribe(channel.clone(), duration);
        drop(self.submit(payload, SendFlags::default()));
    }

    /// Queues a request. It is sent even if the future is dropped, except that an acquire operation
    /// is skipped if its future is dropped before it is written.
    ///
    /// The caller is woken within the request timeout, whether or not there is a reply by then.
    pub(super) fn submit(&self, payload: Payload, flags: SendFlags) -> ReplyFuture {
        let (reply, future) = ReplySender::new();
        let request = Request {
            payload,
            flags,
            reply,
        };
        if let Some(request) = self.shared.requests.push(request) {
            request.fail_unwritten(SendError::Disconnected(self.shared.closed_error()));
        }
        future
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.shared.requests.finish();
    }
}

impl Shared {
    fn set_pubsub_mode(&self, mode: PubSubMode) {
        *self.pubsub_mode.lock() = Some(mode);
        if self.channel.is_some() {
            (self.target.notifications).set_available(mode != PubSubMode::Disabled);
        }
    }

    /// Wakes the waiters that `event` concerns.
    fn notify_waiters(&self, event: Event) {
        let notifications = &self.target.notifications;
        match event {
            Event::Message { channel, payload } => notifications.deliver(&channel, &payload),
            // The waiters try again, see that no notification will come, and begin to poll.
            Event::SubscriptionDenied => {
                self.set_pubsub_mode(PubSubMode::Disabled);
                notifications.notify_all();
            }
            // A slot has moved, so its waiters must subscribe on its new node.
            Event::SubscriptionEnded => notifications.notify_all(),
            Event::Replied(_) | Event::Ignored => {}
        }
    }

    fn closed_error(&self) -> Error {
        let endpoint = &self.target.endpoint;
        Error::unavailable(format!("the connection to Redis at {endpoint} closed"))
    }

    fn timeout_error(&self) -> Error {
        let (endpoint, timeout) = (&self.target.endpoint, self.target.options.timeout);
        Error::timed_out(&format!("Redis at {endpoint}"), timeout)
    }
}
