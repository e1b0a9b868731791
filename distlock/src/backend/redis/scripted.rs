//! The backend for one server, one Sentinel group or one cluster, through the script.

use std::sync::Arc;

use super::names::Names;
use super::op::{Subject, Verb};
use super::server::Server;
use super::ticket::ScriptTicket;
use super::{census, examine};
use crate::backend::{Backend, Profile, Reply, Ticket};
use crate::error::Result;
use crate::finding::Finding;
use crate::status::Status;
use crate::terms::Terms;

pub(super) struct Scripted {
    pub(super) server: Arc<Server>,
    pub(super) names: Arc<Names>,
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
        Box::pin(census::list(self, &self.server, &self.names, start))
    }

    fn evict<'a>(&'a self, key: &'a str) -> Reply<'a, Option<Status>> {
        Box::pin(async move {
            if !census::is_evictable(self.status(key).await?)? {
                return Ok(None);
            }
            self.server.inspect(Verb::Evict, &self.names, key).await
        })
    }

    fn examine(&self) -> Reply<'_, Vec<Finding>> {
        Box::pin(examine::examine(
            &self.server,
            &self.names,
            examine::SCRIPTED,
        ))
    }
}
