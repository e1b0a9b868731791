//! What `memory://` promises beyond the suite.

use std::future::pending;
use std::time::Duration;

use distlock::{ErrorKind, Locker};
use distlock_test_support::{assert_busy, assert_fails, assert_free};
use tokio::time::Instant;

use crate::fixture::KEY;

const HOUR: Duration = Duration::from_secs(3600);

async fn connect() -> Locker {
    Locker::connect("memory://").await.unwrap()
}

#[tokio::test]
async fn each_connect_is_a_store_of_its_own() {
    let locker = connect().await;
    let _guard = locker.lock(KEY).await.unwrap();
    assert_busy(&locker.clone(), KEY).await;
    assert_free(&connect().await, KEY).await;
}

#[tokio::test(start_paused = true)]
async fn wait_follows_paused_time() {
    let locker = connect().await;
    let guard = locker.lock(KEY).await.unwrap();
    let start = Instant::now();
    assert_fails(locker.lock(KEY).wait(HOUR).await, ErrorKind::Busy);
    assert_eq!(start.elapsed().as_secs(), HOUR.as_secs());
    assert!(guard.is_held());
}

#[tokio::test(start_paused = true)]
async fn max_hold_follows_paused_time() {
    let locker = connect().await;
    let start = Instant::now();
    let call = locker.lock(KEY).max_hold(HOUR).run(|_| pending::<()>());
    assert_fails(call.await, ErrorKind::Lost);
    assert!((HOUR * 9 / 10..HOUR * 11 / 10).contains(&start.elapsed()));
    assert_free(&locker, KEY).await;
}
