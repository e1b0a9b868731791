//! The backend for `scripts=off`, which keeps exclusive locks without Lua.
//!
//! It uses the same keys and values as the native backend, so the two exclude each other. It has no
//! wait queue and no notifications, so waiters poll. `handle.rs` sends the requests of one lock.

mod handle;

use std::sync::Arc;
use std::time::Duration;

use redis::{Cmd, Value, cmd, from_redis_value_ref};

use self::handle::NoScriptsHandle;
use crate::backend::redis::admin;
use crate::backend::redis::connection::Access;
use crate::backend::redis::deployment::{Deployment, Route};
use crate::backend::redis::protocol::{KeySpace, LockOwner, is_released, parse_holder, slot};
use crate::backend::{Backend, BackendFuture, Capabilities, LockHandle};
use crate::runtime::clock::wall_clock;
use crate::types::diagnostic::Diagnostic;
use crate::types::error::Result;
use crate::types::options::LockOptions;
use crate::types::status::Status;

pub(crate) struct NoScripts {
    deployment: Arc<Deployment>,
    keyspace: Arc<KeySpace>,
}

impl NoScripts {
    pub(crate) fn new(deployment: Arc<Deployment>, keyspace: Arc<KeySpace>) -> Self {
        Self {
            deployment,
            keyspace,
        }
    }
}

impl Backend for NoScripts {
    fn capabilities(&self) -> Capabilities {
        Capabilities::server(false)
    }

    fn ping(&self) -> BackendFuture<'_, ()> {
        Box::pin(self.deployment.ping())
    }

    fn supports(&self, options: &LockOptions) -> Result<()> {
        options.mode.require_exclusive("Redis with scripts=off")?;
        self.deployment.supports(options)
    }

    fn handle(&self, key: &Arc<str>, options: &LockOptions) -> Arc<dyn LockHandle> {
        let serial = self.keyspace.next_serial();
        let owner = LockOwner::new(&self.keyspace, key, serial, options.mode);
        Arc::new(NoScriptsHandle::new(
            self.deployment.clone(),
            owner,
            options,
        ))
    }

    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async move {
            let lock = self.keyspace.lock(key);
            let route = Route::new(slot(&lock), Access::Read);
            let commands = |_: &_| status_commands(&lock);
            let response = self
                .deployment
                .router
                .send_commands(route, commands)
                .await?;
            Ok(parse_status(key, &response.value))
        })
    }

    fn list<'a>(&'a self, start: &'a str) -> BackendFuture<'a, Vec<Status>> {
        Box::pin(admin::list(self, &self.deployment, &self.keyspace, start))
    }

    fn force_release<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async move {
            if !admin::can_force_release(self.status(key).await?)? {
                return Ok(None);
            }
            let lock = self.keyspace.lock(key);
            let route = Route::for_force_release(slot(&lock));
            let mut commands = status_commands(&lock);
            commands.push(cmd("DEL").arg(&lock).clone());
            let router = &self.deployment.router;
            let response = router.send_commands(route, |_| commands.clone()).await?;
            Ok(parse_status(key, &response.value))
        })
    }

    fn diagnose(&self) -> BackendFuture<'_, Vec<Diagnostic>> {
        let commands = admin::NO_SCRIPTS_COMMANDS;
        Box::pin(admin::diagnose(&self.deployment, &self.keyspace, commands))
    }
}

fn status_commands(lock: &[u8]) -> Vec<Cmd> {
    vec![cmd("PTTL").arg(lock).clone(), read_command(lock)]
}

/// Reads the replies to [`status_commands`]. It returns `None` if the lock is free.
fn parse_status(key: &str, replies: &Value) -> Option<Status> {
    let replies = replies.as_sequence()?;
    let ms_left: i64 = from_redis_value_ref(replies.first()?).ok()?;
    let value = parse_read(replies.get(1));
    let granted_at = str::from_utf8(value)
        .ok()
        .and_then(|v| v.rsplit_once('@')?.1.trim_end_matches('+').parse().ok());
    // `PTTL` replies with -2 for a missing key, and with -1 for a key that has no expiry.
    (ms_left != -2).then(|| Status {
        key: key.to_owned(),
        holder: parse_holder(value),
        holders: Vec::from_iter(parse_holder(value)),
        is_released: is_released(value),
        held_for: granted_at.map(|ms| wall_clock().saturating_sub(Duration::from_millis(ms))),
        time_left: u64::try_from(ms_left).ok().map(Duration::from_millis),
        waiters: 0,
    })
}

/// Reads a string with `MGET`, which unlike `GET` does not fail on a key of another type.
fn read_command(key: &[u8]) -> Cmd {
    cmd("MGET").arg(key).clone()
}

/// The string in a reply to [`read_command`]. It is empty if the key holds no string.
fn parse_read(reply: Option<&Value>) -> &[u8] {
    match reply.and_then(Value::as_sequence) {
        Some([Value::BulkString(value)]) => value,
        _ => &[],
    }
}
