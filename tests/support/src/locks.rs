//! Helpers and assertions for locks. They use only the public interface of distlock.

use std::error::Error as _;
use std::time::{Duration, Instant};

use distlock::{Error, ErrorKind, Guard, Locker, LockerBuilder};
use tokio::task::JoinHandle;

use crate::redis_server::RedisServer;
use crate::wait::{LONG, TEST_TIMEOUT, eventually, poll_interval, soon};

/// The key of a test that needs only one.
pub const KEY: &str = "coupon:7";

/// [`KEY`] with the default prefix, which is how Redis stores it.
pub const STORED_KEY: &str = "lock:coupon:7";

/// A builder with a `ttl`, a `wait` and a request timeout that a passing test does not reach.
pub fn builder(url: &str) -> LockerBuilder {
    let builder = Locker::builder(url).ttl(LONG).wait(TEST_TIMEOUT);
    builder.request_timeout(TEST_TIMEOUT)
}

/// Connects with the settings of [`builder`].
pub async fn connect(url: &str) -> Locker {
    builder(url).connect().await.unwrap()
}

/// The error's message followed by those of its causes, as `anyhow` would print it.
pub fn error_chain(error: &Error) -> String {
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}"))
}

/// Asserts that `result` is an error of this kind, and that its [`error_chain`] contains `text`,
/// in upper or lower case. Returns that chain.
#[track_caller]
pub fn assert_fails_with<T>(result: Result<T, Error>, kind: ErrorKind, text: &str) -> String {
    let message = error_chain(&assert_fails(result, kind));
    let has_text = message.to_lowercase().contains(&text.to_lowercase());
    assert!(has_text, "{message:?} does not contain {text:?}");
    message
}

/// A little longer than `ttl`. A lease that is still held after this time must have been renewed.
pub fn past(ttl: Duration) -> Duration {
    ttl + ttl / 8
}

/// Asserts that the lease, whose `ttl` is given, lasts longer than it could without renewals.
pub async fn assert_outlasts(guard: &Guard, ttl: Duration) {
    let loss = tokio::time::timeout(past(ttl), guard.lost()).await;
    assert!(loss.is_err() && guard.is_held(), "the lease was lost");
}

/// Waits until the expiry of [`STORED_KEY`] on `server` moves to a later time.
pub async fn wait_for_renewal(server: &RedisServer) {
    let mut last = i64::MAX;
    eventually("the key is renewed", async || {
        let left = server.pttl(STORED_KEY);
        left > std::mem::replace(&mut last, left)
    })
    .await;
}

/// Waits until `keys`, which lists what a store holds, returns nothing.
pub async fn wait_until_empty(keys: impl Fn() -> Vec<String>) {
    eventually("no key is left", async || keys().is_empty()).await;
}

/// Asserts that `result` is an error of this kind, and returns the error.
#[track_caller]
pub fn assert_fails<T>(result: Result<T, Error>, kind: ErrorKind) -> Error {
    let Err(error) = result else {
        panic!("expected {kind:?}, but it succeeded");
    };
    assert_eq!(error.kind(), kind, "{error:?}");
    error
}

/// Asserts that someone holds `key` now.
pub async fn assert_busy(locker: &Locker, key: &str) {
    match locker.lock(key).wait(Duration::ZERO).await {
        Ok(_) => panic!("{key:?} should be held, but it is free"),
        Err(error) => assert_eq!(error.kind(), ErrorKind::Busy, "{error:?}"),
    }
}

/// Asserts that `key` is free now, by acquiring and releasing it.
pub async fn assert_free(locker: &Locker, key: &str) {
    assert_free_within(locker, key, Duration::ZERO).await;
}

/// Asserts that `key` becomes free promptly, as it does after a release in the background.
pub async fn assert_freed(locker: &Locker, key: &str) {
    assert_free_within(locker, key, TEST_TIMEOUT).await;
}

async fn assert_free_within(locker: &Locker, key: &str, wait: Duration) {
    match locker.lock(key).wait(wait).await {
        Ok(guard) => guard.release().await.expect("release the probe"),
        Err(error) => panic!("{key:?} should be free within {wait:?}: {error:?}"),
    }
}

/// Waits until `locker` sees `key` held, with exactly `count` waiters.
pub async fn waiters_reach(locker: &Locker, key: &str, count: usize) {
    // This does not use `eventually`, because the compiler cannot prove its future to be `Send`.
    let start = Instant::now();
    soon(&format!("{count} wait for {key:?}"), async {
        loop {
            match locker.status(key).await.expect("status") {
                Some(status) if status.waiters == count => break,
                _ => tokio::time::sleep(poll_interval(start.elapsed())).await,
            }
        }
    })
    .await;
}

/// Spawns a task that waits for `key` without a time limit, and returns its guard.
pub fn queue_up(locker: &Locker, key: &str) -> JoinHandle<Guard> {
    let (locker, key) = (locker.clone(), key.to_owned());
    tokio::spawn(async move {
        let request = locker.lock(&key).ttl(LONG).wait_forever();
        request.await.expect("the waiter gets the lock")
    })
}
