//! Gets a request to its server, and sends it again where that is the cure.

use std::sync::Arc;
use std::time::Duration;

use redis::Value;

use super::connection::refused;
use super::link::Link;
use super::node::Node;
use super::pipeline::{Failure, Payload};
use crate::error::{Error, Result};

pub(super) struct Router {
    node: Node,
}

/// How one request went.
pub(super) struct Exchange {
    pub(super) value: Value,
    pub(super) link: Arc<Link>,
    /// Whether an earlier copy of it may have run.
    pub(super) repeated: bool,
}

impl Router {
    pub(super) fn new(node: Node) -> Self {
        Self { node }
    }

    /// `payload` is called for each sending.
    pub(super) async fn send(
        &self,
        patience: Option<Duration>,
        mut payload: impl FnMut(&Arc<Link>) -> Payload,
    ) -> Result<Exchange> {
        let (mut alone, mut repeated) = (false, false);
        for _ in 0..4 {
            let link = self.node.link(patience)?;
            match link.submit(payload(&link), alone).await {
                Ok(value) => {
                    if let Some(refusal) = first_refusal(&value) {
                        // The name may lead to the new primary by now.
                        if refusal.code() == "READONLY" {
                            self.node.retire(&link);
                        }
                        return Err(refused(link.endpoint(), refusal));
                    }
                    return Ok(Exchange {
                        value,
                        link,
                        repeated,
                    });
                }
                Err(Failure::Again) => alone = true,
                // Servers close idle connections, and a request can cross with that.
                Err(Failure::Cut(_)) if !repeated => repeated = true,
                Err(Failure::Unsent(error) | Failure::Cut(error) | Failure::Silent(error)) => {
                    return Err(error);
                }
            }
        }
        Err(Error::unavailable("Redis keeps forgetting the lock script"))
    }
}

fn first_refusal(value: &Value) -> Option<&redis::ServerError> {
    match value {
        Value::ServerError(refusal) => Some(refusal),
        Value::Array(values) => values.iter().find_map(first_refusal),
        _ => None,
    }
}

pub(super) fn unexpected(value: &Value) -> Error {
    Error::unavailable(format!("Redis gave an unexpected reply: {value:.200?}"))
}
