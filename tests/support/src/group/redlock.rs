//! Independent Redis servers, for Redlock.

use super::{addresses, up};
use crate::launch::RedisServerBuilder;
use crate::redis_server::RedisServer;

pub struct RedlockGroup {
    pub servers: Vec<RedisServer>,
}

impl RedlockGroup {
    pub fn start(count: usize) -> Self {
        Self::start_with(&RedisServer::builder(), count)
    }

    pub fn start_with(server: &RedisServerBuilder, count: usize) -> Self {
        let servers = (0..count).map(|_| server.clone().start()).collect();
        Self { servers }
    }

    pub fn url(&self) -> String {
        let options = &self.servers[0].options;
        options.url("+redlock", &addresses(&self.servers), "")
    }

    /// The keys of all servers together.
    pub fn keys(&self) -> Vec<String> {
        up(&self.servers).flat_map(RedisServer::keys).collect()
    }

    /// On how many servers `key` exists.
    pub fn copies(&self, key: &str) -> usize {
        up(&self.servers).filter(|s| s.exists(key)).count()
    }
}
