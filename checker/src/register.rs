//! The register is the resource that the locks protect. It keeps a counter for each key on a Redis
//! server that no fault touches, and it rejects stale fencing numbers.
//!
//! A worker updates a counter by reading it and then writing that value plus one. If an update is
//! lost, the counter ends up below the number of writes that were accepted.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::Result;
use distlock_test_support::RedisServer;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Script};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("register.lua")));

/// A worker's connection to the register.
#[derive(Clone)]
pub struct Register(MultiplexedConnection);

impl Register {
    pub async fn connect(url: &str) -> Result<Self> {
        // A timeout would fire in a worker that was frozen.
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        let client = redis::Client::open(url)?;
        Ok(Self(
            client
                .get_multiplexed_async_connection_with_config(&config)
                .await?,
        ))
    }

    /// Returns the counter, or `None` if the register has seen a higher fencing number.
    pub async fn read(&mut self, key: &str, fence: u64) -> Result<Option<u64>> {
        self.call(key, fence, None).await
    }

    /// Returns whether the write was accepted.
    pub async fn write(&mut self, key: &str, fence: u64, value: u64) -> Result<bool> {
        Ok(self.call(key, fence, Some(value)).await?.is_some())
    }

    async fn call(&mut self, key: &str, fence: u64, value: Option<u64>) -> Result<Option<u64>> {
        let mut call = SCRIPT.key(key);
        call.arg(format!("{fence:020}")).arg(value);
        Ok(call.invoke_async(&mut self.0).await?)
    }
}

/// The register's state for one key.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counter {
    pub value: u64,
    /// The number of writes that were accepted.
    pub accepted: u64,
}

/// Reads every counter of the register.
pub fn counters(server: &RedisServer) -> BTreeMap<String, Counter> {
    let counter = |key: String| {
        let (value, accepted): (Option<u64>, Option<u64>) =
            server.query(&["HMGET", &key, "value", "accepted"]);
        let (value, accepted) = (value.unwrap_or(0), accepted.unwrap_or(0));
        (key, Counter { value, accepted })
    };
    server.keys().into_iter().map(counter).collect()
}
