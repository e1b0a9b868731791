//! Sends a request to the server that has its key, and sends it again where that can help.
//!
//! | What happened | What the router does |
//! | --- | --- |
//! | `MOVED`, `ASK` or `TRYAGAIN` | It sends again, to the node that the reply names, if any. |
//! | The server is a replica. | It tries once more, on a new connection. |
//! | The primary was replaced meanwhile. | It ignores the reply, and sends to the new primary. |
//! | [`SendError::Retry`] | It sends the request again, outside any batch. |
//! | The connection closed. | It sends again, unless an earlier copy may already have run. |
//! | Any other error | It returns the error. |
//!
//! A request whose route is `at_most_once` is sent again only if it is known not to have run.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use redis::{ServerError, Value};

use super::node::{ConnectionRole, Node};
use super::topology::Topology;
use crate::backend::redis::connection::{
    Access, Connection, Payload, SendError, SendFlags, SendResult, Withheld, command_error,
    first_server_error,
};
use crate::runtime::timeout;
use crate::types::error::{Error, Result};

/// How many times a request is sent without a pause. Later tries wait for `RETRY_PAUSE`, and stop
/// after half the request timeout.
const IMMEDIATE_TRIES: u32 = 4;

const RETRY_PAUSE: Duration = Duration::from_millis(10);

pub(crate) struct Router {
    pub(crate) topology: Arc<dyn Topology>,
    /// The request timeout.
    pub(crate) timeout: Duration,
}

/// Where a request must go.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    /// The key's cluster slot. Only a cluster reads it.
    pub(crate) slot: u16,
    pub(crate) access: Access,
    pub(crate) role: ConnectionRole,
    /// If this is set, a connection that has been waiting this long for a reply is not used. It
    /// lets a request leave a dead connection before the request timeout closes that.
    pub(crate) stall_timeout: Option<Duration>,
    /// Whether the request must not run twice.
    pub(crate) at_most_once: bool,
}

impl Route {
    pub(crate) fn new(slot: u16, access: Access) -> Self {
        Self {
            slot,
            access,
            role: ConnectionRole::Shared,
            stall_timeout: None,
            at_most_once: false,
        }
    }

    /// The route of a force release. A second copy of one would take the lock from the next holder.
    pub(crate) fn for_force_release(slot: u16) -> Self {
        Self {
            at_most_once: true,
            ..Self::new(slot, Access::Write)
        }
    }
}

/// The reply to a request. It contains no server error.
pub(crate) struct Response {
    pub(crate) value: Value,
    /// The connection that carried the reply.
    pub(crate) connection: Arc<Connection>,
    /// Whether an earlier copy of the request may also have run.
    pub(crate) was_repeated: bool,
}

impl Router {
    /// The node that serves `slot`. If none is known, this waits for one topology refresh.
    pub(crate) async fn node(&self, slot: u16) -> Result<Arc<Node>> {
        if let Some(node) = self.topology.node(slot) {
            return Ok(node);
        }
        self.topology.next_refresh().await?;
        let unserved = || Error::unavailable(format!("no server has cluster slot {slot}"));
        self.topology.node(slot).ok_or_else(unserved)
    }

    /// Sends a request. `payload` builds it anew for each try, for the connection that will carry
    /// it.
    pub(crate) fn send(
        &self,
        route: Route,
        mut payload: impl FnMut(&Arc<Connection>) -> Payload,
    ) -> impl Future<Output = Result<Response>> {
        self.send_with_retry(route, move |connection, flags| {
            connection.submit(payload(&connection), flags)
        })
    }

    /// Calls `send_once` for each try, as the table above describes. A try may consist of several
    /// round trips on the connection that it is given.
    pub(crate) async fn send_with_retry<Fut: Future<Output = SendResult>>(
        &self,
        route: Route,
        mut send_once: impl FnMut(Arc<Connection>, SendFlags) -> Fut,
    ) -> Result<Response> {
        // A batch that fails as a whole is sent again, so such a request must not join one.
        let mut unbatched = route.at_most_once;
        let is_fixed = self.topology.fixed_node().is_some();
        let mut was_repeated = false;
        let mut has_reconnected = false;
        // The node that an `ASK` named, which is used for the next try only.
        let mut importing_node = None;
        let mut first_pause = None;
        for tries in 1.. {
            let flags = SendFlags {
                access: route.access,
                unbatched,
                asking: importing_node.is_some(),
            };
            let node = match (importing_node.take(), self.topology.fixed_node()) {
                (Some(node), _) => Cow::Owned(node),
                (None, Some(node)) => Cow::Borrowed(node),
                (None, None) => Cow::Owned(self.node(route.slot).await?),
            };
            let connection = node.connection(route.role, route.stall_timeout)?;
            // Each arm returns, or gives the error to report if there is no time for another try.
            let error = match send_once(connection.clone(), flags).await {
                Ok(value) => match first_server_error(&value) {
                    Some(server_error) if is_read_only(server_error) => {
                        self.leave_replica(&node, &connection, &mut has_reconnected)?
                    }
                    Some(server_error) => {
                        importing_node =
                            self.follow_redirect(route.slot, &connection, server_error)?;
                        command_error(connection.endpoint(), server_error)
                    }
                    None if is_fixed || flags.asking || self.still_serves(&node, route.slot) => {
                        return Ok(Response {
                            value,
                            connection,
                            was_repeated,
                        });
                    }
                    // This primary has been replaced, so what it granted or renewed does not count.
                    None => {
                        let error = Error::unavailable("the primary has changed");
                        if route.at_most_once {
                            return Err(error);
                        }
                        was_repeated = true;
                        error
                    }
                },
                Err(SendError::Withheld(Withheld::Replica)) => {
                    self.leave_replica(&node, &connection, &mut has_reconnected)?
                }
                Err(SendError::Withheld(Withheld::InGrace(left))) => {
                    return Err(in_grace_error(&connection, left));
                }
                Err(SendError::Withheld(Withheld::AfterGrace)) => {
                    return Err(Error::unavailable("it is too late to put the key back"));
                }
                Err(SendError::Retry) => {
                    unbatched = true;
                    Error::unavailable("Redis has forgotten the lock script")
                }
                // Servers close idle connections, and a request may be sent at just that moment.
                Err(SendError::Disconnected(error)) if !was_repeated && !route.at_most_once => {
                    was_repeated = true;
                    error
                }
                Err(
                    SendError::NotSent(error)
                    | SendError::Disconnected(error)
                    | SendError::TimedOut(error),
                ) => {
                    self.topology.request_refresh();
                    return Err(error);
                }
                Err(SendError::Unreplicated(reply)) => {
                    self.topology.request_refresh();
                    return Err(unreplicated_error(&connection, &reply));
                }
            };
            if tries >= IMMEDIATE_TRIES {
                if first_pause.get_or_insert_with(Instant::now).elapsed() > self.timeout / 2 {
                    return Err(error);
                }
                // Without the box, the timer would double the size of every request's future.
                Box::pin(timeout::sleep(RETRY_PAUSE)).await;
            }
        }
        Err(Error::unavailable("the request was sent too often"))
    }

    /// Discards a connection that leads to a replica. The host name may resolve to the new primary
    /// by now, so one new connection is worth a try.
    ///
    /// The first call returns `Ok`, with the error to report if there is no time for that try.
    fn leave_replica(
        &self,
        node: &Node,
        connection: &Arc<Connection>,
        has_reconnected: &mut bool,
    ) -> Result<Error> {
        node.discard(connection);
        self.topology.request_refresh();
        let error = Error::unavailable(format!(
            "Redis at {} is a replica, which counts as READONLY even if it accepts writes; \
             locks need the primary",
            connection.endpoint()
        ));
        match std::mem::replace(has_reconnected, true) {
            true => Err(error),
            false => Ok(error),
        }
    }

    fn still_serves(&self, node: &Arc<Node>, slot: u16) -> bool {
        self.topology
            .node(slot)
            .is_some_and(|now| Arc::ptr_eq(&now, node))
    }

    /// Returns `Ok` if `server_error` tells the client to try again, and otherwise the error for
    /// the caller. After an `ASK`, the result is the node that is importing the slot.
    fn follow_redirect(
        &self,
        slot: u16,
        connection: &Connection,
        server_error: &ServerError,
    ) -> Result<Option<Arc<Node>>> {
        let error = || command_error(connection.endpoint(), server_error);
        match server_error.code() {
            code @ ("MOVED" | "ASK") => {
                let is_permanent = code == "MOVED";
                let address = server_error
                    .details()
                    .and_then(|text| text.split_once(' ')?.1.rsplit_once(':'));
                let endpoint = address.and_then(|(host, port)| {
                    connection.endpoint().resolve(host, port.parse().ok()?)
                });
                let next = self
                    .topology
                    .redirect(slot, endpoint.ok_or_else(error)?, is_permanent);
                let next = next.ok_or_else(|| {
                    Error::config("this server is part of a cluster; use redis+cluster://")
                        .with_source(error())
                })?;
                Ok((!is_permanent).then_some(next))
            }
            // The lock and its auxiliary keys are on two nodes until their slot has finished
            // moving.
            "TRYAGAIN" => Ok(None),
            _ => {
                self.topology.request_refresh();
                Err(error())
            }
        }
    }
}

/// Also searches the text, because Redis 6.2 wraps an error inside a script in a plain `ERR`.
fn is_read_only(server_error: &ServerError) -> bool {
    let details = server_error.details().unwrap_or_default();
    server_error.code() == "READONLY" || details.contains("READONLY")
}

fn in_grace_error(connection: &Connection, left: Duration) -> Error {
    Error::unavailable(format!(
        "Redis at {} has been up for less than restart_grace, and grants no lock for another \
         {left:.1?}",
        connection.endpoint()
    ))
}

/// The error for a `reply` to `WAIT` that did not confirm enough replicas.
fn unreplicated_error(connection: &Connection, reply: &Value) -> Error {
    match reply {
        Value::Int(count) => Error::unavailable(format!(
            "only {count} replicas of Redis at {} acknowledged in time, fewer than the URL asks for",
            connection.endpoint()
        )),
        Value::ServerError(server_error) => command_error(connection.endpoint(), server_error),
        _ => unexpected_reply(reply),
    }
}

pub(crate) fn unexpected_reply(value: &Value) -> Error {
    Error::unavailable(format!("Redis gave an unexpected reply: {value:?}"))
}
