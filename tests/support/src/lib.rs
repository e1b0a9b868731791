//! Support code for distlock's integration tests: real servers, a proxy that injects network
//! faults, child processes, assertions about locks, and ways to wait for a condition.

mod acl;
mod certificates;
mod group;
mod launch;
mod locks;
mod outage;
mod port;
mod process;
mod programs;
mod proxy;
mod redis_server;
pub mod relay;
pub mod release;
mod runtime;
#[cfg(feature = "stores")]
mod stores;
mod wait;

pub use acl::as_acl_user;
pub use certificates::Certificates;
pub use group::{
    Cluster, Envoy, GroupOptions, RedlockGroup, Replicated, SentinelGroup, ShardingProxy, SlotMove,
    Twemproxy,
};
pub use launch::{RedisServerBuilder, with_option};
pub use locks::{
    KEY, STORED_KEY, assert_busy, assert_fails, assert_fails_with, assert_free, assert_freed,
    assert_outlasts, builder, connect, error_chain, past, queue_up, wait_for_renewal,
    wait_until_empty, waiters_reach,
};
pub use outage::{assert_only_an_outage_ends_the_wait, assert_starts_and_degrades};
pub use port::ReservedPort;
pub use process::{Process, TestProcess, is_child, send_signal};
pub use proxy::{Proxy, RequestFault};
pub use redis_server::RedisServer;
pub use runtime::{Flavor, on_new_runtime};
#[cfg(feature = "stores")]
pub use stores::{
    Ensemble, EtcdCluster, LeaseTable, Outage, PgBouncer, Space, Store, zookeeper_java,
};
pub use wait::{
    LONG, SLOW_WORK_TIMEOUT, TEST_TIMEOUT, eventually, eventually_blocking, eventually_slow, soon,
    within,
};
