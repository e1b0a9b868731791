//! What distlock's integration tests share: real servers, a faulty link, child processes,
//! and ways to wait on a condition.

mod acl;
mod certificates;
mod group;
mod launch;
mod locks;
mod port;
mod process;
mod programs;
mod proxy;
mod redis_server;
mod runtime;
#[cfg(feature = "stores")]
mod stores;
mod wait;

pub use acl::as_acl_user;
pub use certificates::Certificates;
pub use group::{Cluster, GroupOptions, Quorum, Replicated, SentinelGroup, SlotMove, Twemproxy};
pub use launch::{RedisServerBuilder, with_option};
pub use locks::{assert_busy, assert_fails, assert_free, assert_freed, queue_up, waiters_reach};
pub use port::ReservedPort;
pub use process::{Process, TestProcess, is_child};
pub use proxy::{Proxy, Trap};
pub use redis_server::RedisServer;
pub use runtime::{Flavor, on_new_runtime};
#[cfg(feature = "stores")]
pub use stores::{Ensemble, Space, Store, zookeeper_java};
pub use wait::{LONG, PATIENCE, eventually, eventually_blocking, soon};
