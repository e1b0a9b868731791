//! One Redis server, reached both directly and over a faulty link.

use std::time::Duration;

use distlock::{Guard, Locker};
use distlock_test_support::{LONG, PATIENCE, Proxy, RedisServer, assert_free, eventually};

pub const KEY: &str = "coupon:7";
/// [`KEY`] as the server knows it.
pub const STORED: &str = "lock:coupon:7";

/// Short enough to outlast, and long enough to renew on a loaded machine.
pub const SHORT_TTL: Duration = Duration::from_millis(1500);

/// For tests that wait for a request to time out.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Rig {
    /// Reaches the server through `proxy`.
    pub faulty: Locker,
    /// Another process, whose link is sound.
    pub direct: Locker,
    pub proxy: Proxy,
    pub server: RedisServer,
}

impl Rig {
    pub async fn start() -> Self {
        Self::with_request_timeout(PATIENCE).await
    }

    pub async fn with_request_timeout(timeout: Duration) -> Self {
        let server = RedisServer::start();
        let proxy = Proxy::start(server.address());
        let faulty = Locker::builder(format!("redis://{}", proxy.address()));
        let faulty = faulty.ttl(LONG).wait(PATIENCE).request_timeout(timeout);
        let faulty = faulty.connect().await.unwrap();
        // Loads the script, so that the next request is the one that a test means to disturb.
        assert_free(&faulty, "warm-up").await;
        Self {
            faulty,
            direct: connect(&server.url()).await,
            proxy,
            server,
        }
    }

    pub async fn key_appears(&self) {
        eventually("the key is set", async || self.server.exists(STORED)).await;
    }

    pub async fn key_goes(&self) {
        eventually("the key is gone", async || !self.server.exists(STORED)).await;
    }

    /// Takes the lock from its holder, as after an expiry.
    pub async fn usurp(&self) -> Successor {
        self.server.run(&["DEL", STORED]);
        self.succeed().await
    }

    /// Waits for the lock over the sound link.
    pub async fn succeed(&self) -> Successor {
        let guard = self.direct.lock(KEY).await.unwrap();
        let value = holder(&self.server);
        Successor { guard, value }
    }
}

/// The next holder, whose lock the one before must leave alone.
pub struct Successor {
    guard: Guard,
    value: Option<Vec<u8>>,
}

impl Successor {
    pub async fn assert_untouched(self, server: &RedisServer) {
        assert_eq!(holder(server), self.value);
        assert!(has_a_long_ttl(server), "{} ms left", server.pttl(STORED));
        self.guard.release().await.unwrap();
    }
}

/// The lock's value, without the mark that a waiter may add.
fn holder(server: &RedisServer) -> Option<Vec<u8>> {
    let value = server.get(STORED)?;
    Some(value.strip_suffix(b"+").unwrap_or(&value).to_vec())
}

fn has_a_long_ttl(server: &RedisServer) -> bool {
    i128::from(server.pttl(STORED)) > (LONG / 2).as_millis() as i128
}

/// A `Locker` whose defaults keep expiry and timeouts out of a test's way.
pub async fn connect(url: &str) -> Locker {
    let builder = Locker::builder(url).ttl(LONG).wait(PATIENCE);
    builder.request_timeout(PATIENCE).connect().await.unwrap()
}

pub async fn server_empties(server: &RedisServer) {
    eventually("no key is left", async || server.keys().is_empty()).await;
}

/// Waits for a whole [`SHORT_TTL`] in which no script runs, so no such lease is being renewed.
pub async fn traffic_stops(server: &RedisServer) {
    eventually("the traffic stops", async || {
        let before = server.script_calls();
        tokio::time::sleep(SHORT_TTL).await;
        server.script_calls() == before
    })
    .await;
}
