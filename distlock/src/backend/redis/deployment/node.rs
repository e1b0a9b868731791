//! One server, and its links: one for each runtime and lane in use.
//!
//! A connection lives and runs with the runtime that drives it, so a link shared between runtimes
//! would stall whenever its own was idle, and would cost a thread switch for each request.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::RwLock;
use redis::{Cmd, InfoDict, Value, cmd, from_redis_value_ref};
use tokio::runtime::{Handle, Id};

use crate::backend::redis::config::{Endpoint, Login};
use crate::backend::redis::connection::errors::{first_refusal, refused};
use crate::backend::redis::connection::handshake::Checks;
use crate::backend::redis::connection::notifications::Mailboxes;
use crate::backend::redis::connection::pipeline::{Manner, Payload, Replication};
use crate::backend::redis::connection::reply::Failure;
use crate::backend::redis::connection::{Link, Target};
use crate::types::error::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lane {
    Main,
    /// For what would stall or confuse the main one: `WAIT`, or `WATCH`.
    Side,
}

/// What the nodes of one deployment have in common.
#[derive(Clone)]
pub(crate) struct Dialer {
    pub(crate) login: Login,
    pub(crate) checks: Checks,
    pub(crate) mailboxes: Arc<Mailboxes>,
    /// The start of each main link's channel name; `None` where nobody is told anything.
    pub(crate) channel: Option<String>,
    pub(crate) replication: Option<Replication>,
}

impl Dialer {
    pub(crate) fn node(&self, endpoint: Endpoint) -> Arc<Node> {
        Arc::new(Node {
            target: Arc::new(Target {
                endpoint,
                login: self.login.clone(),
                checks: self.checks,
                has_hello: AtomicBool::new(false),
                mailboxes: self.mailboxes.clone(),
                is_failing: AtomicBool::new(false),
            }),
            channel: self.channel.clone(),
            replication: self.replication,
            links: RwLock::default(),
        })
    }
}

pub(crate) struct Node {
    pub(crate) target: Arc<Target>,
    channel: Option<String>,
    replication: Option<Replication>,
    links: RwLock<Vec<(Purpose, Arc<Link>)>>,
}

type Purpose = (Id, Lane);

impl Node {
    /// The replies to `commands`, none of which may be an error.
    pub(crate) async fn query(&self, commands: Vec<Cmd>) -> Result<Vec<Value>> {
        let link = self.link(Lane::Main, None)?;
        let replies = link.submit(Payload::Commands(commands), Manner::default());
        let replies = replies.await.map_err(Failure::into_error)?;
        match first_refusal(&replies) {
            Some(refusal) => Err(refused(link.endpoint(), refusal)),
            None => Ok(replies.into_sequence().unwrap_or_default()),
        }
    }

    pub(crate) fn listens(&self) -> bool {
        self.channel.is_some()
    }

    /// One section of `INFO`, or the usual ones.
    pub(crate) async fn info(&self, section: Option<&str>) -> Result<InfoDict> {
        let reply = self.query(vec![cmd("INFO").arg(section).clone()]).await?;
        let info = reply.first().and_then(|it| from_redis_value_ref(it).ok());
        Ok(info.unwrap_or_else(|| InfoDict::new("")))
    }

    /// Sends later requests over a new connection.
    pub(crate) fn retire(&self, link: &Arc<Link>) {
        self.links
            .write()
            .retain(|(_, known)| !Arc::ptr_eq(known, link));
    }

    /// Whether the server has owed some link a reply for longer than `patience`.
    pub(crate) fn is_silent_for(&self, patience: Duration) -> bool {
        let links = self.links.read();
        links
            .iter()
            .any(|(_, link)| !link.is_closed() && link.is_silent_for(patience))
    }

    /// This runtime's link. With `patience`, one that has been silent for longer is left to
    /// finish by itself, and another takes its place.
    pub(crate) fn link(&self, lane: Lane, patience: Option<Duration>) -> Result<Arc<Link>> {
        let runtime = Handle::try_current()
            .map_err(|cause| Error::config("distlock needs a tokio runtime").with_source(cause))?;
        let purpose = (runtime.id(), lane);
        let find = |links: &[(Purpose, Arc<Link>)]| {
            let (_, link) = links.iter().find(|(known, _)| *known == purpose)?;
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
        let channel = self.channel.as_ref().filter(|_| lane == Lane::Main);
        let channel = channel.map(|start| format!("{start}:{}", runtime.id()).into_bytes());
        let replication = self.replication.filter(|_| lane == Lane::Side);
        let link = Arc::new(Link::open(&runtime, &self.target, channel, replication));
        links.retain(|(known, link)| *known != purpose && !link.is_closed());
        links.push((purpose, link.clone()));
        Ok(link)
    }
}
