//! The backend for one server, one Sentinel group or one cluster, through the script.

pub(crate) mod handle;

use std::sync::Arc;

use self::handle::ScriptTicket;
use crate::backend::redis::admin::{doctor, list};
use crate::backend::redis::deployment::Server;
use crate::backend::redis::protocol::keys::Names;
use crate::backend::redis::protocol::op::{Subject, Verb};
use crate::backend::{Backend, BackendFuture, Capabilities, LockHandle};
use crate::types::diagnostic::Diagnostic;
use crate::types::error::Result;
use crate::types::options::LockOptions;
use crate::types::status::Status;

pub(crate) struct Scripted {
    pub(crate) server: Arc<Server>,
    pub(crate) names: Arc<Names>,
}

impl Backend for Scripted {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            // Elsewhere a request may wait for its server to be found, which is not on a link.
            wakes_before_timeout: self.server.router.topology.fixed().is_some(),
            ..Capabilities::server(true)
        }
    }

    fn ping(&self) -> BackendFuture<'_, ()> {
        Box::pin(self.server.ping())
    }

    fn supports(&self, options: &LockOptions) -> Result<()> {
        self.server.supports(options)
    }

    fn handle(&self, key: &Arc<str>, options: &LockOptions) -> Arc<dyn LockHandle> {
        let subject = Subject::new(&self.names, key, self.names.next_serial(), options.mode);
        Arc::new(ScriptTicket::new(self.server.clone(), subject, options))
    }

    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(self.server.inspect(Verb::Status, &self.names, key))
    }

    fn list<'a>(&'a self, start: &'a str) -> BackendFuture<'a, Vec<Status>> {
        Box::pin(list::list(self, &self.server, &self.names, start))
    }

    fn force_release<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async move {
            if !list::is_evictable(self.status(key).await?)? {
                return Ok(None);
            }
            self.server.inspect(Verb::Evict, &self.names, key).await
        })
    }

    fn diagnose(&self) -> BackendFuture<'_, Vec<Diagnostic>> {
        Box::pin(doctor::diagnose(
            &self.server,
            &self.names,
            doctor::SCRIPTED,
        ))
    }
}
