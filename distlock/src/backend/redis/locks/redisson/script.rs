//! Builds the calls of `redisson.lua`, and reads their replies.

use std::sync::Arc;
use std::time::Duration;

use redis::{Cmd, Value, cmd};

use crate::backend::redis::connection::{Access, Connection, PubSubMode};
use crate::backend::redis::deployment::{Deployment, Response, Route, unexpected_reply};
use crate::backend::redis::protocol::{
    AuxKey, KeySpace, REDISSON_SCRIPT, aux_key, is_released, millis, parse_holder, slot,
};
use crate::types::error::Result;
use crate::types::status::Status;

/// Calls the script for one lock and one owner token.
pub(super) struct ScriptCaller {
    pub(super) deployment: Arc<Deployment>,
    /// The lock's unlock channel.
    pub(super) channel: Arc<[u8]>,
    /// The name of the lock's key.
    pub(super) lock: Vec<u8>,
    token: Vec<u8>,
}

impl ScriptCaller {
    pub(super) fn new(
        deployment: Arc<Deployment>,
        keyspace: &KeySpace,
        key: &str,
        serial: u64,
    ) -> Self {
        let lock = keyspace.lock(key);
        // Redisson wraps the lock's name in a hash tag, unless the name may already contain one.
        let (before, after) = match lock.contains(&b'{') {
            true => ("redisson_lock__channel:", ""),
            false => ("redisson_lock__channel:{", "}"),
        };
        Self {
            deployment,
            channel: [before.as_bytes(), &lock, after.as_bytes()].concat().into(),
            token: keyspace.token(serial),
            lock,
        }
    }

    pub(super) fn route(&self, access: Access) -> Route {
        Route::new(slot(&self.lock), access)
    }

    /// The `EVAL` that runs `verb`, as a list of one command. The top of the script describes its
    /// arguments.
    pub(super) fn commands(&self, connection: &Connection, verb: &str, time: Duration) -> Vec<Cmd> {
        let counter = (verb == "fence").then(|| aux_key(&self.lock, AuxKey::Fence));
        // Unless `HELLO 3` has shown otherwise, a cluster node may have sharded channels.
        let may_be_sharded = self.deployment.router.topology.is_cluster()
            && connection.pubsub_mode() != Some(PubSubMode::Plain);
        let mut eval = cmd("EVAL");
        eval.arg(REDISSON_SCRIPT)
            .arg(1 + usize::from(counter.is_some()));
        eval.arg(&self.lock).arg(counter).arg(verb).arg(&self.token);
        eval.arg(millis(time)).arg(&*self.channel);
        eval.arg(if may_be_sharded { "S" } else { "" });
        vec![eval]
    }

    /// Runs a verb that cannot acquire the lock. The response's value is the script's reply.
    pub(super) async fn send(&self, verb: &str, time: Duration, route: Route) -> Result<Response> {
        let commands = |connection: &_| self.commands(connection, verb, time);
        let response = self
            .deployment
            .router
            .send_commands(route, commands)
            .await?;
        Ok(Response {
            value: script_reply(response.value),
            ..response
        })
    }
}

/// Takes the script's reply out of the array of replies to [`ScriptCaller::commands`].
pub(super) fn script_reply(replies: Value) -> Value {
    let replies = replies.into_sequence().unwrap_or_default();
    replies.into_iter().next().unwrap_or_default()
}

/// The status of a key that exists.
pub(super) struct KeyStatus {
    pub(super) status: Status,
    /// Whether distlock or Redisson wrote the key. Any other key may be the application's data.
    pub(super) is_lock: bool,
}

/// Reads the script's `{owner, milliseconds left}`, or its zero for a key that does not exist.
pub(super) fn parse_status(key: &str, value: &Value) -> Result<Option<KeyStatus>> {
    let (owner, ms_left) = match (value, value.as_sequence()) {
        (Value::Int(0), _) => return Ok(None),
        (_, Some([Value::BulkString(owner), Value::Int(ms_left)])) => (owner, *ms_left),
        _ => return Err(unexpected_reply(value)),
    };
    let status = Status {
        key: key.to_owned(),
        holder: parse_holder(owner),
        holders: Vec::from_iter(parse_holder(owner)),
        is_released: is_released(owner),
        held_for: None,
        time_left: u64::try_from(ms_left).ok().map(Duration::from_millis),
        waiters: 0,
    };
    // Redisson writes its owner as `<uuid>:<thread>`.
    let is_redisson_owner = (owner.split(|&byte| byte == b':').next())
        .is_some_and(|client| uuid::Uuid::try_parse_ascii(client).is_ok());
    let is_lock = is_redisson_owner || status.holder.is_some();
    Ok(Some(KeyStatus { status, is_lock }))
}
