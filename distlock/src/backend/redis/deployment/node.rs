//! One server, and its connections: one for each tokio runtime and [`ConnectionRole`] in use.
//!
//! A connection makes progress only while the runtime that drives it runs. If runtimes shared one,
//! it would stall whenever its own runtime was idle, and each request would cost a thread switch.
//!
//! A connection is opened on first use, and replaced on the first use after it has closed or
//! stalled. One that was replaced stays open until its pending requests have finished, so two
//! requests of one handle can be in flight on different connections and arrive in either order.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::RwLock;
use redis::{Cmd, InfoDict, Value, cmd, from_redis_value_ref};
use tokio::runtime::{Handle, Id};

use crate::backend::redis::config::{ConnectOptions, Endpoint};
use crate::backend::redis::connection::{
    ConnectTarget, Connection, HandshakeChecks, Notifications, Payload, Replication, SendError,
    SendFlags, ServerInfo, command_error, first_server_error,
};
use crate::types::error::{Error, Result};

/// Which of a runtime's two connections to a server carries a request.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ConnectionRole {
    /// The connection for ordinary requests and for notifications.
    Shared,
    /// The connection for `WAIT`, which blocks the requests behind it, and for `WATCH`, whose state
    /// belongs to the whole connection.
    Blocking,
}

/// Makes nodes, and holds the settings that all nodes of a deployment have in common.
#[derive(Clone)]
pub(crate) struct NodeFactory {
    pub(crate) options: ConnectOptions,
    pub(crate) checks: HandshakeChecks,
    pub(crate) notifications: Arc<Notifications>,
    /// The start of the channel name of each shared connection. It is `None` if the backend uses
    /// no notifications.
    pub(crate) channel: Option<String>,
    pub(crate) replication: Option<Replication>,
}

impl NodeFactory {
    /// Makes a node, which does not connect until it is used.
    pub(crate) fn node(&self, endpoint: Endpoint) -> Arc<Node> {
        Arc::new(Node {
            target: Arc::new(ConnectTarget {
                endpoint,
                options: self.options.clone(),
                checks: self.checks.clone(),
                answers_hello: AtomicBool::new(false),
                may_be_proxy: AtomicBool::new(false),
                notifications: self.notifications.clone(),
                is_failing: AtomicBool::new(false),
            }),
            channel: self.channel.clone(),
            replication: self.replication,
            connections: RwLock::default(),
        })
    }
}

/// One Redis server or Sentinel.
pub(crate) struct Node {
    pub(crate) target: Arc<ConnectTarget>,
    channel: Option<String>,
    replication: Option<Replication>,
    /// The current connections, at most one for each key. The lock is never held across an await.
    connections: RwLock<Vec<(ConnectionKey, Arc<Connection>)>>,
}

/// The runtime that drives a connection, and the connection's role.
type ConnectionKey = (Id, ConnectionRole);

impl Node {
    /// Sends `commands` once and returns their replies. It fails if any reply is an error.
    pub(crate) async fn query(&self, commands: Vec<Cmd>) -> Result<Vec<Value>> {
        query(&*self.connection(ConnectionRole::Shared, None)?, commands).await
    }

    /// Checks that the server answers, and returns what the handshake found out about it.
    pub(crate) async fn ping(&self) -> Result<ServerInfo> {
        let connection = self.connection(ConnectionRole::Shared, None)?;
        query(&connection, vec![cmd("PING")]).await?;
        Ok(connection.server_info().copied().unwrap_or_default())
    }

    /// Whether this node's shared connections try to subscribe to a channel.
    pub(crate) fn subscribes(&self) -> bool {
        self.channel.is_some()
    }

    /// Requests one section of `INFO`, or with `None` the default sections. A sharding proxy must not
    /// be asked, because twemproxy would close the connection.
    pub(crate) async fn info(&self, section: Option<&str>) -> Result<InfoDict> {
        let reply = self.query(vec![cmd("INFO").arg(section).clone()]).await?;
        let info = reply.first().and_then(|it| from_redis_value_ref(it).ok());
        Ok(info.unwrap_or_else(|| InfoDict::new("")))
    }

    /// Makes later requests use a new connection in place of this one.
    pub(super) fn discard(&self, connection: &Arc<Connection>) {
        self.connections
            .write()
            .retain(|(_, known)| !Arc::ptr_eq(known, connection));
    }

    /// Whether any open connection has been waiting for a reply for longer than `stall_timeout`.
    pub(crate) fn is_stalled_for(&self, stall_timeout: Duration) -> bool {
        let connections = self.connections.read();
        connections.iter().any(|(_, connection)| {
            !connection.is_closed() && connection.is_stalled_for(stall_timeout)
        })
    }

    /// The current runtime's connection for `role`. With a `stall_timeout`, a connection that has
    /// been waiting for a reply for longer than that is replaced.
    pub(crate) fn connection(
        &self,
        role: ConnectionRole,
        stall_timeout: Option<Duration>,
    ) -> Result<Arc<Connection>> {
        let runtime = Handle::try_current()
            .map_err(|cause| Error::config("distlock needs a tokio runtime").with_source(cause))?;
        let key = (runtime.id(), role);
        let find = |connections: &[(ConnectionKey, Arc<Connection>)]| {
            let (_, connection) = connections.iter().find(|(known, _)| *known == key)?;
            let is_stalled =
                stall_timeout.is_some_and(|stall_timeout| connection.is_stalled_for(stall_timeout));
            (!connection.is_closed() && !is_stalled).then(|| connection.clone())
        };
        if let Some(connection) = find(&self.connections.read()) {
            return Ok(connection);
        }
        let mut connections = self.connections.write();
        // Another thread may have opened one since the read lock was released.
        if let Some(connection) = find(&connections) {
            return Ok(connection);
        }
        // The channel is named after the runtime and not after the connection. A waiter's queue
        // entry names the channel, so the waiter keeps its place when the connection is replaced.
        let channel = self
            .channel
            .as_ref()
            .filter(|_| role == ConnectionRole::Shared);
        let channel = channel.map(|start| format!("{start}:{}", runtime.id()).into_bytes());
        let replication = self
            .replication
            .filter(|_| role == ConnectionRole::Blocking);
        let connection = Arc::new(Connection::open(
            &runtime,
            &self.target,
            channel,
            replication,
        ));
        connections.retain(|(known, connection)| *known != key && !connection.is_closed());
        connections.push((key, connection.clone()));
        Ok(connection)
    }
}

async fn query(connection: &Connection, commands: Vec<Cmd>) -> Result<Vec<Value>> {
    let replies = connection.submit(Payload::Commands(commands), SendFlags::default());
    let replies = replies.await.map_err(SendError::into_error)?;
    match first_server_error(&replies) {
        Some(server_error) => Err(command_error(connection.endpoint(), server_error)),
        None => Ok(replies.into_sequence().unwrap_or_default()),
    }
}
