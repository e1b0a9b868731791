//! A primary and its replicas, without Sentinels.

use super::{host_and_port, up, wait_for_replica};
use crate::launch::RedisServerBuilder;
use crate::redis_server::RedisServer;

pub struct Replicated {
    /// The first starts as the primary.
    pub servers: Vec<RedisServer>,
    primary: usize,
}

impl Replicated {
    pub fn start(replicas: usize) -> Self {
        Self::start_with(&RedisServer::builder(), replicas)
    }

    pub fn start_with(server: &RedisServerBuilder, replicas: usize) -> Self {
        let servers = Vec::from_iter((0..=replicas).map(|_| server.clone().start()));
        follow(&servers, 0);
        Self {
            servers,
            primary: 0,
        }
    }

    pub fn primary_index(&self) -> usize {
        self.primary
    }

    pub fn primary(&self) -> &RedisServer {
        &self.servers[self.primary]
    }

    /// The URL of the current primary.
    pub fn url(&self) -> String {
        self.primary().url()
    }

    pub fn keys(&self) -> Vec<String> {
        self.primary().keys()
    }

    /// Waits until the replicas have what the primary has now.
    pub fn sync(&self) {
        follow(&self.servers, self.primary);
    }

    /// Makes this server the primary, and the others its replicas. No connection is closed.
    pub fn promote(&mut self, index: usize) {
        self.servers[index].run(&["REPLICAOF", "NO", "ONE"]);
        self.primary = index;
        self.sync();
    }

    /// Restarts a server without its data, in its current role.
    pub fn restart(&mut self, index: usize) {
        restart(&mut self.servers, index, self.primary);
    }
}

/// Makes every other server a replica of `primary` that has caught up.
pub(super) fn follow(servers: &[RedisServer], primary: usize) {
    let primary = &servers[primary];
    let [host, port] = host_and_port(primary);
    let replicas = || up(servers).filter(|server| server.address() != primary.address());
    replicas().for_each(|replica| replica.run(&["REPLICAOF", &host, &port]));
    replicas().for_each(|replica| wait_for_replica(replica, primary));
}

pub(super) fn restart(servers: &mut [RedisServer], index: usize, primary: usize) {
    if index == primary {
        servers[index].restart();
    } else {
        // It is a replica from the start, so that it never accepts a write.
        let [host, port] = host_and_port(&servers[primary]);
        servers[index].restart_with(&["--replicaof", &host, &port]);
    }
    if servers[primary].is_up() {
        follow(servers, primary);
    }
}
