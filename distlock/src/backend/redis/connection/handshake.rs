//! Opens a socket, logs in, subscribes, and finds out what kind of server is at the other end.
//!
//! What it finds is returned as a [`ServerInfo`], which the connection uses for its whole life.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use redis::{Cmd, InfoDict, Value, cmd, from_redis_value_ref};

use super::errors::{command_error, is_temporary, login_error};
use super::hello::Hello;
use super::socket::Socket;
use super::uptime::ServerRun;
use crate::backend::redis::config::{ConnectOptions, Endpoint};
use crate::runtime::logging;
use crate::types::credentials::Credentials;
use crate::types::error::{Error, ErrorKind, Result};

/// What each new connection must find out. A connection to a Sentinel checks nothing.
#[derive(Clone, Copy, Default)]
pub(crate) struct HandshakeChecks {
    /// Find out whether the server is a replica.
    pub(crate) role: bool,
    /// Find out whether operations on different keys may share a script call.
    pub(crate) batching: bool,
    /// Find out whether the server has been up for this long.
    pub(crate) restart_grace: Option<Duration>,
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
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum ServerRole {
    /// The role was not checked, or the server does not support `HELLO`.
    #[default]
    Unknown,
    /// A primary can become a replica, so the connection repeats `HELLO` with this RESP version.
    Primary {
        protocol: u8,
    },
    Replica,
}

/// What the handshake found out.
#[derive(Clone, Copy, Default)]
pub(super) struct ServerInfo {
    pub(super) pubsub_mode: PubSubMode,
    pub(super) role: ServerRole,
    /// Whether this is known to be one server with every key, and not a proxy or a cluster node.
    pub(super) has_all_keys: bool,
    /// This is set only if the URL has `restart_grace=`.
    pub(super) run: Option<ServerRun>,
}

/// Runs the whole handshake, and subscribes to `channel` if the server allows that.
///
/// `has_hello` remembers, from one connection to the next, that this server supports `HELLO`.
pub(super) async fn open(
    endpoint: &Endpoint,
    options: &ConnectOptions,
    checks: HandshakeChecks,
    has_hello: &AtomicBool,
    channel: Option<&[u8]>,
) -> Result<(Socket, ServerInfo)> {
    // Only RESP3 carries messages and replies on one connection.
    let protocol = if channel.is_some() { 3 } else { 2 };
    let (mut socket, hello) = match channel {
        Some(_) => log_in(endpoint, options, cmd("HELLO").arg(3)).await?,
        None if checks.role => log_in_with_resp2(endpoint, options, has_hello).await?,
        None => log_in(endpoint, options, &cmd("PING")).await?,
    };
    has_hello.fetch_or(hello.is_some(), Ordering::Relaxed);
    let hello_says = |test: fn(&Hello) -> bool| hello.as_ref().is_some_and(test);

    // A proxy may forward `HELLO` to one of its shards, and so look like a single server. But it
    // routes a script by its first key, so a script without keys succeeds only on a real server.
    let tries_script = checks.batching && hello_says(Hello::is_standalone_server);
    let commands = [
        channel.map(|channel| cmd("SUBSCRIBE").arg(channel).clone()),
        tries_script.then(|| cmd("EVAL").arg("return 1").arg(0).clone()),
        (checks.restart_grace).map(|_| cmd("INFO").arg("server").clone()),
    ];
    let sent = Vec::from_iter(commands.iter().flatten().cloned());
    let replies = socket.round_trip(&sent).await;
    let replies = replies.map_err(|cause| connect_error(endpoint, cause))?;
    fail_if_temporary(endpoint, &replies)?;
    let mut replies = replies.into_iter();
    let [subscription, script, info] = commands.map(|sent| sent.and_then(|_| replies.next()));

    let pubsub_mode = match subscription {
        Some(Value::ServerError(server_error)) => {
            logging::emit(move || {
                tracing::debug!(refusal = %server_error, "cannot subscribe, so waiters will poll");
            });
            PubSubMode::Disabled
        }
        Some(_) if hello_says(Hello::has_shard_channels) => PubSubMode::Sharded,
        Some(_) => PubSubMode::Plain,
        None => PubSubMode::Disabled,
    };
    let role = match hello.as_ref().filter(|_| checks.role) {
        Some(hello) if hello.is_replica => ServerRole::Replica,
        Some(_) => ServerRole::Primary { protocol },
        None => ServerRole::Unknown,
    };
    let is_proxy = hello_says(|hello| !hello.is_server());
    let run = (checks.restart_grace.zip(info))
        .map(|(grace, info)| read_server_run(endpoint, &info, grace, is_proxy));
    let server_info = ServerInfo {
        pubsub_mode,
        role,
        has_all_keys: script == Some(Value::Int(1)),
        run: run.transpose()?,
    };
    Ok((socket, server_info))
}

/// Connects and logs in. `greeting` is `HELLO`, or a `PING` that only shows that a server is there.
async fn log_in(
    endpoint: &Endpoint,
    options: &ConnectOptions,
    greeting: &Cmd,
) -> Result<(Socket, Option<Hello>)> {
    let credentials = options.login.credentials().await?;
    let socket = Socket::connect(endpoint, options).await;
    let mut socket = socket.map_err(|cause| connect_error(endpoint, cause))?;
    let commands = login_commands(options, &credentials, greeting);
    let replies = socket.round_trip(&commands).await;
    let replies = replies.map_err(|cause| connect_error(endpoint, cause))?;
    fail_on_login_error(endpoint, &credentials, &replies)?;
    Ok((socket, replies.last().and_then(Hello::parse)))
}

/// Logs in to a server that may not support `HELLO`, and requests its role if it does.
///
/// twemproxy closes the connection when it receives `HELLO`. A real server can also close it at any
/// time, and without `HELLO` a replica cannot be told from a primary. So `HELLO` is left out only
/// if the connection closes at that point twice in a row, and the server has never replied to it.
async fn log_in_with_resp2(
    endpoint: &Endpoint,
    options: &ConnectOptions,
    has_hello: &AtomicBool,
) -> Result<(Socket, Option<Hello>)> {
    for _ in 0..2 {
        let (mut socket, _) = log_in(endpoint, options, &cmd("PING")).await?;
        match socket.round_trip(&[cmd("HELLO").arg(2).clone()]).await {
            Ok(replies) => {
                fail_if_temporary(endpoint, &replies)?;
                return Ok((socket, replies.first().and_then(Hello::parse)));
            }
            Err(cause) if has_hello.load(Ordering::Relaxed) => {
                return Err(connect_error(endpoint, cause));
            }
            Err(_) => {}
        }
    }
    log_in(endpoint, options, &cmd("PING")).await
}

fn login_commands(options: &ConnectOptions, credentials: &Credentials, greeting: &Cmd) -> Vec<Cmd> {
    let mut commands = Vec::new();
    if credentials.user.is_some() || credentials.password.is_some() {
        let password = credentials.password.as_deref().unwrap_or_default();
        commands.push(cmd("AUTH").arg(&credentials.user).arg(password).clone());
    }
    if options.database != 0 {
        commands.push(cmd("SELECT").arg(options.database).clone());
    }
    commands.push(greeting.clone());
    commands
}

/// Reads the reply to `INFO server`, or explains why `restart_grace=` cannot work on this server.
fn read_server_run(
    endpoint: &Endpoint,
    info: &Value,
    grace: Duration,
    is_proxy: bool,
) -> Result<ServerRun> {
    let needs = |what| Error::config(format!("restart_grace needs {what} of Redis at {endpoint}"));
    match info {
        // A server can restart behind a proxy while the connection to the proxy stays open.
        _ if is_proxy => Err(needs(
            "a connection to the server, in place of the proxy in front",
        )),
        Value::ServerError(server_error) => {
            Err(needs("the command INFO").with_source(command_error(endpoint, server_error)))
        }
        _ => (from_redis_value_ref::<InfoDict>(info).ok())
            .and_then(|info| ServerRun::from_info(&info, grace))
            .ok_or_else(|| needs("uptime_in_seconds in the INFO")),
    }
}

fn connect_error(endpoint: &Endpoint, cause: io::Error) -> Error {
    // This is how rustls reports a certificate that one side does not accept.
    let is_tls =
        cause.kind() == io::ErrorKind::InvalidData || cause.to_string().contains("fatal alert");
    let kind = if is_tls {
        ErrorKind::Config
    } else {
        ErrorKind::Unavailable
    };
    Error::new(kind, format!("cannot reach Redis at {endpoint}")).with_source(cause)
}

fn server_errors(replies: &[Value]) -> impl Iterator<Item = &redis::ServerError> {
    replies.iter().filter_map(|reply| match reply {
        Value::ServerError(server_error) => Some(server_error),
        _ => None,
    })
}

fn fail_on_login_error(
    endpoint: &Endpoint,
    options: &Credentials,
    replies: &[Value],
) -> Result<()> {
    let server_error = server_errors(replies).next();
    server_error.map_or(Ok(()), |it| Err(login_error(endpoint, options, it)))
}

/// Fails if the server is busy or loading. Its error would otherwise be taken for a missing
/// feature, and that conclusion would last as long as the connection.
fn fail_if_temporary(endpoint: &Endpoint, replies: &[Value]) -> Result<()> {
    let server_error = server_errors(replies).find(|it| is_temporary(it));
    server_error.map_or(Ok(()), |it| Err(command_error(endpoint, it)))
}
