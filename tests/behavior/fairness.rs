//! For backends that keep a wait queue in the store: processes are served in order of arrival.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use distlock_test_support::{assert_busy, assert_freed, eventually, queue_up, soon, waiters_reach};
use tokio::task::{JoinSet, yield_now};

use crate::expiry::assert_waiter_gets_its_ttl;
use crate::fixture::{Fixture, KEY};

pub async fn processes_are_served_in_order(fx: &Fixture) {
    let mut guard = fx.locker.lock(KEY).await.unwrap();
    let mut waiters = Vec::new();
    for position in 1..=4 {
        waiters.push(queue_up(&fx.another_peer().await, KEY));
        waiters_reach(&fx.locker, KEY, position).await;
    }
    // A waiter that was served too early would keep the lock, so the one awaited here would time out.
    for waiter in waiters {
        guard.release().await.unwrap();
        guard = soon("the next waiter acquires", waiter).await.unwrap();
    }
    guard.release().await.unwrap();
    fx.assert_nothing_is_left().await;
}

pub async fn a_releaser_cannot_acquire_again_ahead_of_a_waiter(fx: &Fixture) {
    let guard = fx.locker.lock(KEY).await.unwrap();
    let waiter = queue_up(&fx.peer, KEY);
    waiters_reach(&fx.locker, KEY, 1).await;
    guard.release().await.unwrap();
    assert_busy(&fx.locker, KEY).await;
    assert!(soon("the waiter acquires", waiter).await.unwrap().is_held());
}

pub async fn a_lock_handed_off_to_another_process_gets_that_waiters_ttl(fx: &Fixture) {
    assert_waiter_gets_its_ttl(fx, &fx.peer, &fx.locker).await;
}

pub async fn a_busy_process_does_not_starve_another(fx: &Fixture) {
    let busy = Arc::new(AtomicBool::new(false));
    let mut tasks = JoinSet::<()>::new();
    for _ in 0..8 {
        let (locker, busy) = (fx.locker.clone(), Arc::clone(&busy));
        tasks.spawn(async move {
            loop {
                let call = locker.lock(KEY).wait_forever().run(|_| yield_now());
                call.await.unwrap();
                busy.store(true, SeqCst);
            }
        });
    }
    for _ in 0..5 {
        eventually("one of the tasks acquires", async || {
            busy.swap(false, SeqCst)
        })
        .await;
        assert_freed(&fx.peer, KEY).await;
    }
    assert!(tasks.try_join_next().is_none(), "a task panicked");
}
