//! Which server has a key.

#[cfg(feature = "cluster")]
pub(crate) mod cluster;
#[cfg(any(feature = "cluster", feature = "sentinel"))]
mod refresh;
#[cfg(feature = "sentinel")]
pub(crate) mod sentinel;

use std::future::ready;
use std::sync::Arc;

use super::node::Node;
use crate::backend::BackendFuture;
use crate::backend::redis::config::Endpoint;

pub(crate) trait Topology: Send + Sync {
    /// `None` until it has been found out.
    fn node(&self, slot: u16) -> Option<Arc<Node>>;

    /// The one node, where there can be no other. Borrowing it keeps threads off its count.
    fn fixed(&self) -> Option<&Arc<Node>> {
        None
    }

    /// Every primary.
    fn nodes(&self) -> Vec<Arc<Node>>;

    /// Resolves when the next look at the deployment ends.
    fn next_survey(&self) -> BackendFuture<'_, ()> {
        Box::pin(ready(Ok(())))
    }

    /// A request has failed in a way that a change of primary would explain.
    fn suspect(&self) {}

    fn is_cluster(&self) -> bool {
        false
    }

    /// Follows a server's word that `slot` is at `endpoint`: from now on, or for one request.
    fn redirect(&self, _slot: u16, _endpoint: Endpoint, _for_good: bool) -> Option<Arc<Node>> {
        None
    }
}

pub(crate) struct Single(pub(crate) Arc<Node>);

impl Topology for Single {
    fn fixed(&self) -> Option<&Arc<Node>> {
        Some(&self.0)
    }
    fn node(&self, _slot: u16) -> Option<Arc<Node>> {
        Some(self.0.clone())
    }

    fn nodes(&self) -> Vec<Arc<Node>> {
        vec![self.0.clone()]
    }
}
