//! The backend for one server, one Sentinel group or one cluster, through the script.

pub(crate) mod handle;

use std::sync::Arc;

use self::handle::ScriptTicket;
use crate::backend::redis::admin::{doctor, list};
use crate::backend::redis::deployment::Server;
use crate::backend::redis::protocol::keys::Names;
use crate::backend::redis::protocol::op::{Subject, Verb};
use crate::backend::{Backend, Profile, Reply, Ticket};
use crate::types::diagnostic::Finding;
use crate::types::error::Result;
use crate::types::options::Terms;
use crate::types::status::Status;

pub(crate) struct Scripted {
    pub(crate) server: Arc<Server>,
    pub(crate) names: Arc<Names>,
}

impl Backend for Scripted {
    fn profile(&self) -> Profile {
        Profile {
            // Elsewhere a request may wait for its server to be found, which is not on a link.
            nudges: self.server.router.topology.fixed().is_some(),
            ..Profile::server(true)
        }
    }

    fn probe(&self) -> Reply<'_, ()> {
        Box::pin(self.server.probe())
    }

    fn supports(&self, terms: &Terms) -> Result<()> {
        self.server.supports(terms)
    }

    fn ticket(&self, key: &Arc<str>, terms: &Terms) -> Arc<dyn Ticket> {
        let subject = Subject::new(&self.names, key, self.names.next_serial(), terms.mode);
        Arc::new(ScriptTicket::new(self.server.clone(), subject, terms))
    }

    fn status<'a>(&'a self, key: &'a str) -> Reply<'a, Option<Status>> {
        Box::pin(self.server.inspect(Verb::Status, &self.names, key))
    }

    fn list<'a>(&'a self, start: &'a str) -> Reply<'a, Vec<Status>> {
        Box::pin(list::list(self, &self.server, &self.names, start))
    }

    fn evict<'a>(&'a self, key: &'a str) -> Reply<'a, Option<Status>> {
        Box::pin(async move {
            if !list::is_evictable(self.status(key).await?)? {
                return Ok(None);
            }
            self.server.inspect(Verb::Evict, &self.names, key).await
        })
    }

    fn examine(&self) -> Reply<'_, Vec<Finding>> {
        Box::pin(doctor::examine(&self.server, &self.names, doctor::SCRIPTED))
    }
}
