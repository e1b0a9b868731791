//! A key that stays taken after its body.

use std::time::{Duration, Instant};

use distlock::ErrorKind;
use distlock_test_support::{LONG, assert_busy, assert_fails, assert_freed};
use tokio::task::JoinSet;

use crate::fixture::{Fixture, KEY};

pub async fn a_quick_job_that_fires_everywhere_runs_once(fx: &Fixture) {
    let job = |locker: &distlock::Locker| locker.lock(KEY).min_hold(LONG);
    job(&fx.locker).run(|_| async {}).await.unwrap();
    for locker in [&fx.locker, &fx.peer] {
        let late = job(locker).wait(Duration::ZERO);
        assert_fails(late.run(|_| async {}).await, ErrorKind::Busy);
    }
}

pub async fn the_lease_is_not_passed_to_a_waiting_task(fx: &Fixture) {
    let mut tasks = JoinSet::new();
    for _ in 0..4 {
        let request = fx.locker.lock(KEY).min_hold(LONG);
        let request = request.wait(Duration::from_millis(300));
        tasks.spawn(request.run(|_| tokio::task::yield_now()));
    }
    let runs = tasks.join_all().await.into_iter().flatten();
    assert_eq!(runs.count(), 1);
}

pub async fn the_key_comes_free_after_min_hold_and_not_before(fx: &Fixture) {
    let min_hold = Duration::from_millis(600);
    let before_the_grant = Instant::now();
    let request = fx.locker.lock(KEY).min_hold(min_hold);
    request.run(|_| async {}).await.unwrap();
    assert_freed(&fx.peer, KEY).await;
    assert!(before_the_grant.elapsed() >= min_hold);
    fx.assert_nothing_is_left().await;
}

pub async fn a_nested_min_hold_keeps_the_callers_key(fx: &Fixture) {
    let inner = |_| fx.locker.lock(KEY).min_hold(LONG).run(|_| async {});
    fx.locker.lock(KEY).run(inner).await.unwrap().unwrap();
    assert_busy(&fx.peer, KEY).await;
}
