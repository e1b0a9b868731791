//! The backend for one server, one Sentinel group or one cluster, through the script.

use std::sync::Arc;

use super::names::Names;
use super::op::Subject;
use super::server::Server;
use super::ticket::ScriptTicket;
use crate::backend::{Backend, Profile, Reply, Ticket};
use crate::status::Status;
use crate::terms::Terms;

pub(super) struct Scripted {
    pub(super) server: Arc<Server>,
    pub(super) names: Arc<Names>,
}

impl Backend for Scripted {
    fn profile(&self) -> Profile {
        Profile::server(true)
    }

    fn probe(&self) -> Reply<'_, ()> {
        Box::pin(self.server.probe())
    }

    fn ticket(&self, key: &Arc<str>, terms: &Terms) -> Arc<dyn Ticket> {
        let subject = Subject::new(&self.names, key, self.names.next_serial(), terms.mode);
        Arc::new(ScriptTicket::new(self.server.clone(), subject, terms))
    }

    fn status<'a>(&'a self, key: &'a str) -> Reply<'a, Option<Status>> {
        Box::pin(self.server.status(&self.names, key))
    }
}
