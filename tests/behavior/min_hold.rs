//! With `min_hold`, a key stays locked after its body has ended.

use std::time::{Duration, Instant};

use distlock::{ErrorKind, Locker, distributed_lock};
use distlock_test_support::{
    LONG, assert_busy, assert_fails, assert_free, assert_freed, queue_up, waiters_reach,
};
use tokio::time::timeout;

use crate::fixture::{Fixture, KEY};

pub async fn a_quick_job_that_every_process_starts_runs_once(fx: &Fixture) {
    let job = |locker: &Locker| locker.lock(KEY).min_hold(LONG);
    job(&fx.locker).run(|_| async {}).await.unwrap();
    for locker in [&fx.locker, &fx.peer] {
        let late = job(locker).wait(Duration::ZERO);
        assert_fails(late.run(|_| async {}).await, ErrorKind::Busy);
    }
}

pub async fn the_lease_is_not_handed_off_to_a_waiting_task(fx: &Fixture) {
    // With so long a period, only `min_hold` can be what prevents a local hand-off.
    let locker = fx.with_local_handoff(LONG).await;
    let guard = locker.lock(KEY).min_hold(LONG).await.unwrap();
    let waiter = queue_up(&locker, KEY);
    waiters_reach(&locker, KEY, 1).await;
    guard.release().await.unwrap();
    let outcome = timeout(Duration::from_millis(300), waiter).await;
    assert!(outcome.is_err(), "the waiter ended with {outcome:?}");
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

pub async fn with_release_on_err_a_failure_frees_the_key_and_a_success_keeps_it(fx: &Fixture) {
    #[distributed_lock(key = "<key>", with(key = KEY), min_hold = LONG, release_on_err, locker = locker)]
    async fn submit(locker: Locker, form: &'static str) -> anyhow::Result<u8> {
        assert_ne!(form, "panics");
        Ok(form.parse()?)
    }
    assert!(submit(fx.locker.clone(), "wrong").await.is_err());
    assert_free(&fx.peer, KEY).await;
    assert!(
        tokio::spawn(submit(fx.locker.clone(), "panics"))
            .await
            .is_err()
    );
    assert_freed(&fx.peer, KEY).await;
    fx.assert_nothing_is_left().await;
    assert_eq!(submit(fx.locker.clone(), "7").await.unwrap(), 7);
    assert_busy(&fx.peer, KEY).await;
}
