//! One server, and its links: one for each runtime that uses it.
//!
//! A connection lives and runs with the runtime that drives it, so a link shared between runtimes
//! would stall whenever its own was idle, and would cost a thread switch for each request.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use tokio::runtime::{Handle, Id};

use super::link::{Link, Target};
use crate::error::{Error, Result};

pub(super) struct Node {
    target: Arc<Target>,
    /// The start of each link's channel name.
    channel: String,
    links: RwLock<Vec<(Id, Arc<Link>)>>,
}

impl Node {
    pub(super) fn new(target: Target, channel: String) -> Self {
        Self {
            target: Arc::new(target),
            channel,
            links: RwLock::default(),
        }
    }

    /// Sends later requests over a new connection.
    pub(super) fn retire(&self, link: &Arc<Link>) {
        self.links
            .write()
            .retain(|(_, known)| !Arc::ptr_eq(known, link));
    }

    /// This runtime's link. With `patience`, one that has been silent for longer is left to
    /// finish by itself, and another takes its place.
    pub(super) fn link(&self, patience: Option<Duration>) -> Result<Arc<Link>> {
        let runtime = Handle::try_current()
            .map_err(|cause| Error::config("distlock needs a tokio runtime").because(cause))?;
        let id = runtime.id();
        let find = |links: &[(Id, Arc<Link>)]| {
            let (_, link) = links.iter().find(|(owner, _)| *owner == id)?;
            let is_stuck = patience.is_some_and(|patience| link.is_silent_for(patience));
            (!link.is_closed() && !is_stuck).then(|| link.clone())
        };
        if let Some(link) = find(&self.links.read()) {
            return Ok(link);
        }
        let mut links = self.links.write();
        if let Some(link) = find(&links) {
            return Ok(link);
        }
        // The name outlives the link, so that a waiter keeps its place across a reconnection.
        let channel = format!("{}:{id}", self.channel).into_bytes();
        let link = Arc::new(Link::open(&runtime, &self.target, Some(channel)));
        links.retain(|(owner, link)| *owner != id && !link.is_closed());
        links.push((id, link.clone()));
        Ok(link)
    }
}
