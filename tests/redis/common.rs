//! Lockers and assertions that several forms share.

use std::error::Error as _;
use std::time::Duration;

use distlock::{Error, ErrorKind, Guard, Locker};
use distlock_test_support::{
    LONG, PATIENCE, RedisServer, assert_busy, assert_fails, eventually, queue_up, soon,
    waiters_reach,
};
use tokio::task::JoinHandle;

pub const KEY: &str = "coupon:7";
/// [`KEY`] as the server knows it.
pub const STORED: &str = "lock:coupon:7";

/// Short enough to outlast, and long enough to renew on a loaded machine.
pub const SHORT_TTL: Duration = Duration::from_secs(2);
/// Outlasts an election, and is renewed within a test's patience.
pub const FAILOVER_TTL: Duration = Duration::from_secs(24);
/// For tests that wait for a request to time out.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn try_connect(url: &str, request_timeout: Duration) -> Result<Locker, Error> {
    let builder = Locker::builder(url).ttl(LONG).wait(PATIENCE);
    let connecting = builder.request_timeout(request_timeout).connect();
    soon("connect returns", connecting).await
}

/// A `Locker` for which no request times out, so a test cannot pass by sitting one out.
pub async fn connect(url: &str) -> Locker {
    try_connect(url, LONG).await.unwrap()
}

pub async fn connect_impatient(url: &str) -> Locker {
    try_connect(url, SHORT_TIMEOUT).await.unwrap()
}

pub async fn try_once(locker: &Locker, key: &str) -> Result<Guard, Error> {
    soon("a single try ends", locker.lock(key).wait(Duration::ZERO)).await
}

/// The error is of this kind, and it or one of its causes has this text.
#[track_caller]
pub fn assert_names<T>(result: Result<T, Error>, kind: ErrorKind, text: &str) -> String {
    let error = assert_fails(result, kind);
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    let message = causes.fold(error.to_string(), |all, cause| format!("{all}: {cause}"));
    let is_named = message.to_lowercase().contains(&text.to_lowercase());
    assert!(is_named, "{message:?} does not name {text:?}");
    message
}

pub async fn assert_refused(url: &str, text: &str) -> String {
    println!("{url}");
    assert_names(try_connect(url, PATIENCE).await, ErrorKind::Config, text)
}

/// A lease of [`SHORT_TTL`] lasts longer than it could without renewals.
pub async fn assert_outlasts_its_ttl(guard: &Guard) {
    let loss = tokio::time::timeout(SHORT_TTL * 3 / 2, guard.lost()).await;
    assert!(loss.is_err(), "the lease was lost");
}

pub async fn is_renewed_on(server: &RedisServer) {
    let mut last = i64::MAX;
    eventually("the expiry is put off", async || {
        let left = server.pttl(STORED);
        left > std::mem::replace(&mut last, left)
    })
    .await;
}

pub async fn empties(keys: impl Fn() -> Vec<String>) {
    eventually("no key is left", async || keys().is_empty()).await;
}

/// One process that holds [`KEY`], and another in the server's queue for it.
pub struct Contention {
    pub holder: Locker,
    pub guard: Guard,
    fence: u64,
    waiter: JoinHandle<Guard>,
}

impl Contention {
    pub async fn start(url: &str, ttl: Duration) -> Self {
        let holder = connect_impatient(url).await;
        let guard = holder.lock(KEY).ttl(ttl).await.unwrap();
        let fence = guard.fence().await.unwrap();
        let waiter = queue_up(&connect_impatient(url).await, KEY);
        waiters_reach(&holder, KEY, 1).await;
        Self {
            holder,
            guard,
            fence,
            waiter,
        }
    }

    /// The holder has kept the lock until now, and the waiter is the next to have it.
    pub async fn assert_hands_over(self) {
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
