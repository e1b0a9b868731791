//! Assertions about locks, through the public interface alone.

use std::time::Duration;

use distlock::{Error, ErrorKind, Guard, Locker};
use tokio::task::JoinHandle;

use crate::wait::{LONG, PATIENCE, POLL, soon};

/// Returns the error, which must be of this kind.
#[track_caller]
pub fn assert_fails<T>(result: Result<T, Error>, kind: ErrorKind) -> Error {
    let Err(error) = result else {
        panic!("expected {kind:?}, but it succeeded");
    };
    assert_eq!(error.kind(), kind, "{error:?}");
    error
}

/// Someone holds `key` now.
pub async fn assert_busy(locker: &Locker, key: &str) {
    match locker.lock(key).wait(Duration::ZERO).await {
        Ok(_) => panic!("{key:?} should be held, but it is free"),
        Err(error) => assert_eq!(error.kind(), ErrorKind::Busy, "{error:?}"),
    }
}

/// `key` is free now.
pub async fn assert_free(locker: &Locker, key: &str) {
    assert_free_within(locker, key, Duration::ZERO).await;
}

/// `key` is free promptly, as after a release in the background.
pub async fn assert_freed(locker: &Locker, key: &str) {
    assert_free_within(locker, key, PATIENCE).await;
}

async fn assert_free_within(locker: &Locker, key: &str, wait: Duration) {
    match locker.lock(key).wait(wait).await {
        Ok(guard) => guard.release().await.expect("release the probe"),
        Err(error) => panic!("{key:?} should be free within {wait:?}: {error:?}"),
    }
}

/// Waits until `locker` sees `key` held, with exactly `count` waiting.
pub async fn waiters_reach(locker: &Locker, key: &str, count: usize) {
    // Not `eventually`: the compiler cannot prove that its future is `Send`.
    soon(&format!("{count} wait for {key:?}"), async {
        loop {
            match locker.status(key).await.expect("status") {
                Some(status) if status.waiters == count => break,
                _ => tokio::time::sleep(POLL).await,
            }
        }
    })
    .await;
}

/// Starts a task that waits for `key` for as long as it takes.
pub fn queue_up(locker: &Locker, key: &str) -> JoinHandle<Guard> {
    let (locker, key) = (locker.clone(), key.to_owned());
    tokio::spawn(async move {
        let request = locker.lock(&key).ttl(LONG).wait_forever();
        request.await.expect("the waiter gets the lock")
    })
}
