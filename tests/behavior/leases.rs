//! How long a lease lasts, and what its end does to the body.

use std::future::pending;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use distlock::{ErrorKind, OnLost};
use distlock_test_support::{
    assert_busy, assert_fails, assert_free, queue_up, soon, waiters_reach,
};
use tokio::task::yield_now;

use crate::fixture::{Fixture, KEY, SHORT_TTL};

const MAX_HOLD: Duration = Duration::from_millis(500);

pub async fn a_lock_is_kept_past_its_ttl_while_its_holder_lives(fx: &Fixture) {
    let guard = fx.locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    let rival = fx.peer.lock(KEY).wait(SHORT_TTL * 3 / 2).await;
    assert_fails(rival, ErrorKind::Busy);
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
    let request = fx.locker.lock(KEY).max_hold(MAX_HOLD);
    let result = soon("the call ends", request.run(|_| pending::<()>())).await;
    assert_eq!(assert_fails(result, ErrorKind::Lost).key(), Some(KEY));
    assert_free(&fx.peer, KEY).await;
}

pub async fn a_body_told_to_finish_outlives_its_lease(fx: &Fixture) {
    let request = fx.locker.lock(KEY).max_hold(MAX_HOLD);
    let call = request.on_lost(OnLost::Finish).run(|lease| async move {
        lease.lost().await;
        yield_now().await;
        lease.is_held()
    });
    assert!(!soon("the call ends", call).await.unwrap());
}

pub async fn a_body_is_not_polled_past_its_deadline(fx: &Fixture) {
    let went_on = AtomicBool::new(false);
    let call = fx.locker.lock(KEY).max_hold(MAX_HOLD).run(|_| async {
        std::thread::sleep(MAX_HOLD);
        yield_now().await;
        went_on.store(true, SeqCst);
    });
    assert_fails(call.await, ErrorKind::Lost);
    assert!(!went_on.load(SeqCst));
}

pub async fn a_body_that_finishes_late_still_has_its_value_returned(fx: &Fixture) {
    let request = fx.locker.lock(KEY).max_hold(MAX_HOLD);
    let call = request.run(|lease| async move {
        std::thread::sleep(MAX_HOLD);
        lease.is_held()
    });
    assert!(!call.await.unwrap());
}

pub async fn max_hold_takes_the_lock_from_a_guard_that_is_kept(fx: &Fixture) {
    for successor in [&fx.locker, &fx.peer] {
        let slow = fx.locker.lock(KEY).max_hold(MAX_HOLD).await.unwrap();
        let next = successor.lock(KEY).await.unwrap();
        assert!(!slow.is_held());

        assert_fails(slow.release().await, ErrorKind::Lost);
        assert_busy(&fx.locker, KEY).await;
        assert_busy(&fx.peer, KEY).await;
        next.release().await.unwrap();
    }
}

pub async fn a_waiter_does_not_inherit_the_holders_max_hold(fx: &Fixture) {
    let granted = Instant::now();
    let first = fx.locker.lock(KEY).max_hold(MAX_HOLD * 2).await.unwrap();
    let waiter = queue_up(&fx.locker, KEY);
    waiters_reach(&fx.locker, KEY, 1).await;
    drop(first);

    let second = soon("the waiter acquires", waiter).await.unwrap();
    let rest = (MAX_HOLD * 3).saturating_sub(granted.elapsed());
    assert_fails(fx.peer.lock(KEY).wait(rest).await, ErrorKind::Busy);
    second.release().await.unwrap();
}
