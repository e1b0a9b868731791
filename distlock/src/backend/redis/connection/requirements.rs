//! Refuses a server or a proxy on which an option of the URL cannot work, before any lock is taken.

use std::time::Duration;

use redis::{InfoDict, Value, cmd, from_redis_value_ref};

use super::connector::{Connector, server_error};
use super::errors::{command_error, has_specific_code, is_unknown_command};
use super::server_info::{HandshakeChecks, ShardingProxy};
use super::socket::Socket;
use super::uptime::ServerRun;
use crate::backend::redis::config::Endpoint;
use crate::types::error::{Error, Result};

pub(super) fn check_proxy(
    connector: &Connector<'_>,
    checks: &HandshakeChecks,
    proxy: ShardingProxy,
) -> Result<()> {
    let endpoint = connector.endpoint;
    let (option, reason) = if checks.watch_key.is_some() {
        ("scripts=off", "it has no WATCH that works")
    } else if checks.needs_wait {
        ("replicas", "it has no WAIT")
    } else if connector.options.database != 0 {
        // Envoy sends `SELECT` on connections that all its clients share, and not on its later ones.
        ("a database number", "it does not keep one for each client")
    } else if checks.restart_grace.is_some() {
        return Err(needs_direct_connection(endpoint));
    } else {
        return Ok(());
    };
    let note = format!("{reason}, so remove that from the URL, or connect to the server directly");
    Err(Error::unsupported(option, &format!("{proxy}, at {endpoint}")).with_note(&note))
}

/// Checks that `WATCH` guards a transaction. Without that, `scripts=off` could renew or release the lock of
/// another holder. A missing permission is left for the request that needs it to report.
pub(super) async fn check_watch(
    connector: &Connector<'_>,
    socket: &mut Socket,
    key: &[u8],
    may_be_proxy: bool,
) -> Result<()> {
    let unsupported = |reason| {
        let server = format!("Redis at {}", connector.endpoint);
        let note = format!("{reason}, so remove that from the URL, or use a server that has WATCH");
        Err(Error::unsupported("scripts=off", &server).with_note(&note))
    };
    // Without a key this always fails, but the error tells whether the command exists.
    let replies = connector.send(socket, &[cmd("WATCH")]).await?;
    if (replies.iter().filter_map(server_error)).any(is_unknown_command) {
        return unsupported("it has no WATCH");
    }
    if !may_be_proxy {
        return Ok(());
    }
    // A proxy may accept `WATCH`, and then run the transaction on another connection to the server.
    let commands = [
        cmd("WATCH").arg(key).clone(),
        cmd("SET").arg(key).arg(&["", "PX", "1"]).clone(),
        cmd("MULTI"),
        cmd("PTTL").arg(key).clone(),
        cmd("EXEC"),
    ];
    match &connector.send(socket, &commands).await?[..] {
        [.., Value::Nil] => Ok(()),
        [Value::Okay, Value::Okay, ..] => unsupported("its WATCH does not guard a transaction"),
        // A server that is a replica, is full or has another slot says so with a code of its own.
        replies if (replies.iter().filter_map(server_error)).any(has_specific_code) => Ok(()),
        _ => unsupported("it refuses WATCH"),
    }
}

/// Refuses a Redis from before `HELLO`, on which the scripts would fail with errors that hide the cause.
pub(super) fn check_version(endpoint: &Endpoint, info: Option<&Value>) -> Result<()> {
    let info = info.and_then(|info| from_redis_value_ref::<InfoDict>(info).ok());
    let version: String = (info.and_then(|it| it.get("redis_version"))).unwrap_or_default();
    match version.split('.').next().map(str::parse::<u32>) {
        Some(Ok(..6)) => Err(Error::config(format!(
            "Redis at {endpoint} has version {version}; upgrade it to 6.2, or add scripts=off to the URL"
        ))),
        _ => Ok(()),
    }
}

/// Reads the reply to `INFO server`, or explains why `restart_grace=` cannot work on this server.
pub(super) fn read_server_run(
    endpoint: &Endpoint,
    info: &Value,
    grace: Duration,
    is_proxy: bool,
) -> Result<ServerRun> {
    let needs = |what| Error::config(format!("restart_grace needs {what} of Redis at {endpoint}"));
    match info {
        _ if is_proxy => Err(needs_direct_connection(endpoint)),
        Value::ServerError(server_error) => {
            Err(needs("the command INFO").with_source(command_error(endpoint, server_error)))
        }
        _ => (from_redis_value_ref::<InfoDict>(info).ok())
            .and_then(|info| ServerRun::from_info(&info, grace))
            .ok_or_else(|| needs("uptime_in_seconds in the INFO")),
    }
}

/// A server can restart behind a proxy while the connection to the proxy stays open.
fn needs_direct_connection(endpoint: &Endpoint) -> Error {
    Error::config(format!(
        "restart_grace needs a connection to the server, in place of the proxy at {endpoint}"
    ))
}
