//! The backend for `redlock://`. A lock is held if a majority of independent servers grant it.
//!
//! `handle.rs` keeps one native handle for each server. It sends each request to all of them at
//! once, and `votes.rs` collects the replies. There is no wait queue, because the servers' queues
//! could disagree, so waiters poll. `status.rs` combines what the servers say about one lock.

mod handle;
mod status;
mod votes;

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::join_all;

use self::handle::{MAX_PERMITS, RedlockHandle};
use self::votes::Votes;
use crate::backend::redis::admin;
use crate::backend::redis::deployment::Deployment;
use crate::backend::redis::protocol::{KeySpace, OpKind};
use crate::backend::{Backend, BackendFuture, Capabilities, LockHandle};
use crate::types::diagnostic::Diagnostic;
use crate::types::error::{Error, Result};
use crate::types::options::{LockOptions, Mode};
use crate::types::status::Status;

pub(crate) struct Redlock {
    /// One deployment for each host in the URL.
    servers: Arc<[Arc<Deployment>]>,
    keyspace: Arc<KeySpace>,
    /// Where this `Locker` begins to look for free permits. It is random, so that the others begin
    /// elsewhere.
    first_index: u64,
}

impl Redlock {
    pub(crate) fn new(servers: Vec<Arc<Deployment>>, keyspace: Arc<KeySpace>) -> Self {
        Self {
            servers: servers.into(),
            keyspace,
            first_index: uuid::Uuid::new_v4().as_u64_pair().1 % MAX_PERMITS,
        }
    }

    /// Runs `Status` or `ForceRelease` on every server, and combines their replies.
    async fn inspect(&self, kind: OpKind, key: &str) -> Result<Option<Status>> {
        let requests = self.servers.iter().cloned().map(|server| {
            let (keyspace, key) = (self.keyspace.clone(), key.to_owned());
            async move { server.inspect(kind, &keyspace, &key).await }.boxed()
        });
        let (votes, _) = votes::collect(&self.servers, requests, |_| false).await;
        // The key is free on so many servers that nobody can hold a majority.
        if votes.prevents_majority(Option::is_none) {
            return Ok(None);
        }
        votes.require_quorum()?;
        Ok(status::combine(&votes))
    }
}

impl Backend for Redlock {
    fn capabilities(&self) -> Capabilities {
        Capabilities::server(false)
    }

    fn ping(&self) -> BackendFuture<'_, ()> {
        Box::pin(async move {
            let servers = self.servers.iter().cloned();
            let pings = servers.map(|server| async move { server.ping().await }.boxed());
            let (votes, _) = votes::collect(&self.servers, pings, Votes::has_quorum).await;
            votes.require_quorum()
        })
    }

    fn supports(&self, options: &LockOptions) -> Result<()> {
        match options.mode {
            Mode::Permits(permits) if u64::from(permits) > MAX_PERMITS => Err(Error::unsupported(
                &format!("more than {MAX_PERMITS} permits"),
                "redlock://",
            )),
            _ => (self.servers.iter()).try_for_each(|server| server.supports(options)),
        }
    }

    fn handle(&self, key: &Arc<str>, options: &LockOptions) -> Arc<dyn LockHandle> {
        Arc::new(RedlockHandle::new(self, key, options))
    }

    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(self.inspect(OpKind::Status, key))
    }

    fn list<'a>(&'a self, start: &'a str) -> BackendFuture<'a, Vec<Status>> {
        Box::pin(async move {
            let scans = (self.servers.iter()).map(|it| admin::scan_keys(it, &self.keyspace, start));
            // Any two majorities overlap, so every held lock is on one of the servers of a quorum.
            let votes = Votes(join_all(scans).await.into_iter().map(Some).collect());
            votes.require_quorum()?;
            let keys = votes.replies().flatten().cloned().collect();
            let held = admin::statuses(&keys, |key| self.status(key)).await?;
            Ok(admin::retain_locks(held, &self.keyspace))
        })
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
        Box::pin(async move {
            let diagnose = |server| admin::diagnose(server, &self.keyspace, admin::NATIVE_COMMANDS);
            let unreachable = |error: Error| Diagnostic {
                topic: "server",
                seen: error.to_string(),
                remedy: Some("bring it back, before the quorum loses another".to_owned()),
            };
            let results = join_all(self.servers.iter().map(|it| diagnose(&**it))).await;
            let answers = results.iter().map(|it| it.as_ref().map_err(Error::clone));
            Votes(answers.map(Some).collect()).require_quorum()?;
            Ok(results
                .into_iter()
                .flat_map(|it| it.unwrap_or_else(|error| vec![unreachable(error)]))
                .collect())
        })
    }
}
