//! Sends plain commands on one lock, for the backends that do not use `lock.lua`.

use std::sync::Arc;

use redis::{Cmd, Value, cmd};

use super::router::{Response, Route, Router};
use crate::backend::redis::connection::{
    Connection, Payload, SendFlags, SendResult, first_server_error,
};
use crate::types::error::Result;

impl Router {
    /// Sends commands. The response is an array with a value for each.
    pub(crate) async fn send_commands(
        &self,
        route: Route,
        commands: impl Fn(&Connection) -> Vec<Cmd>,
    ) -> Result<Response> {
        let send_once = |connection: Arc<Connection>, flags| {
            let commands = commands(&connection);
            async move { submit_commands(&connection, flags, commands).await }
        };
        self.send_with_retry(route, send_once).await
    }
}

/// Sends `commands` once, and returns an array with a value for each.
///
/// A cluster node that is importing their slot needs `ASKING` before each command. The replies to
/// those are removed, unless some reply is an error.
pub(crate) async fn submit_commands(
    connection: &Connection,
    flags: SendFlags,
    commands: Vec<Cmd>,
) -> SendResult {
    if !flags.asking {
        return connection.submit(Payload::Commands(commands), flags).await;
    }
    let pairs = (commands.into_iter()).flat_map(|command| [cmd("ASKING"), command]);
    let replies = connection
        .submit(Payload::Commands(pairs.collect()), flags)
        .await?;
    if first_server_error(&replies).is_some() {
        return Ok(replies);
    }
    let replies = replies.into_sequence().unwrap_or_default().into_iter();
    Ok(Value::Array(replies.skip(1).step_by(2).collect()))
}
