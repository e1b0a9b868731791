//! The resource that the locks guard: a counter for each key, on a server that no fault touches.
//!
//! An update is a read and then a write of that value plus one, so a lost one leaves the value
//! below the count of accepted writes.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::Result;
use distlock_test_support::RedisServer;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Script};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("register.lua")));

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

    /// `None` if a higher fencing number has been seen.
    pub async fn read(&mut self, key: &str, fence: u64) -> Result<Option<u64>> {
        self.call(key, fence, None).await
    }

    /// Whether it was accepted.
    pub async fn write(&mut self, key: &str, fence: u64, value: u64) -> Result<bool> {
        Ok(self.call(key, fence, Some(value)).await?.is_some())
    }

    async fn call(&mut self, key: &str, fence: u64, value: Option<u64>) -> Result<Option<u64>> {
        let mut call = SCRIPT.key(key);
        call.arg(format!("{fence:020}")).arg(value);
        Ok(call.invoke_async(&mut self.0).await?)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Cell {
    pub value: u64,
    pub accepted: u64,
}

pub fn contents(server: &RedisServer) -> BTreeMap<String, Cell> {
    let cell = |key: String| {
        let (value, accepted): (Option<u64>, Option<u64>) =
            server.query(&["HMGET", &key, "value", "accepted"]);
        let (value, accepted) = (value.unwrap_or(0), accepted.unwrap_or(0));
        (key, Cell { value, accepted })
    };
    server.keys().into_iter().map(cell).collect()
}
