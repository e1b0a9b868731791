//! What `status` tells about a lock.

use std::time::Duration;

use distlock_test_support::{TEST_TIMEOUT, assert_free, eventually, queue_up, waiters_reach};

use crate::fixture::{Fixture, KEY};

pub async fn a_free_lock_has_no_status(fx: &Fixture) {
    assert!(fx.locker.status(KEY).await.unwrap().is_none());
    assert_free(&fx.locker, KEY).await;
    assert!(fx.peer.status(KEY).await.unwrap().is_none());
    fx.assert_nothing_is_left().await;
}

pub async fn status_names_the_holder(fx: &Fixture) {
    let _guard = fx.locker.lock(KEY).await.unwrap();
    let status = fx.peer.status(KEY).await.unwrap().unwrap();
    assert_eq!((status.key.as_str(), status.waiters), (KEY, 0));
    let holder = status.holder.unwrap();
    assert_eq!(holder.pid, std::process::id());
    assert!(!holder.host.is_empty());
}

pub async fn held_for_counts_up_from_the_grant(fx: &Fixture) {
    let _guard = fx.locker.lock(KEY).await.unwrap();
    eventually("it has been held for a while", async || {
        let status = fx.peer.status(KEY).await.unwrap().unwrap();
        (Duration::from_millis(50)..TEST_TIMEOUT).contains(&status.held_for.unwrap())
    })
    .await;
}

pub async fn status_counts_each_waiting_task_once(fx: &Fixture) {
    let _guard = fx.peer.lock(KEY).await.unwrap();
    let waiters = [(); 3].map(|()| queue_up(&fx.locker, KEY));
    waiters_reach(&fx.locker, KEY, 3).await;
    // The head waiter may by now be in the store's queue too, and must not count twice.
    let status = fx.locker.status(KEY).await.unwrap().unwrap();
    assert_eq!(status.waiters, 3);
    for waiter in waiters {
        waiter.abort();
    }
    waiters_reach(&fx.locker, KEY, 0).await;
}
