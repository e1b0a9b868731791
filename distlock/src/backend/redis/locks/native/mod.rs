//! The default backend, which keeps locks in distlock's own format on one server, one Sentinel
//! group or one cluster.
//!
//! It has every lock mode, and serves waiting processes in order through a wait queue on the
//! server. `handle` sends the requests of one lock, and `lock.lua` is their other half.

mod handle;

use std::sync::Arc;

pub(super) use self::handle::{AcquireReply, IfBusy, NativeHandle};
use crate::backend::redis::admin;
use crate::backend::redis::deployment::Deployment;
use crate::backend::redis::protocol::{KeySpace, LockOwner, OpKind};
use crate::backend::{Backend, BackendFuture, Capabilities, LockHandle};
use crate::types::diagnostic::Diagnostic;
use crate::types::error::Result;
use crate::types::options::LockOptions;
use crate::types::status::Status;

pub(crate) struct Native {
    deployment: Arc<Deployment>,
    keyspace: Arc<KeySpace>,
}

impl Native {
    pub(crate) fn new(deployment: Arc<Deployment>, keyspace: Arc<KeySpace>) -> Self {
        Self {
            deployment,
            keyspace,
        }
    }

    async fn inspect(&self, kind: OpKind, key: &str) -> Result<Option<Status>> {
        let found = self.deployment.inspect(kind, &self.keyspace, key).await?;
        Ok(found.map(|it| it.status))
    }
}

impl Backend for Native {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            // It is a connection that wakes the caller. Under Sentinel or Cluster a request may
            // first wait for a topology refresh, and nothing would wake it there.
            wakes_before_timeout: self.deployment.router.topology.fixed_node().is_some(),
            allows_poll_in_waker: true,
            ..Capabilities::server(true)
        }
    }

    fn ping(&self) -> BackendFuture<'_, ()> {
        Box::pin(self.deployment.ping())
    }

    fn supports(&self, options: &LockOptions) -> Result<()> {
        self.deployment.supports(options)
    }

    fn handle(&self, key: &Arc<str>, options: &LockOptions) -> Arc<dyn LockHandle> {
        let serial = self.keyspace.next_serial();
        let owner = LockOwner::new(&self.keyspace, key, serial, options.mode);
        Arc::new(NativeHandle::new(self.deployment.clone(), owner, options))
    }

    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(self.inspect(OpKind::Status, key))
    }

    fn list<'a>(&'a self, start: &'a str) -> BackendFuture<'a, Vec<Status>> {
        Box::pin(admin::list(self, &self.deployment, &self.keyspace, start))
    }

    fn force_release<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async move {
            if !admin::can_force_release(self.status(key).await?)? {
                return Ok(None);
            }
            self.inspect(OpKind::ForceRelease, key).await
        })
    }

    fn diagnose(&self) -> BackendFuture<'_, Vec<Diagnostic>> {
        let commands = admin::NATIVE_COMMANDS;
        Box::pin(admin::diagnose(&self.deployment, &self.keyspace, commands))
    }
}
