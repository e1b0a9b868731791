//! Groups of real Redis servers.
//!
//! Every method blocks until its change has taken effect in the whole group. It ignores servers
//! that are stopped or paused.

mod cluster;
mod redlock;
mod replicated;
mod sentinel;
mod sharding_proxy;

use std::net::SocketAddr;
use std::time::Duration;

pub use self::cluster::{Cluster, SlotMove};
pub use self::redlock::RedlockGroup;
pub use self::replicated::Replicated;
pub use self::sentinel::SentinelGroup;
pub use self::sharding_proxy::{Envoy, ShardingProxy, Twemproxy};
use crate::launch::RedisServerBuilder;
use crate::redis_server::RedisServer;
use crate::wait::wait_for_servers;

/// How to start a [`SentinelGroup`] or a [`Cluster`].
#[derive(Clone)]
pub struct GroupOptions {
    /// How to start each server that holds data.
    pub server: RedisServerBuilder,
    /// The number of replicas of each primary.
    pub replicas: usize,
    /// How long a server may be silent before it counts as failed.
    pub failure_timeout: Duration,
    pub sentinel_password: Option<&'static str>,
}

impl Default for GroupOptions {
    fn default() -> Self {
        Self {
            server: RedisServer::builder(),
            replicas: 1,
            failure_timeout: Duration::from_secs(1),
            sentinel_password: None,
        }
    }
}

impl GroupOptions {
    /// Options for tests in which no server should be found to have failed. There are no replicas,
    /// and the failure timeout is one that a loaded machine does not reach.
    pub fn steady() -> Self {
        Self {
            replicas: 0,
            failure_timeout: crate::wait::TEST_TIMEOUT,
            ..Self::default()
        }
    }
}

fn up(servers: &[RedisServer]) -> impl Iterator<Item = &RedisServer> {
    servers.iter().filter(|server| server.is_up())
}

fn addresses(servers: &[RedisServer]) -> Vec<SocketAddr> {
    servers.iter().map(RedisServer::address).collect()
}

fn host_and_port(server: &RedisServer) -> [String; 2] {
    let address = server.address();
    [address.ip().to_string(), address.port().to_string()]
}

fn index_of_port(servers: &[RedisServer], port: u16) -> Option<usize> {
    servers.iter().position(|s| s.address().port() == port)
}

/// Waits until `replica` has all that `primary` has now.
fn wait_for_replica(replica: &RedisServer, primary: &RedisServer) {
    let offset = |server: &RedisServer| server.info("master_repl_offset").parse::<u64>().unwrap();
    let goal = offset(primary);
    let online = format!("port={},state=online", replica.address().port());
    wait_for_servers("the replica catches up", || {
        let replicas: String = primary.query(&["INFO", "replication"]);
        replicas.contains(&online)
            && replica.info("master_link_status") == "up"
            && offset(replica) >= goal
    });
}
