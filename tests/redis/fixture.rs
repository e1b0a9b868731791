//! Lockers and assertions that the tests of several deployments share.

use std::time::Duration;

use distlock::{Error, ErrorKind, Guard, Locker};
use distlock_test_support::{
    Cluster, GroupOptions, RedisServerBuilder, SentinelGroup, TEST_TIMEOUT, assert_busy,
    assert_outlasts, builder, eventually, queue_up, soon, waiters_reach,
};
pub use distlock_test_support::{
    KEY, STORED_KEY, assert_fails_with, wait_for_renewal, wait_until_empty,
};
use tokio::task::JoinHandle;

/// A `ttl` that a test can wait out. The lease is renewed each second, so it survives as long as
/// the machine delays no renewal by nearly two seconds.
pub const SHORT_TTL: Duration = Duration::from_secs(3);

/// A `ttl` that outlasts an election, and whose first renewal still comes well within [`TEST_TIMEOUT`].
pub const FAILOVER_TTL: Duration = Duration::from_secs(24);

/// The request timeout of tests that wait for a request to time out.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn try_connect(url: &str, request_timeout: Duration) -> Result<Locker, Error> {
    let connecting = builder(url).request_timeout(request_timeout).connect();
    soon("connect returns", connecting).await
}

/// Connects with a request timeout above [`TEST_TIMEOUT`], so that a test cannot pass by waiting for a
/// request to time out.
///
/// The timeout is not much higher, because the exit of this process waits for up to twice that long
/// for releases whose server has been stopped.
pub async fn connect(url: &str) -> Locker {
    try_connect(url, TEST_TIMEOUT + Duration::from_secs(2))
        .await
        .unwrap()
}

pub async fn connect_with_short_timeout(url: &str) -> Locker {
    try_connect(url, SHORT_TIMEOUT).await.unwrap()
}

pub async fn try_once(locker: &Locker, key: &str) -> Result<Guard, Error> {
    soon("a single try ends", locker.lock(key).wait(Duration::ZERO)).await
}

/// Asserts that connecting fails with a `Config` error that contains `text`, and returns its
/// message.
pub async fn assert_config_error(url: &str, text: &str) -> String {
    println!("{url}");
    assert_fails_with(
        try_connect(url, TEST_TIMEOUT).await,
        ErrorKind::Config,
        text,
    )
}

/// Asserts that a lease of [`SHORT_TTL`] lasts longer than it could without renewals.
pub async fn assert_outlasts_its_ttl(guard: &Guard) {
    assert_outlasts(guard, SHORT_TTL).await;
}

/// One locker that holds [`KEY`], and another that waits for it in the server's wait queue.
pub struct Contention {
    pub holder: Locker,
    pub guard: Guard,
    fence: u64,
    waiter: JoinHandle<Guard>,
}

impl Contention {
    pub async fn start(url: &str, ttl: Duration) -> Self {
        let holder = connect_with_short_timeout(url).await;
        let guard = holder.lock(KEY).ttl(ttl).await.unwrap();
        let fence = guard.fence().await.unwrap();
        let waiter = queue_up(&connect_with_short_timeout(url).await, KEY);
        waiters_reach(&holder, KEY, 1).await;
        Self {
            holder,
            guard,
            fence,
            waiter,
        }
    }

    /// Asserts that the holder has kept the lock until now, and that its release passes the lock to
    /// the waiter, with a higher fence.
    pub async fn assert_hands_off(self) {
        assert!(self.guard.is_held() && !self.waiter.is_finished());
        eventually("the holder reaches the server", async || {
            self.holder.status(KEY).await.is_ok() && self.guard.fence().await.is_ok()
        })
        .await;
        let fence = self.guard.fence().await.unwrap();
        assert!(fence > self.fence);
        self.guard.release().await.unwrap();

        let next = soon("the waiter acquires", self.waiter).await.unwrap();
        assert_busy(&self.holder, KEY).await;
        assert!(next.fence().await.unwrap() > fence);
        next.release().await.unwrap();
    }
}

/// Asserts that a holder and a waiter follow a Sentinel failover among servers of this kind.
pub async fn assert_follows_a_failover(server: RedisServerBuilder) {
    let mut group = SentinelGroup::start_with(&GroupOptions {
        server,
        ..GroupOptions::default()
    });
    let contention = Contention::start(&group.url(), FAILOVER_TTL).await;
    group.sync();
    group.kill_primary();
    contention.assert_hands_off().await;
}

/// Asserts that a holder and a waiter follow their key's slot in a cluster of servers of this kind.
pub async fn assert_follows_a_moved_slot(server: RedisServerBuilder) {
    let cluster = Cluster::start_with(&GroupOptions {
        server,
        ..GroupOptions::steady()
    });
    let contention = Contention::start(&cluster.url(), FAILOVER_TTL).await;
    let slot = cluster.slot(STORED_KEY);
    cluster.move_slot(slot, (cluster.owner(slot) + 1) % 3);
    contention.assert_hands_off().await;
}
