//! Applies the ACL lines of docs/redis.md, so that tests run with the permissions it recommends.

use crate::redis_server::RedisServer;

const MANUAL: &str = include_str!("../../../docs/redis.md");

impl RedisServer {
    /// Runs the `ACL SETUSER` line that follows the line `# <comment>` in the manual.
    pub fn grant(&self, comment: &str) {
        let mut lines = MANUAL.lines();
        lines.find(|line| line.strip_prefix("# ") == Some(comment));
        let line = lines.next().expect("docs/redis.md has that comment");
        self.run(&Vec::from_iter(line.split(' ')));
    }

    /// Grants what the manual adds for a cluster of this server's version.
    pub fn grant_for_cluster(&self) {
        self.grant("Also on a Cluster");
        if self.major_version() >= 7 {
            self.grant("Also on a Cluster from Redis 7");
        }
    }

    /// The commands, keys and channels that the server's ACL has denied so far.
    pub fn denials(&self) -> Vec<String> {
        let log: Vec<std::collections::HashMap<String, redis::Value>> = self.query(&["ACL", "LOG"]);
        let objects = log.iter().map(|entry| &entry["object"]);
        let text = |object| redis::from_redis_value_ref::<Vec<u8>>(object).expect("a name");
        objects
            .map(|o| text(o).escape_ascii().to_string())
            .collect()
    }
}

/// Adds the credentials of the manual's ACL user to a URL that has none.
pub fn as_acl_user(url: &str) -> String {
    url.replacen("://", "://locks:secret@", 1)
}
