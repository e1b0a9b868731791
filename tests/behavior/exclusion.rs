//! An exclusive lock has one holder at a time.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use distlock::{ErrorKind, Locker};
use distlock_test_support::{assert_busy, assert_fails, assert_free};
use tokio::task::{JoinSet, yield_now};

use crate::fixture::{Fixture, KEY};

pub async fn run_holds_the_lock_for_the_body_and_returns_its_value(fx: &Fixture) {
    let value = fx.locker.lock(KEY).run(|lease| async move {
        assert_eq!(lease.key(), KEY);
        assert!(lease.is_held());
        let peer = fx.peer.clone();
        let outsider = tokio::spawn(async move { assert_busy(&peer, KEY).await });
        outsider.await.unwrap();
        42
    });
    assert_eq!(value.await.unwrap(), 42);
    assert_free(&fx.peer, KEY).await;
    fx.assert_nothing_is_left().await;
}

pub async fn a_held_lock_is_busy_and_the_body_does_not_run(fx: &Fixture) {
    let _guard = fx.locker.lock(KEY).await.unwrap();
    for locker in [&fx.locker, &fx.peer] {
        let request = locker.lock(KEY).wait(Duration::ZERO);
        let result = request.run(|_| async { panic!("the body ran") }).await;
        assert_eq!(assert_fails(result, ErrorKind::Busy).key(), Some(KEY));
    }
}

pub async fn other_keys_stay_free(fx: &Fixture) {
    let _guard = fx.locker.lock(KEY).await.unwrap();
    assert_free(&fx.locker, "coupon:8").await;
    assert_free(&fx.peer, "coupon:70").await;
    assert_busy(&fx.peer, KEY).await;
}

pub async fn exactly_one_of_many_single_tries_wins(fx: &Fixture) {
    let mut tries = JoinSet::new();
    for locker in [&fx.locker, &fx.peer].repeat(10) {
        let locker = locker.clone();
        tries.spawn(async move { locker.lock(KEY).wait(Duration::ZERO).await });
    }
    let results = tries.join_all().await;
    let (won, lost): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
    assert_eq!(won.len(), 1);
    for result in lost {
        assert_fails(result, ErrorKind::Busy);
    }
}

pub async fn contending_tasks_lose_no_update(fx: &Fixture) {
    count_together(&[fx.locker.clone(), fx.peer.clone(), fx.another_peer().await]).await;
    fx.assert_nothing_is_left().await;
}

pub async fn contending_tasks_lose_no_update_without_local_handoff(fx: &Fixture) {
    count_together(&[fx.with_local_handoff(Duration::ZERO).await]).await;
    fx.assert_nothing_is_left().await;
}

/// Has tasks on each locker read, yield and write one counter, which only the lock makes safe.
async fn count_together(lockers: &[Locker]) {
    const TASKS: usize = 4;
    const ROUNDS: usize = 20;
    let counter = Arc::new(AtomicUsize::new(0));
    let mut tasks = JoinSet::new();
    for locker in lockers.iter().cycle().take(lockers.len() * TASKS) {
        let (locker, counter) = (locker.clone(), Arc::clone(&counter));
        tasks.spawn(async move {
            for _ in 0..ROUNDS {
                let increment = locker.lock(KEY).wait_forever().run(|_| async {
                    let seen = counter.load(SeqCst);
                    yield_now().await;
                    counter.store(seen + 1, SeqCst);
                });
                increment.await.unwrap();
            }
        });
    }
    tasks.join_all().await;
    assert_eq!(counter.load(SeqCst), lockers.len() * TASKS * ROUNDS);
}
