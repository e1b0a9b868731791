//! `shared`, `permits`, `min_hold` and lists of keys.

use std::time::Duration;

use distlock::{Error, ErrorKind, Locker, distributed_lock};
use tokio::time::sleep;

use crate::support::{is_held, locker};

#[tokio::test]
async fn shared_runs_beside_a_reader_and_not_beside_a_writer() {
    #[distributed_lock(key = "k", locker = locks, shared, wait = "0s")]
    async fn read(locks: &Locker) -> Result<(), Error> {
        Ok(())
    }
    let locks = locker().await;
    let reader = locks.lock("k").shared().await.unwrap();
    read(&locks).await.unwrap();
    reader.release().await.unwrap();
    let _writer = locks.lock("k").await.unwrap();
    assert_eq!(read(&locks).await.unwrap_err().kind(), ErrorKind::Busy);
}

#[tokio::test(start_paused = true)]
async fn permits_takes_a_number_or_an_expression() {
    #[distributed_lock(key = "a", locker = locks, permits = 2, wait = "0s")]
    async fn literal(locks: &Locker) -> Result<(), Error> {
        sleep(Duration::from_secs(1)).await;
        Ok(())
    }
    #[distributed_lock(key = "b", locker = locks, permits = plan.len(), wait = "0s")]
    async fn expression(locks: &Locker, plan: &str) -> Result<(), Error> {
        sleep(Duration::from_secs(1)).await;
        Ok(())
    }
    async fn admitted<F: Future<Output = Result<(), Error>>>(call: impl Fn() -> F) -> usize {
        let outcomes = futures_util::future::join_all((0..5).map(|_| call())).await;
        outcomes.iter().flatten().count()
    }
    let locks = locker().await;
    assert_eq!(admitted(|| literal(&locks)).await, 2);
    assert_eq!(admitted(|| expression(&locks, "pro")).await, 3);
    let error = expression(&locks, "").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
}

#[tokio::test(start_paused = true)]
async fn min_hold_with_or_else_skips_a_repeat_quietly() {
    #[distributed_lock(key = "form:<id>", locker = locks, min_hold = "50s", wait = "0s", or_else = |_| false)]
    async fn submit(locks: &Locker, id: u8) -> bool {
        true
    }
    let locks = locker().await;
    assert!(submit(&locks, 1).await);
    sleep(Duration::from_secs(49)).await;
    assert!(!submit(&locks, 1).await);
    assert!(submit(&locks, 2).await);
    sleep(Duration::from_secs(2)).await;
    assert!(submit(&locks, 1).await);
}

#[tokio::test]
async fn a_list_acquires_every_key_and_equal_keys_once() {
    #[distributed_lock(key = ["acct:<from>", "acct:<to>"], locker = locks, wait = "0s")]
    async fn transfer(locks: &Locker, from: u8, to: u8) -> Result<[bool; 2], Error> {
        Ok([
            is_held(locks, "acct:1").await,
            is_held(locks, "acct:2").await,
        ])
    }
    let locks = locker().await;
    assert_eq!(transfer(&locks, 2, 1).await.unwrap(), [true, true]);
    assert_eq!(transfer(&locks, 1, 1).await.unwrap(), [true, false]);
    assert!(!is_held(&locks, "acct:1").await);
}
