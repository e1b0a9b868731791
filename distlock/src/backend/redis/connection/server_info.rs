//! What a handshake must find out about a server, and what it has found.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::uptime::ServerRun;

/// What each new connection must find out, and what the server must be able to do.
#[derive(Clone, Default)]
pub(crate) struct HandshakeChecks {
    /// The server is a Sentinel, so nothing is checked.
    pub(crate) is_sentinel: bool,
    /// Find out whether the server is a replica.
    pub(crate) role: bool,
    /// Find out whether operations on different keys may share a script call.
    pub(crate) batching: bool,
    /// Find out whether the server has been up for this long.
    pub(crate) restart_grace: Option<Duration>,
    /// The URL has `replicas=N`, which needs `WAIT`.
    pub(crate) needs_wait: bool,
    /// With `scripts=off`, a key that nothing else uses, on which to try out `WATCH`.
    pub(crate) watch_key: Option<Arc<[u8]>>,
}

/// Which published messages a connection can receive.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum PubSubMode {
    /// None, because it did not subscribe or the server denied the subscription.
    #[default]
    Disabled,
    /// Those on ordinary channels.
    Plain,
    /// Those on ordinary channels, and on a cluster's sharded channels.
    Sharded,
    /// Those on ordinary channels, through a second socket, because the server has no RESP3.
    SecondSocket,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum ServerRole {
    /// The role was not checked, or the server does not tell it.
    #[default]
    Unknown,
    /// A primary can become a replica, so the connection repeats this command.
    Primary(RoleCommand),
    Replica,
}

/// A command whose reply shows the server's role.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RoleCommand {
    /// `HELLO` with this RESP version. Without the version, Kvrocks would go back to RESP2.
    Hello(u8),
    Role,
}

/// A proxy that shards keys over several servers, and offers only the commands that name a key.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ShardingProxy {
    Envoy,
    /// It is recognized by closing the connection at a command that it does not know.
    Twemproxy,
}

impl fmt::Display for ShardingProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Envoy => "the proxy Envoy",
            Self::Twemproxy => "twemproxy or a proxy like it",
        })
    }
}

/// What the handshake found out. The connection uses it for its whole life.
#[derive(Clone, Copy, Default)]
pub(crate) struct ServerInfo {
    pub(crate) has_resp3: bool,
    pub(super) pubsub_mode: PubSubMode,
    pub(super) role: ServerRole,
    /// Whether this is known to be one server with every key, and not a proxy or a cluster node.
    pub(super) has_all_keys: bool,
    pub(crate) proxy: Option<ShardingProxy>,
    /// It is false only if the other end has shown that it is a real server.
    pub(crate) may_be_proxy: bool,
    /// This is set only if the URL has `restart_grace=`.
    pub(super) run: Option<ServerRun>,
}

impl ServerInfo {
    pub(crate) fn knows_role(&self) -> bool {
        self.role != ServerRole::Unknown
    }
}
