//! What `status` tells about a lock.

use std::time::Duration;

use distlock::{LockRequest, Locker, Status};
use distlock_test_support::{LONG, TEST_TIMEOUT, assert_free, eventually, queue_up, waiters_reach};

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

/// How many holders the key has, once it is checked that they and `holder` name this process.
fn count_holders(status: &Status) -> usize {
    let holder = status.holder.as_ref().unwrap();
    assert_eq!(holder.pid, std::process::id());
    assert!(status.holders.iter().all(|it| it == holder), "{status:?}");
    status.holders.len()
}

/// Asserts how many holders both lockers see, and whether they see the key as released.
async fn assert_holders(fx: &Fixture, count: usize, is_released: bool) {
    for locker in [&fx.locker, &fx.peer] {
        let status = locker.status(KEY).await.unwrap().unwrap();
        let seen = (count_holders(&status), status.is_released);
        assert_eq!(seen, (count, is_released));
    }
}

pub async fn an_exclusive_lock_lists_its_holder_and_not_its_waiter(fx: &Fixture) {
    let _guard = fx.locker.lock(KEY).await.unwrap();
    let waiter = queue_up(&fx.peer, KEY);
    waiters_reach(&fx.peer, KEY, 1).await;
    assert_holders(fx, 1, false).await;
    waiter.abort();
}

/// Takes the key once on one locker and five times on the other, and then releases each hold.
async fn assert_each_hold_is_listed(fx: &Fixture, request: fn(&Locker) -> LockRequest) {
    let mut guards = Vec::new();
    for locker in [&fx.peer].into_iter().chain([&fx.locker; 5]) {
        guards.push(request(locker).await.unwrap());
        assert_holders(fx, guards.len(), false).await;
    }
    while let Some(guard) = guards.pop() {
        assert_holders(fx, guards.len() + 1, false).await;
        guard.release().await.unwrap();
    }
    fx.assert_nothing_is_left().await;
}

pub async fn every_reader_is_listed(fx: &Fixture) {
    assert_each_hold_is_listed(fx, |locker| locker.lock(KEY).shared()).await;
}

pub async fn every_permit_is_listed(fx: &Fixture) {
    assert_each_hold_is_listed(fx, |locker| locker.lock(KEY).permits(6)).await;
}

pub async fn list_and_force_release_show_every_reader(fx: &Fixture) {
    let _first = fx.locker.lock(KEY).shared().await.unwrap();
    let _second = fx.locker.lock(KEY).shared().await.unwrap();
    assert_eq!(count_holders(&fx.peer.list("").await.unwrap()[0]), 2);
    let evicted = fx.peer.force_release(KEY).await.unwrap().unwrap();
    assert_eq!(count_holders(&evicted), 2);
    let _next = fx.peer.lock(KEY).shared().await.unwrap();
    assert_holders(fx, 1, false).await;
}

pub async fn a_key_that_is_kept_for_min_hold_is_shown_as_released(fx: &Fixture) {
    let guard = fx.locker.lock(KEY).min_hold(LONG).await.unwrap();
    assert_holders(fx, 1, false).await;
    guard.release().await.unwrap();
    assert_holders(fx, 1, true).await;
    let evicted = fx.peer.force_release(KEY).await.unwrap().unwrap();
    assert!(evicted.is_released);

    let _next = fx.locker.lock(KEY).await.unwrap();
    assert_holders(fx, 1, false).await;
}

pub async fn list_shows_a_key_that_is_kept_for_min_hold_as_released(fx: &Fixture) {
    let guard = fx.locker.lock(KEY).min_hold(LONG).await.unwrap();
    guard.release().await.unwrap();
    assert!(fx.peer.list("").await.unwrap()[0].is_released);
}

pub async fn a_key_with_several_holders_is_released_once_all_have_ended(fx: &Fixture) {
    let kinds: [fn(LockRequest) -> LockRequest; 2] = [LockRequest::shared, |it| it.permits(2)];
    for kind in kinds {
        let first = kind(fx.locker.lock(KEY)).min_hold(LONG).await.unwrap();
        let second = kind(fx.peer.lock(KEY)).min_hold(LONG).await.unwrap();
        first.release().await.unwrap();
        assert_holders(fx, 2, false).await;
        second.release().await.unwrap();
        assert_holders(fx, 2, true).await;
        fx.peer.force_release(KEY).await.unwrap();
    }
}
