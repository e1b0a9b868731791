//! For backends whose locks expire on the server.

use distlock::Locker;
use distlock_test_support::{LONG, TEST_TIMEOUT, queue_up, soon, waiters_reach};

use crate::fixture::{Fixture, KEY};

pub async fn status_shows_the_time_left_of_the_requested_ttl(fx: &Fixture) {
    let _default = fx.locker.lock("default").await.unwrap();
    let _longer = fx.locker.lock("longer").ttl(LONG * 2).await.unwrap();
    for (key, ttl) in [("default", LONG), ("longer", LONG * 2)] {
        let status = fx.peer.status(key).await.unwrap().unwrap();
        let left = status.time_left.unwrap();
        assert!(ttl - TEST_TIMEOUT < left && left <= ttl, "{key}: {left:?}");
    }
}

pub async fn a_lock_that_was_waited_for_gets_the_waiters_own_ttl(fx: &Fixture) {
    for locker in [&fx.locker, &fx.peer] {
        assert_waiter_gets_its_ttl(fx, locker, locker).await;
    }
}

/// Releases a lock once `observer` sees a task of `locker` wait for it. The lock must then have the
/// waiter's `ttl`, and not the longer one of its previous holder.
pub async fn assert_waiter_gets_its_ttl(fx: &Fixture, locker: &Locker, observer: &Locker) {
    let guard = fx.locker.lock(KEY).ttl(LONG * 2).await.unwrap();
    let waiter = queue_up(locker, KEY);
    waiters_reach(observer, KEY, 1).await;
    guard.release().await.unwrap();

    let next = soon("the waiter acquires", waiter).await.unwrap();
    let status = fx.locker.status(KEY).await.unwrap().unwrap();
    assert!((LONG / 2..=LONG).contains(&status.time_left.unwrap()));
    next.release().await.unwrap();
}
