//! The backend for `layout=redisson`, which shares exclusive locks with Redisson's `RLock`.
//!
//! A lock is a hash with its holder as the only field, and each lock has an unlock channel. There
//! is no wait queue. A release wakes a waiter in every process, and they race for the key.
//!
//! Every request is one call of `redisson.lua`, which `script.rs` builds. `handle.rs` decides which
//! calls one lock needs.

mod handle;
mod script;

use std::sync::Arc;
use std::time::Duration;

use self::handle::RedissonHandle;
use self::script::{KeyStatus, ScriptCaller, parse_status};
use crate::backend::redis::admin;
use crate::backend::redis::connection::Access;
use crate::backend::redis::deployment::{Deployment, Route};
use crate::backend::redis::protocol::{KeySpace, LockOwner, slot};
use crate::backend::{Backend, BackendFuture, Capabilities, LockHandle};
use crate::types::diagnostic::Diagnostic;
use crate::types::error::Result;
use crate::types::options::LockOptions;
use crate::types::status::Status;

/// The serial for requests that belong to no handle. Those of handles begin at 1.
const NO_HANDLE: u64 = 0;

pub(crate) struct Redisson {
    deployment: Arc<Deployment>,
    keyspace: Arc<KeySpace>,
}

impl Redisson {
    pub(crate) fn new(deployment: Arc<Deployment>, keyspace: Arc<KeySpace>) -> Self {
        Self {
            deployment,
            keyspace,
        }
    }

    fn caller(&self, key: &str, serial: u64) -> ScriptCaller {
        ScriptCaller::new(self.deployment.clone(), &self.keyspace, key, serial)
    }

    async fn key_status(&self, key: &str) -> Result<Option<KeyStatus>> {
        let caller = self.caller(key, NO_HANDLE);
        let route = caller.route(Access::Read);
        let response = caller.send("status", Duration::ZERO, route).await?;
        parse_status(key, &response.value)
    }

    /// The status of `key`, or `None` if it is free or is not a lock.
    async fn status_if_lock(&self, key: &str) -> Result<Option<Status>> {
        let found = self.key_status(key).await?;
        Ok(found.filter(|it| it.is_lock).map(|it| it.status))
    }
}

impl Backend for Redisson {
    fn capabilities(&self) -> Capabilities {
        Capabilities::server(false)
    }

    fn ping(&self) -> BackendFuture<'_, ()> {
        Box::pin(self.deployment.ping())
    }

    fn supports(&self, options: &LockOptions) -> Result<()> {
        options
            .mode
            .require_exclusive("Redis with layout=redisson")?;
        self.deployment.supports(options)
    }

    fn handle(&self, key: &Arc<str>, options: &LockOptions) -> Arc<dyn LockHandle> {
        let serial = self.keyspace.next_serial();
        let owner = LockOwner::new(&self.keyspace, key, serial, options.mode);
        Arc::new(RedissonHandle::new(
            self.caller(key, serial),
            owner,
            options,
        ))
    }

    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async move { Ok(self.key_status(key).await?.map(|it| it.status)) })
    }

    fn list<'a>(&'a self, start: &'a str) -> BackendFuture<'a, Vec<Status>> {
        Box::pin(async move {
            let keys = admin::scan_keys(&self.deployment, &self.keyspace, start).await?;
            admin::statuses(&keys, |key| Box::pin(self.status_if_lock(key))).await
        })
    }

    fn force_release<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async move {
            match self.key_status(key).await? {
                None => return Ok(None),
                Some(found) if !found.is_lock => return Err(admin::not_a_lock()),
                Some(_) => {}
            }
            let caller = self.caller(key, NO_HANDLE);
            let route = Route::for_force_release(slot(&caller.lock));
            let response = caller.send("force_release", Duration::ZERO, route).await?;
            Ok(parse_status(key, &response.value)?.map(|it| it.status))
        })
    }

    fn diagnose(&self) -> BackendFuture<'_, Vec<Diagnostic>> {
        let commands = admin::REDISSON_COMMANDS;
        Box::pin(admin::diagnose(&self.deployment, &self.keyspace, commands))
    }
}
