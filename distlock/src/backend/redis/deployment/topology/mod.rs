//! Knows which server has a key.
//!
//! [`Single`] is one fixed server. For Sentinel and Cluster, tasks on the background thread poll
//! the deployment from its first use on, so a request only reads the answer. A request that fails
//! asks for an early refresh, and `refresh.rs` limits how often that happens.
//!
//! # Why discovery is written by hand
//!
//! The `redis` crate has clients for both, and neither does what a lock needs. Its Sentinel client
//! does not follow a failover, so it could go on using a primary that has been replaced. Its
//! Cluster client hides which connection carried a request, and three things depend on that:
//!
//! - `WAIT` covers only the earlier writes of its own connection.
//! - A sharded subscription must be made on the node that has the lock, before the acquire.
//! - A release is certain to run after an acquire only if both use the same connection.

#[cfg(feature = "cluster")]
mod cluster;
#[cfg(any(feature = "cluster", feature = "sentinel"))]
mod refresh;
#[cfg(feature = "sentinel")]
mod sentinel;

use std::future::ready;
use std::sync::Arc;

#[cfg(feature = "cluster")]
pub(crate) use self::cluster::Cluster;
#[cfg(feature = "sentinel")]
pub(crate) use self::sentinel::Sentinels;
use super::node::Node;
use crate::backend::BackendFuture;
use crate::backend::redis::config::Endpoint;

/// The map from a key's slot to its server.
pub(crate) trait Topology: Send + Sync {
    /// The primary that serves `slot`, or `None` if none is known yet.
    fn node(&self, slot: u16) -> Option<Arc<Node>>;

    /// The only node, if it can never change. Borrowing it spares every request an update of a
    /// reference count that all threads share.
    fn fixed_node(&self) -> Option<&Arc<Node>> {
        None
    }

    /// Every known primary.
    fn nodes(&self) -> Vec<Arc<Node>>;

    /// Requests a refresh, and returns the result of the next one that ends.
    fn next_refresh(&self) -> BackendFuture<'_, ()> {
        Box::pin(ready(Ok(())))
    }

    /// Asks for an early refresh, because a request failed in a way that a failover would explain.
    fn request_refresh(&self) {}

    fn is_cluster(&self) -> bool {
        false
    }

    /// Records a server's reply that `slot` is at `endpoint`, and returns that node. `MOVED` is
    /// permanent, and `ASK` holds for one request. It returns `None` if this is not a cluster.
    fn redirect(&self, _slot: u16, _endpoint: Endpoint, _is_permanent: bool) -> Option<Arc<Node>> {
        None
    }
}

/// One server at a fixed address.
pub(crate) struct Single(pub(crate) Arc<Node>);

impl Topology for Single {
    fn fixed_node(&self) -> Option<&Arc<Node>> {
        Some(&self.0)
    }

    fn node(&self, _slot: u16) -> Option<Arc<Node>> {
        Some(self.0.clone())
    }

    fn nodes(&self) -> Vec<Arc<Node>> {
        vec![self.0.clone()]
    }
}
