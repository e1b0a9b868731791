//! What a server says about itself in its reply to `HELLO` or `ROLE`.

use redis::{Value, from_redis_value_ref};

pub(super) struct Hello {
    server: String,
    mode: String,
    version: String,
    pub(super) is_replica: bool,
}

impl Hello {
    /// Returns `None` if `reply` is not a list of fields, such as an error or a reply to `PING`.
    pub(super) fn parse(reply: &Value) -> Option<Self> {
        let field = |name: &str| -> Option<String> {
            let is_named = |key: &Value| match key {
                Value::BulkString(key) => key == name.as_bytes(),
                Value::SimpleString(key) => key == name,
                _ => false,
            };
            let (_, value) = reply.as_map_iter()?.find(|(key, _)| is_named(key))?;
            from_redis_value_ref(value).ok()
        };
        reply.as_map_iter().map(|_| Self {
            server: field("server").unwrap_or_default(),
            mode: field("mode").unwrap_or_default(),
            version: field("version").unwrap_or_default(),
            is_replica: matches!(field("role").as_deref(), Some("replica" | "slave")),
        })
    }

    /// Whether a real server replied. A proxy that handles `HELLO` itself, as Envoy does, gives its
    /// own name.
    pub(super) fn is_server(&self) -> bool {
        ["redis", "valkey"].contains(&&*self.server)
    }

    pub(super) fn is_envoy(&self) -> bool {
        self.server.starts_with("envoy")
    }

    pub(super) fn is_standalone_server(&self) -> bool {
        self.is_server() && self.mode == "standalone"
    }

    /// Whether this is a cluster node with sharded channels, which came in Redis 7.0.
    pub(super) fn has_shard_channels(&self) -> bool {
        let major = self.version.split('.').next();
        self.mode == "cluster" && major.and_then(|it| it.parse::<u32>().ok()) >= Some(7)
    }
}

/// Whether a reply to `ROLE` or `HELLO` is a replica's. It is `None` for any other reply.
pub(super) fn shows_replica(reply: &Value) -> Option<bool> {
    match reply.as_sequence() {
        Some([Value::BulkString(role), ..]) if role == b"master" => Some(false),
        Some([Value::BulkString(role), ..]) if role == b"slave" || role == b"replica" => Some(true),
        Some([Value::Array(_), ..]) => None,
        _ => Hello::parse(reply).map(|hello| hello.is_replica),
    }
}
