//! Opens a connection: logs in, subscribes, and finds out what the server may be trusted with.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use redis::{Cmd, InfoDict, Value, cmd, from_redis_value_ref};

use super::errors::{is_temporary, refused, refused_login};
use super::hello::Hello;
use super::socket::Connection;
use super::uptime::Run;
use crate::backend::redis::config::{Endpoint, Login};
use crate::runtime::logging;
use crate::types::error::{Error, ErrorKind, Result};

/// What each new connection has to find out. A connection to a Sentinel has nothing to.
#[derive(Clone, Copy, Default)]
pub(crate) struct Checks {
    /// Whether the server is a replica.
    pub(crate) role: bool,
    /// Whether operations on different keys may share a script call.
    pub(crate) batching: bool,
    /// Whether the server has been up for this long.
    pub(crate) restart_grace: Option<Duration>,
}

/// What a connection can be told.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Hearing {
    #[default]
    Nothing,
    /// Messages on its own channel.
    Plain,
    /// Those, and in a cluster, messages that stay within a shard.
    Sharded,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Role {
    /// It was not asked, or the server has no `HELLO`.
    #[default]
    Unknown,
    /// It can become a replica, so the connection asks again, with this version of the protocol.
    Primary {
        protocol: u8,
    },
    Replica,
}

/// What a connection found out when it was opened.
#[derive(Clone, Copy, Default)]
pub(crate) struct Facts {
    pub(crate) hearing: Hearing,
    pub(crate) role: Role,
    /// Whether one server was shown to have every key.
    pub(crate) has_all_keys: bool,
    /// Known only under `restart_grace=`.
    pub(crate) run: Option<Run>,
}

/// Subscribes to `channel` too, if the server allows that. `has_hello` remembers, from one
/// connection to the next, that the server has answered `HELLO`.
pub(crate) async fn open(
    endpoint: &Endpoint,
    login: &Login,
    checks: Checks,
    has_hello: &AtomicBool,
    channel: Option<&[u8]>,
) -> Result<(Connection, Facts)> {
    // Only RESP3 carries messages and replies on one connection.
    let protocol = if channel.is_some() { 3 } else { 2 };
    let (mut connection, hello) = match channel {
        Some(_) => log_in(endpoint, login, cmd("HELLO").arg(3)).await?,
        None if checks.role => log_in_with_resp2(endpoint, login, has_hello).await?,
        None => log_in(endpoint, login, &cmd("PING")).await?,
    };
    has_hello.fetch_or(hello.is_some(), Ordering::Relaxed);
    let says = |test: fn(&Hello) -> bool| hello.as_ref().is_some_and(test);

    // A proxy may pass `HELLO` on to one of its shards. But it chooses the shard for a script by
    // the first key, so it cannot run a script that has none.
    let tries_script = checks.batching && says(Hello::is_standalone_server);
    let commands = [
        channel.map(|channel| cmd("SUBSCRIBE").arg(channel).clone()),
        tries_script.then(|| cmd("EVAL").arg("return 1").arg(0).clone()),
        (checks.restart_grace).map(|_| cmd("INFO").arg("server").clone()),
    ];
    let sent = Vec::from_iter(commands.iter().flatten().cloned());
    let replies = connection.exchange(&sent).await;
    let replies = replies.map_err(|cause| unreachable(endpoint, cause))?;
    fail_if_temporary(endpoint, &replies)?;
    let mut replies = replies.into_iter();
    let [subscription, script, info] = commands.map(|sent| sent.and_then(|_| replies.next()));

    let hearing = match subscription {
        Some(Value::ServerError(refusal)) => {
            logging::emit(
                move || tracing::debug!(%refusal, "cannot subscribe, so waiters will poll"),
            );
            Hearing::Nothing
        }
        Some(_) if says(Hello::has_shard_channels) => Hearing::Sharded,
        Some(_) => Hearing::Plain,
        None => Hearing::Nothing,
    };
    let role = match hello.as_ref().filter(|_| checks.role) {
        Some(hello) if hello.is_replica => Role::Replica,
        Some(_) => Role::Primary { protocol },
        None => Role::Unknown,
    };
    let is_proxy = says(|hello| !hello.is_server());
    let run = (checks.restart_grace.zip(info))
        .map(|(grace, info)| read_run(endpoint, &info, grace, is_proxy));
    let facts = Facts {
        hearing,
        role,
        has_all_keys: script == Some(Value::Int(1)),
        run: run.transpose()?,
    };
    Ok((connection, facts))
}

/// `greeting` is `HELLO`, or a `PING` to show that a server is there.
async fn log_in(
    endpoint: &Endpoint,
    login: &Login,
    greeting: &Cmd,
) -> Result<(Connection, Option<Hello>)> {
    let connection = Connection::dial(endpoint, login).await;
    let mut connection = connection.map_err(|cause| unreachable(endpoint, cause))?;
    let commands = login_commands(login, greeting);
    let replies = connection.exchange(&commands).await;
    let replies = replies.map_err(|cause| unreachable(endpoint, cause))?;
    fail_if_refused(endpoint, login, &replies)?;
    Ok((connection, replies.last().and_then(Hello::parse)))
}

/// Here the server need not have `HELLO`. twemproxy hangs up on it, but so may a real server at
/// any time, and a connection without `HELLO` cannot tell a replica. So it is done without only
/// if the server hangs up at just that point twice in a row, and has never answered it.
async fn log_in_with_resp2(
    endpoint: &Endpoint,
    login: &Login,
    has_hello: &AtomicBool,
) -> Result<(Connection, Option<Hello>)> {
    for _ in 0..2 {
        let (mut connection, _) = log_in(endpoint, login, &cmd("PING")).await?;
        match connection.exchange(&[cmd("HELLO").arg(2).clone()]).await {
            Ok(replies) => {
                fail_if_temporary(endpoint, &replies)?;
                return Ok((connection, replies.first().and_then(Hello::parse)));
            }
            Err(cause) if has_hello.load(Ordering::Relaxed) => {
                return Err(unreachable(endpoint, cause));
            }
            Err(_) => {}
        }
    }
    log_in(endpoint, login, &cmd("PING")).await
}

fn login_commands(login: &Login, greeting: &Cmd) -> Vec<Cmd> {
    let mut commands = Vec::new();
    if login.user.is_some() || login.password.is_some() {
        let password = login.password.as_deref().unwrap_or_default();
        commands.push(cmd("AUTH").arg(&login.user).arg(password).clone());
    }
    if login.database != 0 {
        commands.push(cmd("SELECT").arg(login.database).clone());
    }
    commands.push(greeting.clone());
    commands
}

fn read_run(endpoint: &Endpoint, info: &Value, grace: Duration, is_proxy: bool) -> Result<Run> {
    let needs = |what| Error::config(format!("restart_grace needs {what} of Redis at {endpoint}"));
    match info {
        // A server can restart behind a proxy while the connection to the proxy stays open.
        _ if is_proxy => Err(needs(
            "a connection to the server, in place of the proxy in front",
        )),
        Value::ServerError(refusal) => {
            Err(needs("the command INFO").with_source(refused(endpoint, refusal)))
        }
        _ => (from_redis_value_ref::<InfoDict>(info).ok())
            .and_then(|info| Run::of(&info, grace))
            .ok_or_else(|| needs("uptime_in_seconds in the INFO")),
    }
}

fn unreachable(endpoint: &Endpoint, cause: io::Error) -> Error {
    // How rustls reports a certificate that one side does not accept.
    let is_tls =
        cause.kind() == io::ErrorKind::InvalidData || cause.to_string().contains("fatal alert");
    let kind = if is_tls {
        ErrorKind::Config
    } else {
        ErrorKind::Unavailable
    };
    Error::new(kind, format!("cannot reach Redis at {endpoint}")).with_source(cause)
}

fn refusals(replies: &[Value]) -> impl Iterator<Item = &redis::ServerError> {
    replies.iter().filter_map(|reply| match reply {
        Value::ServerError(refusal) => Some(refusal),
        _ => None,
    })
}

fn fail_if_refused(endpoint: &Endpoint, login: &Login, replies: &[Value]) -> Result<()> {
    let refusal = refusals(replies).next();
    refusal.map_or(Ok(()), |it| Err(refused_login(endpoint, login, it)))
}

/// The facts last as long as the connection, so none may come from a server that is busy or loading.
fn fail_if_temporary(endpoint: &Endpoint, replies: &[Value]) -> Result<()> {
    let refusal = refusals(replies).find(|it| is_temporary(it));
    refusal.map_or(Ok(()), |it| Err(refused(endpoint, it)))
}
