//! Gets a request to the server that has its key, and sends it again where that is the cure.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use redis::{ServerError, Value};

use super::node::{Lane, Node};
use super::topology::Topology;
use crate::backend::redis::connection::Link;
use crate::backend::redis::connection::errors::{first_refusal, refused};
use crate::backend::redis::connection::pipeline::{Access, Manner, Payload};
use crate::backend::redis::connection::reply::{Failure, Outcome, Withheld};
use crate::runtime::timeout;
use crate::types::error::{Error, Result};

/// Sendings that follow each other at once; any more are paced.
const QUICK_TRIES: u32 = 4;
const PAUSE: Duration = Duration::from_millis(10);

pub(crate) struct Router {
    pub(crate) topology: Arc<dyn Topology>,
    pub(crate) timeout: Duration,
}

#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub(crate) slot: u16,
    pub(crate) access: Access,
    pub(crate) lane: Lane,
    /// How long a silent connection is trusted, if less than the request timeout.
    pub(crate) patience: Option<Duration>,
}

impl Route {
    pub(crate) fn new(slot: u16, access: Access) -> Self {
        Self {
            slot,
            access,
            lane: Lane::Main,
            patience: None,
        }
    }
}

/// How one request went.
pub(crate) struct Exchange {
    pub(crate) value: Value,
    pub(crate) link: Arc<Link>,
    /// Whether an earlier copy of it may have run.
    pub(crate) repeated: bool,
}

impl Router {
    pub(crate) async fn node(&self, slot: u16) -> Result<Arc<Node>> {
        if let Some(node) = self.topology.node(slot) {
            return Ok(node);
        }
        self.topology.next_survey().await?;
        let unserved = || Error::unavailable(format!("no server has cluster slot {slot}"));
        self.topology.node(slot).ok_or_else(unserved)
    }

    /// `payload` is called for each sending.
    pub(crate) fn send(
        &self,
        route: Route,
        mut payload: impl FnMut(&Arc<Link>) -> Payload,
    ) -> impl Future<Output = Result<Exchange>> {
        self.converse(route, move |link, manner| {
            link.submit(payload(&link), manner)
        })
    }

    /// Like `send`, for a request of several steps on one link.
    pub(crate) async fn converse<Fut: Future<Output = Outcome>>(
        &self,
        route: Route,
        mut talk: impl FnMut(Arc<Link>, Manner) -> Fut,
    ) -> Result<Exchange> {
        let mut alone = false;
        let is_fixed = self.topology.fixed().is_some();
        let mut repeated = false;
        let mut redialled = false;
        let mut importer = None;
        let mut paced_since = None;
        for tries in 1.. {
            let manner = Manner {
                access: route.access,
                alone,
                asking: importer.is_some(),
            };
            let node = match (importer.take(), self.topology.fixed()) {
                (Some(node), _) => Cow::Owned(node),
                (None, Some(node)) => Cow::Borrowed(node),
                (None, None) => Cow::Owned(self.node(route.slot).await?),
            };
            let link = node.link(route.lane, route.patience)?;
            let error = match talk(link.clone(), manner).await {
                Ok(value) => match first_refusal(&value) {
                    Some(refusal) if is_read_only(refusal) => {
                        self.leave_replica(&node, &link, &mut redialled)?
                    }
                    Some(refusal) => {
                        importer = self.follow(route.slot, &link, refusal)?;
                        refused(link.endpoint(), refusal)
                    }
                    None if is_fixed || manner.asking || self.still_serves(&node, route.slot) => {
                        return Ok(Exchange {
                            value,
                            link,
                            repeated,
                        });
                    }
                    // What a primary says after it is known to be replaced counts for nothing.
                    None => {
                        repeated = true;
                        Error::unavailable("the primary has changed")
                    }
                },
                Err(Failure::Withheld(Withheld::Replica)) => {
                    self.leave_replica(&node, &link, &mut redialled)?
                }
                Err(Failure::Withheld(Withheld::InGrace(left))) => {
                    return Err(in_grace(&link, left));
                }
                Err(Failure::Withheld(Withheld::AfterGrace)) => {
                    return Err(Error::unavailable("it is too late to put the key back"));
                }
                Err(Failure::Again) => {
                    alone = true;
                    Error::unavailable("Redis has forgotten the lock script")
                }
                // Servers close idle connections, and a request can cross with that.
                Err(Failure::Cut(error)) if !repeated => {
                    repeated = true;
                    error
                }
                Err(Failure::Unsent(error) | Failure::Cut(error) | Failure::Silent(error)) => {
                    self.topology.suspect();
                    return Err(error);
                }
                Err(Failure::Unreplicated(answer)) => {
                    self.topology.suspect();
                    return Err(unreplicated(&link, &answer));
                }
            };
            if tries >= QUICK_TRIES {
                if paced_since.get_or_insert_with(Instant::now).elapsed() > self.timeout / 2 {
                    return Err(error);
                }
                // Boxed, since it would double the size of every request.
                Box::pin(timeout::sleep(PAUSE)).await;
            }
        }
        Err(Error::unavailable("the request was sent too often"))
    }

    /// The server's name may lead to the new primary by now, so a new connection is tried once.
    /// `Ok` with the error to give if time runs out first.
    fn leave_replica(&self, node: &Node, link: &Arc<Link>, redialled: &mut bool) -> Result<Error> {
        node.retire(link);
        self.topology.suspect();
        let error = Error::unavailable(format!(
            "Redis at {} is a replica, which counts as READONLY even if it accepts writes; \
             locks need the primary",
            link.endpoint()
        ));
        match std::mem::replace(redialled, true) {
            true => Err(error),
            false => Ok(error),
        }
    }

    fn still_serves(&self, node: &Arc<Node>, slot: u16) -> bool {
        self.topology
            .node(slot)
            .is_some_and(|now| Arc::ptr_eq(&now, node))
    }

    /// `Ok` if the refusal says to try again: with the node that is importing the key, if one is.
    fn follow(&self, slot: u16, link: &Link, refusal: &ServerError) -> Result<Option<Arc<Node>>> {
        let error = || refused(link.endpoint(), refusal);
        match refusal.code() {
            code @ ("MOVED" | "ASK") => {
                let for_good = code == "MOVED";
                let store_url = refusal
                    .details()
                    .and_then(|text| text.split_once(' ')?.1.rsplit_once(':'));
                let endpoint = store_url
                    .and_then(|(host, port)| link.endpoint().beside(host, port.parse().ok()?));
                let next = self
                    .topology
                    .redirect(slot, endpoint.ok_or_else(error)?, for_good);
                let next = next.ok_or_else(|| {
                    Error::config("this server is part of a cluster; use redis+cluster://")
                        .with_source(error())
                })?;
                Ok((!for_good).then_some(next))
            }
            // The lock and its helpers are on two nodes, until their slot has moved.
            "TRYAGAIN" => Ok(None),
            _ => {
                self.topology.suspect();
                Err(error())
            }
        }
    }
}

/// Redis 6.2 wraps a script's error in a plain `ERR`.
fn is_read_only(refusal: &ServerError) -> bool {
    let details = refusal.details().unwrap_or_default();
    refusal.code() == "READONLY" || details.contains("READONLY")
}

fn in_grace(link: &Link, left: Duration) -> Error {
    Error::unavailable(format!(
        "Redis at {} has been up for less than restart_grace, and grants no lock for another \
         {left:.1?}",
        link.endpoint()
    ))
}

fn unreplicated(link: &Link, answer: &Value) -> Error {
    match answer {
        Value::Int(count) => Error::unavailable(format!(
            "only {count} replicas of Redis at {} acknowledged in time, fewer than the URL asks for",
            link.endpoint()
        )),
        Value::ServerError(refusal) => refused(link.endpoint(), refusal),
        _ => unexpected(answer),
    }
}

pub(crate) fn unexpected(value: &Value) -> Error {
    Error::unavailable(format!("Redis gave an unexpected reply: {value:?}"))
}
