//! Logs in, subscribes, and finds out what kind of server is at the other end.
//!
//! It starts with `HELLO 3`, and what happens to that decides the rest:
//!
//! | The server | The handshake |
//! | --- | --- |
//! | accepts it | sends all its other commands in one more round trip. |
//! | replies with an error | speaks RESP2, and tries its other commands one by one, since a proxy may close the connection at any of them. It subscribes on a second socket. |
//! | closes the connection | speaks RESP2, and tries nothing else. This is twemproxy. |
//!
//! `requirements.rs` then refuses a server on which an option of the URL would not be safe.

use std::sync::atomic::Ordering;

use redis::{Cmd, Value, cmd};

use super::ConnectTarget;
use super::connector::{Connector, server_error};
use super::errors::is_denial;
use super::hello::{Hello, shows_replica};
use super::requirements::{self, read_server_run};
use super::server_info::{
    HandshakeChecks, PubSubMode, RoleCommand, ServerInfo, ServerRole, ShardingProxy,
};
use super::socket::Socket;
use crate::runtime::logging;
use crate::types::error::Result;

pub(super) struct Opened {
    pub(super) socket: Socket,
    /// The socket that has subscribed, for [`PubSubMode::SecondSocket`].
    pub(super) second_socket: Option<Socket>,
    pub(super) server_info: ServerInfo,
}

/// Runs the whole handshake, and subscribes to `channel` if the server allows that.
pub(super) async fn open(target: &ConnectTarget, channel: Option<&[u8]>) -> Result<Opened> {
    let connector = Connector::new(&target.endpoint, &target.options).await?;
    let checks = &target.checks;
    if checks.is_sentinel {
        return Ok(Opened::new(connector.log_in().await?));
    }
    let (socket, reply) = say_hello(&connector, target).await?;
    let mut opened = Opened::new(socket);
    let subscribe = channel.map(|channel| cmd("SUBSCRIBE").arg(channel).clone());
    let handshake = Handshake {
        connector: &connector,
        checks,
        subscribe,
    };
    match reply.as_ref().map(Hello::parse) {
        Some(Some(hello)) => handshake.with_resp3(&mut opened, &hello).await?,
        Some(None) => handshake.with_resp2(&mut opened).await?,
        None => handshake.with_proxy(&mut opened, ShardingProxy::Twemproxy)?,
    }
    if let Some(key) = &checks.watch_key {
        let may_be_proxy = opened.server_info.may_be_proxy;
        requirements::check_watch(&connector, &mut opened.socket, key, may_be_proxy).await?;
    }
    target.options.login.accepted();
    Ok(opened)
}

/// Logs in, and returns the reply to `HELLO 3`, or `None` if the server closes the connection at that.
///
/// A real server can also close it at any time, and must not be taken for a proxy then, or its role would
/// go unchecked. So that must happen twice in a row, on a server that has never replied to `HELLO`.
async fn say_hello(
    connector: &Connector<'_>,
    target: &ConnectTarget,
) -> Result<(Socket, Option<Value>)> {
    let hello = cmd("HELLO").arg(3).clone();
    let (socket, reply) = match connector.greet(&hello).await? {
        Ok((socket, reply)) => (socket, Some(reply)),
        Err(error) if target.answers_hello.load(Ordering::Relaxed) => return Err(error),
        Err(_) => {
            let mut socket = connector.log_in().await?;
            let reply = connector.try_command(&mut socket, &hello).await?;
            (socket, reply)
        }
    };
    (target.answers_hello).fetch_or(reply.is_some(), Ordering::Relaxed);
    Ok((socket, reply))
}

impl Opened {
    fn new(socket: Socket) -> Self {
        Self {
            socket,
            second_socket: None,
            server_info: ServerInfo::default(),
        }
    }
}

struct Handshake<'a> {
    connector: &'a Connector<'a>,
    checks: &'a HandshakeChecks,
    /// The command that subscribes to the connection's own channel, if it has one.
    subscribe: Option<Cmd>,
}

impl Handshake<'_> {
    async fn with_resp3(&self, opened: &mut Opened, hello: &Hello) -> Result<()> {
        opened.server_info.has_resp3 = true;
        if hello.is_envoy() {
            return self.with_proxy(opened, ShardingProxy::Envoy);
        }
        let commands = [
            self.select(),
            self.subscribe.clone(),
            (self.checks.batching && hello.is_standalone_server()).then(script_without_keys),
            self.checks.restart_grace.map(|_| info_command()),
        ];
        let sent = Vec::from_iter(commands.iter().flatten().cloned());
        let replies = self.connector.send(&mut opened.socket, &sent).await?;
        let mut replies = replies.into_iter();
        let [select, subscription, script, info] =
            commands.map(|sent| sent.and_then(|_| replies.next()));
        (self.connector).check_login(&select.unwrap_or_default())?;

        let found = &mut opened.server_info;
        if is_subscribed(subscription) {
            found.pubsub_mode = match hello.has_shard_channels() {
                true => PubSubMode::Sharded,
                false => PubSubMode::Plain,
            };
        }
        self.record(found, Some(hello), script, info)?;
        found.role = self.role(Some(hello.is_replica), RoleCommand::Hello(3));
        Ok(())
    }

    async fn with_resp2(&self, opened: &mut Opened) -> Result<()> {
        let (connector, socket) = (self.connector, &mut opened.socket);
        // A server without `HELLO` has not yet had a command for which it needs a login.
        for reply in connector.send(socket, &[cmd("PING")]).await? {
            connector.check_login(&reply)?;
        }
        let script = connector
            .try_command(socket, &script_without_keys())
            .await?;
        // Envoy refuses this by itself, and unlike a server it puts no `ERR` before the message.
        if (script.as_ref().and_then(server_error)).is_some_and(|it| it.code() == "wrong") {
            return self.with_proxy(opened, ShardingProxy::Envoy);
        }
        let hello = connector.try_command(socket, cmd("HELLO").arg(2)).await?;
        let hello = hello.as_ref().and_then(Hello::parse);
        let role = match &hello {
            Some(hello) => self.role(Some(hello.is_replica), RoleCommand::Hello(2)),
            None if self.checks.role => {
                let reply = connector.try_command(socket, &cmd("ROLE")).await?;
                self.role(reply.as_ref().and_then(shows_replica), RoleCommand::Role)
            }
            None => ServerRole::Unknown,
        };
        let info = connector.try_command(socket, &info_command()).await?;
        // Nothing may replace the socket after this.
        for reply in connector.send(socket, self.select().as_slice()).await? {
            connector.check_login(&reply)?;
        }

        let found = &mut opened.server_info;
        if let Some(subscribe) = &self.subscribe {
            requirements::check_version(connector.endpoint, info.as_ref())?;
            let mut socket = connector.log_in().await?;
            if is_subscribed(connector.try_command(&mut socket, subscribe).await?) {
                found.pubsub_mode = PubSubMode::SecondSocket;
                opened.second_socket = Some(socket);
            }
        }
        found.role = role;
        self.record(found, hello.as_ref(), script, info)
    }

    /// These proxies have no pub/sub, and show nothing about the server that has a given key.
    fn with_proxy(&self, opened: &mut Opened, proxy: ShardingProxy) -> Result<()> {
        opened.server_info.proxy = Some(proxy);
        opened.server_info.may_be_proxy = true;
        requirements::check_proxy(self.connector, self.checks, proxy)
    }

    /// Records what the replies to `HELLO`, to [`script_without_keys`] and to `INFO` show.
    ///
    /// A proxy may forward `HELLO` to one of its shards, and so look like a single server. But it routes a
    /// script by its first key, so a script without keys succeeds only on a real server.
    fn record(
        &self,
        found: &mut ServerInfo,
        hello: Option<&Hello>,
        script: Option<Value>,
        info: Option<Value>,
    ) -> Result<()> {
        let is_script_refused =
            (script.as_ref().and_then(server_error)).is_some_and(|it| !is_denial(it));
        let ran_script = script.map(|reply| reply == Value::Int(1));
        found.may_be_proxy = !hello.is_some_and(Hello::is_server) || ran_script == Some(false);
        found.has_all_keys = self.checks.batching
            && hello.is_some_and(Hello::is_standalone_server)
            && ran_script == Some(true);
        let is_proxy = is_script_refused || hello.is_some_and(|hello| !hello.is_server());
        let (endpoint, info) = (self.connector.endpoint, info.unwrap_or_default());
        let read_run = |grace| read_server_run(endpoint, &info, grace, is_proxy);
        found.run = self.checks.restart_grace.map(read_run).transpose()?;
        Ok(())
    }

    fn role(&self, is_replica: Option<bool>, command: RoleCommand) -> ServerRole {
        match is_replica.filter(|_| self.checks.role) {
            Some(true) => ServerRole::Replica,
            Some(false) => ServerRole::Primary(command),
            None => ServerRole::Unknown,
        }
    }

    fn select(&self) -> Option<Cmd> {
        let database = self.connector.options.database;
        (database != 0).then(|| cmd("SELECT").arg(database).clone())
    }
}

fn script_without_keys() -> Cmd {
    cmd("EVAL").arg("return 1").arg(0).clone()
}

fn info_command() -> Cmd {
    cmd("INFO").arg("server").clone()
}

/// Whether `reply` confirms a subscription.
fn is_subscribed(reply: Option<Value>) -> bool {
    if let Some(Value::ServerError(refusal)) = reply {
        logging::emit(move || tracing::debug!(%refusal, "cannot subscribe, so waiters will poll"));
        return false;
    }
    reply == Some(Value::Okay)
}
