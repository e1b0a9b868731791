//! A call re-enters a lock only if the body that holds the lock awaits that call.

use std::future::pending;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use distlock::{ErrorKind, Locker};
use distlock_test_support::{assert_busy, assert_fails, assert_fails_with, assert_free, soon};
use tokio::sync::oneshot;

use crate::fixture::{Fixture, KEY, SHORT_LEASE};

/// Runs a body that fails if another with the same flag overlaps it.
async fn run_exclusively(locker: &Locker, occupied: &AtomicBool) {
    let call = locker.lock(KEY).run(|_| async {
        assert!(!occupied.swap(true, SeqCst), "siblings overlap");
        tokio::time::sleep(Duration::from_millis(20)).await;
        occupied.store(false, SeqCst);
    });
    call.await.unwrap();
}

async fn assert_busy_for_a_spawned_task(locker: &Locker) {
    let locker = locker.clone();
    let task = tokio::spawn(async move { assert_busy(&locker, KEY).await });
    task.await.unwrap();
}

pub async fn a_nested_call_re_enters_and_leaves_the_outer_hold(fx: &Fixture) {
    let outer = fx.locker.lock(KEY).run(|lease| async move {
        let clone = fx.locker.clone();
        let inner = clone.lock(KEY).wait(Duration::ZERO);
        assert!(inner.run(|l| async move { l.is_held() }).await.unwrap());
        assert!(lease.is_held());
        assert_busy_for_a_spawned_task(&fx.peer).await;
    });
    outer.await.unwrap();
    assert_free(&fx.peer, KEY).await;
}

pub async fn a_call_re_enters_through_another_keys_body(fx: &Fixture) {
    let once = |key| fx.locker.lock(key).wait(Duration::ZERO);
    let innermost = |_| async { 3 };
    let middle = |_| async { once("a").run(innermost).await.unwrap() };
    let outer = |_| async { once("b").run(middle).await.unwrap() };
    assert_eq!(once("a").run(outer).await.unwrap(), 3);
}

pub async fn siblings_exclude_each_other(fx: &Fixture) {
    let occupied = AtomicBool::new(false);
    tokio::join!(
        run_exclusively(&fx.locker, &occupied),
        run_exclusively(&fx.locker, &occupied)
    );
}

pub async fn siblings_exclude_each_other_inside_an_outer_holder(fx: &Fixture) {
    let occupied = AtomicBool::new(false);
    let sibling = || run_exclusively(&fx.locker, &occupied);
    let body = |_| async { tokio::join!(sibling(), sibling(), sibling()) };
    fx.locker.lock(KEY).run(body).await.unwrap();
}

pub async fn a_future_beside_the_body_in_the_same_task_does_not_re_enter(fx: &Fixture) {
    let (started, running) = oneshot::channel();
    let holder = fx.locker.lock(KEY).run(|_| async {
        started.send(()).unwrap();
        pending::<()>().await;
    });
    let beside = async {
        running.await.unwrap();
        assert_busy(&fx.locker, KEY).await;
    };
    tokio::select! {
        _ = holder => panic!("the body cannot end"),
        () = beside => {}
    }
}

pub async fn a_spawned_task_does_not_re_enter(fx: &Fixture) {
    let body = |_| assert_busy_for_a_spawned_task(&fx.locker);
    fx.locker.lock(KEY).run(body).await.unwrap();
}

pub async fn holding_a_guard_does_not_allow_re_entry(fx: &Fixture) {
    let _guard = fx.locker.lock(KEY).await.unwrap();
    assert_busy(&fx.locker, KEY).await;
}

pub async fn a_guard_acquired_inside_a_body_re_enters(fx: &Fixture) {
    let outer = fx.locker.lock(KEY).run(|_| async {
        assert_free(&fx.locker, KEY).await;
        assert_busy_for_a_spawned_task(&fx.peer).await;
    });
    outer.await.unwrap();
}

pub async fn a_re_entered_guard_that_escapes_never_overlaps_the_next_holder(fx: &Fixture) {
    let body = |_| async { fx.locker.lock(KEY).await.unwrap() };
    let escaped = fx.locker.lock(KEY).run(body).await.unwrap();
    let next = fx.peer.lock(KEY).wait(Duration::ZERO).await;
    assert_ne!(escaped.is_held(), next.is_ok());
}

pub async fn re_entry_ends_with_the_body(fx: &Fixture) {
    fx.locker.lock(KEY).run(|_| async {}).await.unwrap();
    let _guard = fx.peer.lock(KEY).await.unwrap();
    assert_busy(&fx.locker, KEY).await;
}

pub async fn losing_the_outer_lease_cancels_the_nested_body(fx: &Fixture) {
    let outer = fx.locker.lock(KEY).max_hold(SHORT_LEASE);
    let started = AtomicBool::new(false);
    let nested = |_| async {
        started.store(true, SeqCst);
        pending::<()>().await;
    };
    let call = outer.run(|_| fx.locker.lock(KEY).run(nested));
    let result = soon("the call ends", call).await;
    assert!(started.load(SeqCst));
    assert_fails(result.and_then(|inner| inner), ErrorKind::Lost);
}

pub async fn a_caller_that_waits_for_its_own_guard_is_told_why(fx: &Fixture) {
    let _guard = fx.locker.lock(KEY).await.unwrap();
    let again = fx.locker.lock(KEY).wait(Duration::from_millis(10)).await;
    let message = assert_fails_with(again, ErrorKind::Busy, "this process holds it");
    assert!(
        message.contains("re-enters") && message.contains("Guard"),
        "{message}"
    );
}
