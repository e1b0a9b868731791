//! One Redis server with two clients, of which one connects through a proxy that injects faults.

use std::time::Duration;

use distlock::{Guard, Locker};
pub use distlock_test_support::{KEY, STORED_KEY, connect};
use distlock_test_support::{
    LONG, Proxy, RedisServer, TEST_TIMEOUT, assert_freed, builder, eventually, wait_until_empty,
};

/// A `ttl` that a test can wait out. The lease is renewed each second, so it survives as long as
/// the machine delays no renewal by nearly two seconds.
pub const SHORT_TTL: Duration = Duration::from_secs(3);

/// The request timeout of tests that wait for a request to time out.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Fixture {
    /// Reaches the server through `proxy`.
    pub faulty: Locker,
    /// Connects directly, and stands for another process.
    pub direct: Locker,
    pub proxy: Proxy,
    pub server: RedisServer,
}

impl Fixture {
    pub async fn start() -> Self {
        Self::with_request_timeout(TEST_TIMEOUT).await
    }

    pub async fn with_request_timeout(timeout: Duration) -> Self {
        let server = RedisServer::start();
        let proxy = Proxy::start(server.address());
        let faulty = builder(&format!("redis://{}", proxy.address())).request_timeout(timeout);
        let faulty = faulty.connect().await.unwrap();
        // This opens the connection and loads the script, so that the next request is the one that
        // the test means to disturb.
        assert_freed(&faulty, "warm-up").await;
        Self {
            faulty,
            direct: connect(&server.url()).await,
            proxy,
            server,
        }
    }

    pub async fn wait_for_key(&self) {
        eventually("the key is set", async || self.server.exists(STORED_KEY)).await;
    }

    pub async fn wait_until_key_is_gone(&self) {
        eventually("the key is gone", async || !self.server.exists(STORED_KEY)).await;
    }

    /// Deletes the key, as an expiry would, and acquires it with `direct`.
    pub async fn replace_holder(&self) -> Successor {
        self.server.run(&["DEL", STORED_KEY]);
        self.acquire_next().await
    }

    /// Waits for the lock with `direct`.
    pub async fn acquire_next(&self) -> Successor {
        let guard = self.direct.lock(KEY).await.unwrap();
        let value = holder(&self.server);
        Successor { guard, value }
    }
}

/// The next holder of the lock. The previous holder must not change its key.
pub struct Successor {
    guard: Guard,
    value: Option<Vec<u8>>,
}

impl Successor {
    /// Asserts that the key still has this holder and its long expiry, and then releases it.
    pub async fn assert_untouched(self, server: &RedisServer) {
        assert_eq!(holder(server), self.value);
        assert!(
            has_long_expiry(server),
            "{} ms left",
            server.pttl(STORED_KEY)
        );
        self.guard.release().await.unwrap();
    }
}

/// The key's value, without the `+` that is appended when someone waits.
fn holder(server: &RedisServer) -> Option<Vec<u8>> {
    let value = server.get(STORED_KEY)?;
    Some(value.strip_suffix(b"+").unwrap_or(&value).to_vec())
}

/// Whether the key expires in about [`LONG`], and not within one of the shorter `ttl`s.
pub fn has_long_expiry(server: &RedisServer) -> bool {
    i128::from(server.pttl(STORED_KEY)) > (LONG / 2).as_millis() as i128
}

pub async fn wait_for_empty_server(server: &RedisServer) {
    wait_until_empty(|| server.keys()).await;
}

/// Waits until no script has run for half of [`SHORT_TTL`]. A lease of that `ttl` is renewed more
/// often, so this never happens while there is one.
pub async fn wait_until_renewals_stop(server: &RedisServer) {
    eventually("the traffic stops", async || {
        let before = server.script_calls();
        tokio::time::sleep(SHORT_TTL / 2).await;
        server.script_calls() == before
    })
    .await;
}
