//! `Lease::keep` holds the lock for work that outlives the body.

use std::time::Duration;

use distlock::{ErrorKind, Guard, Lease};
use distlock_test_support::{assert_busy, assert_fails, assert_free, soon};

use crate::fixture::{Fixture, KEY};

async fn keep(lease: Lease) -> Guard {
    lease.keep()
}

pub async fn the_key_is_held_until_the_last_guard_is_gone(fx: &Fixture) {
    let first = fx.locker.lock_all([KEY, "other"]).run(keep).await.unwrap();
    let (lease, last) = (Lease::clone(&first), first.keep());
    drop(first);
    for locker in [&fx.locker, &fx.peer] {
        assert_busy(locker, KEY).await;
        assert_busy(locker, "other").await;
    }
    lease.fence().await.unwrap();

    let (released, ()) = tokio::join!(last.release(), soon("the lease ends", lease.lost()));
    released.unwrap();
    assert_free(&fx.peer, KEY).await;
    assert_free(&fx.peer, "other").await;
}

pub async fn a_lease_that_has_ended_cannot_be_kept(fx: &Fixture) {
    let ended = || fx.locker.lock(KEY).run(|lease| async { lease });
    // The outer call keeps the grant alive, as the next holder does after a local hand-off.
    let outer = fx
        .locker
        .lock(KEY)
        .run(|_| async { ended().await.unwrap().keep() });
    for kept in [outer.await.unwrap(), ended().await.unwrap().keep()] {
        assert!(!kept.is_held());
        assert_free(&fx.peer, KEY).await;
        assert_fails(kept.release().await, ErrorKind::Lost);
    }
}

pub async fn a_kept_re_entry_holds_the_key_and_keeps_other_nested_calls_out(fx: &Fixture) {
    let nested = || fx.locker.lock(KEY).wait(Duration::ZERO).run(keep);
    let outer = fx.locker.lock(KEY).run(|_| async {
        let kept = nested().await.unwrap();
        assert_fails(nested().await, ErrorKind::Busy);
        kept
    });
    let kept = outer.await.unwrap();
    assert_busy(&fx.peer, KEY).await;
    kept.release().await.unwrap();
    assert_free(&fx.peer, KEY).await;
}
