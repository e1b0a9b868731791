//! Waiting for a held lock, and giving up.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use distlock::ErrorKind;
use distlock_test_support::{
    assert_busy, assert_fails, assert_free, assert_freed, queue_up, soon, waiters_reach,
};
use tokio::task::JoinSet;

use crate::fixture::{Fixture, KEY};

const WAIT: Duration = Duration::from_millis(200);

pub async fn a_waiter_gets_the_lock_once_it_is_released(fx: &Fixture) {
    for locker in [&fx.locker, &fx.peer] {
        let guard = fx.locker.lock(KEY).await.unwrap();
        let waiter = queue_up(locker, KEY);
        waiters_reach(locker, KEY, 1).await;
        assert!(!waiter.is_finished());

        guard.release().await.unwrap();
        let next = soon("the waiter acquires", waiter).await.unwrap();
        assert_busy(&fx.locker, KEY).await;
        next.release().await.unwrap();
    }
    fx.assert_nothing_is_left().await;
}

pub async fn wait_does_not_end_early_even_with_a_shorter_ttl(fx: &Fixture) {
    let _guard = fx.locker.lock(KEY).await.unwrap();
    for locker in [&fx.locker, &fx.peer] {
        let start = Instant::now();
        let result = locker.lock(KEY).ttl(WAIT / 4).wait(WAIT).await;
        assert_fails(result, ErrorKind::Busy);
        assert!(start.elapsed() >= WAIT, "ended at {:?}", start.elapsed());
    }
}

pub async fn tasks_of_one_process_are_served_in_order(fx: &Fixture) {
    let guard = fx.peer.lock(KEY).await.unwrap();
    let order = Arc::new(Mutex::new(Vec::new()));
    let mut tasks = JoinSet::new();
    for position in 0..8 {
        let (locker, order) = (fx.locker.clone(), Arc::clone(&order));
        tasks.spawn(async move {
            let body = |_| async { order.lock().unwrap().push(position) };
            locker.lock(KEY).wait_forever().run(body).await.unwrap();
        });
        waiters_reach(&fx.locker, KEY, position + 1).await;
    }
    guard.release().await.unwrap();
    tasks.join_all().await;
    assert_eq!(*order.lock().unwrap(), Vec::from_iter(0..8));
}

pub async fn a_waiter_that_gave_up_leaves_nothing(fx: &Fixture) {
    let guard = fx.locker.lock(KEY).await.unwrap();
    assert_fails(fx.peer.lock(KEY).wait(WAIT).await, ErrorKind::Busy);
    waiters_reach(&fx.locker, KEY, 0).await;
    guard.release().await.unwrap();
    assert_free(&fx.locker, KEY).await;
    fx.assert_nothing_is_left().await;
}

pub async fn the_next_waiter_replaces_a_dropped_head_waiter(fx: &Fixture) {
    let guard = fx.locker.lock(KEY).await.unwrap();
    let first = queue_up(&fx.peer, KEY);
    waiters_reach(&fx.peer, KEY, 1).await;
    let second = queue_up(&fx.peer, KEY);
    waiters_reach(&fx.peer, KEY, 2).await;

    first.abort();
    waiters_reach(&fx.peer, KEY, 1).await;
    guard.release().await.unwrap();
    let next = soon("the second acquires", second).await.unwrap();
    next.release().await.unwrap();
}

pub async fn a_waiter_dropped_during_a_hand_off_frees_the_lock(fx: &Fixture) {
    for locker in [&fx.locker, &fx.peer] {
        let guard = fx.locker.lock(KEY).await.unwrap();
        let mut waiter = Box::pin(locker.lock(KEY).into_future());
        tokio::select! {
            _ = &mut waiter => panic!("the lock is held"),
            () = waiters_reach(locker, KEY, 1) => {}
        }
        guard.release().await.unwrap();
        drop(waiter);
        assert_freed(&fx.locker, KEY).await;
    }
}
