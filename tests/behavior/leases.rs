//! How long a lease lasts, and what its end does to the body.

use std::future::pending;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use distlock::{ErrorKind, Locker, OnLost};
use distlock_test_support::{
    LONG, assert_busy, assert_fails, assert_free, eventually, queue_up, soon, waiters_reach,
};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep_until};

use crate::fixture::{Fixture, KEY, SHORT_LEASE};

pub async fn a_lock_is_kept_past_its_ttl_while_its_holder_lives(fx: &Fixture) {
    let guard = fx.locker.lock(KEY).ttl(SHORT_LEASE).await.unwrap();
    let contender = fx.peer.lock(KEY).wait(SHORT_LEASE * 3 / 2).await;
    assert_fails(contender, ErrorKind::Busy);
    assert!(guard.is_held());
    guard.release().await.unwrap();
}

pub async fn lost_resolves_on_release_and_not_before(fx: &Fixture) {
    let guard = fx.locker.lock(KEY).await.unwrap();
    let lease = distlock::Lease::clone(&guard);
    let mut lost = Box::pin(lease.lost());
    assert!(futures_util::poll!(&mut lost).is_pending());
    guard.release().await.unwrap();
    soon("lost() resolves", lost).await;
    assert!(!lease.is_held());
}

pub async fn max_hold_cancels_the_body(fx: &Fixture) {
    let request = fx.locker.lock(KEY).max_hold(Duration::from_millis(500));
    let result = soon("the call ends", request.run(|_| pending::<()>())).await;
    assert_eq!(assert_fails(result, ErrorKind::Lost).key(), Some(KEY));
    assert_free(&fx.peer, KEY).await;
}

pub async fn a_body_told_to_finish_outlives_its_lease(fx: &Fixture) {
    let request = fx.locker.lock(KEY).max_hold(SHORT_LEASE);
    let call = request.on_lost(OnLost::Finish).run(|lease| async move {
        lease.lost().await;
        yield_now().await;
        lease.is_held()
    });
    assert!(!soon("the call ends", call).await.unwrap());
}

pub async fn a_body_is_not_polled_past_its_deadline(fx: &Fixture) {
    let (started, went_on) = (AtomicBool::new(false), AtomicBool::new(false));
    let call = fx.locker.lock(KEY).max_hold(SHORT_LEASE).run(|_| async {
        started.store(true, SeqCst);
        std::thread::sleep(SHORT_LEASE);
        yield_now().await;
        went_on.store(true, SeqCst);
    });
    assert_fails(call.await, ErrorKind::Lost);
    assert!(started.load(SeqCst));
    assert!(!went_on.load(SeqCst));
}

pub async fn a_body_that_finishes_late_still_has_its_value_returned(fx: &Fixture) {
    let request = fx.locker.lock(KEY).max_hold(SHORT_LEASE);
    let call = request.run(|lease| async move {
        std::thread::sleep(SHORT_LEASE);
        lease.is_held()
    });
    assert!(!call.await.unwrap());
}

pub async fn max_hold_frees_the_lock_of_a_guard_that_is_kept(fx: &Fixture) {
    let check = async |key, successor: &Locker| {
        let slow = fx.locker.lock(key).max_hold(SHORT_LEASE).await.unwrap();
        let next = successor.lock(key).await.unwrap();
        assert!(!slow.is_held());

        assert_fails(slow.release().await, ErrorKind::Lost);
        assert_busy(&fx.locker, key).await;
        assert_busy(&fx.peer, key).await;
        next.release().await.unwrap();
    };
    tokio::join!(check("local", &fx.locker), check("remote", &fx.peer));
}

pub async fn a_waiter_does_not_inherit_the_holders_shorter_ttl(fx: &Fixture) {
    let locker = fx.with_local_handoff(LONG).await;
    let guard = locker.lock(KEY).ttl(SHORT_LEASE).await.unwrap();
    let waiter = queue_up(&locker, KEY);
    waiters_reach(&locker, KEY, 1).await;
    guard.release().await.unwrap();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    assert!(next.time_left().is_none_or(|left| left > SHORT_LEASE));
}

pub async fn a_waiter_does_not_inherit_the_holders_max_hold(fx: &Fixture) {
    // With so long a period, only `max_hold` can be what prevents a local hand-off.
    let locker = fx.with_local_handoff(LONG).await;
    let first = locker.lock(KEY).max_hold(SHORT_LEASE).await.unwrap();
    let past_max_hold = Instant::now() + SHORT_LEASE + Duration::from_millis(500);
    let waiter = queue_up(&locker, KEY);
    eventually("the waiter is queued, or max_hold is over", async || {
        let status = locker.status(KEY).await.unwrap();
        status.is_some_and(|status| status.waiters == 1) || !first.is_held()
    })
    .await;
    drop(first);

    let second = soon("the waiter acquires", waiter).await.unwrap();
    sleep_until(past_max_hold).await;
    // This fails unless both the lease and the store's lock have lasted.
    second.release().await.unwrap();
}

pub async fn time_left_is_within_the_limits_and_zero_after_the_release(fx: &Fixture) {
    let minute = Duration::from_secs(60);
    let outer = fx
        .locker
        .lock(KEY)
        .max_hold(minute)
        .run(|lease| async move {
            let nested = fx.locker.lock(KEY).max_hold(minute / 4).await.unwrap();
            let (left, nested_left) = (lease.time_left().unwrap(), nested.time_left().unwrap());
            assert!(Duration::ZERO < left && left <= minute, "{left:?}");
            assert!(
                Duration::ZERO < nested_left && nested_left <= minute / 4,
                "{nested_left:?}"
            );
            lease
        });
    assert_eq!(outer.await.unwrap().time_left(), Some(Duration::ZERO));
}
