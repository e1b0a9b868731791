//! `drain` refuses new calls, lets running bodies finish, and leaves no key.

use std::time::Duration;

use distlock::{ErrorKind, Locker};
use distlock_test_support::{
    LONG, assert_fails, assert_fails_with, assert_free, soon, waiters_reach,
};
use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;

use crate::detach::detached;
use crate::fixture::{Fixture, KEY, SHORT_LEASE, builder};

/// Long enough for a drain that waits for nothing to return.
const MOMENT: Duration = Duration::from_millis(100);

pub async fn running_bodies_finish_while_new_calls_are_refused_and_no_key_is_left(fx: &Fixture) {
    let (go_on, paused) = watch::channel(false);
    let (report, mut reports) = mpsc::unbounded_channel();
    let body = || {
        let (locker, mut paused, report) = (fx.locker.clone(), paused.clone(), report.clone());
        async move {
            report.send("started").unwrap();
            paused.changed().await.unwrap();
            locker.lock("nested").run(|_| async {}).await.unwrap();
            report.send("finished").unwrap();
        }
    };
    let attached = body();
    let attached = tokio::spawn(fx.locker.lock(KEY).run(|_| attached));
    let hung_up = tokio::spawn(detached(fx.locker.clone(), "detached", body()));
    for _ in 0..2 {
        assert_eq!(soon("a body starts", reports.recv()).await, Some("started"));
    }
    hung_up.abort();
    let guard = fx.locker.lock("guard").await.unwrap();
    let waiter = tokio::spawn(fx.locker.lock(KEY).wait_forever().into_future());
    waiters_reach(&fx.locker, KEY, 1).await;

    let mut draining = Box::pin(fx.locker.drain(LONG));
    assert!(timeout(MOMENT, &mut draining).await.is_err());
    let refused = soon("the waiter is refused", waiter).await.unwrap();
    assert_fails_with(refused, ErrorKind::Unavailable, "draining");
    assert_fails(fx.locker.lock("new").await, ErrorKind::Unavailable);

    go_on.send(true).unwrap();
    drop(guard);
    assert_eq!(soon("the drain ends", draining).await, 0);
    for _ in 0..2 {
        assert_eq!(reports.try_recv(), Ok("finished"));
    }
    for key in [KEY, "detached", "guard", "nested"] {
        assert_eq!(fx.peer.status(key).await.unwrap(), None);
    }
    attached.await.unwrap().unwrap();
    fx.assert_nothing_is_left().await;
}

pub async fn a_waiter_with_some_of_its_keys_is_refused_and_frees_them(fx: &Fixture) {
    let _held = fx.peer.lock("b").await.unwrap();
    let waiter = tokio::spawn(fx.locker.lock_all(["a", "b"]).wait_forever().into_future());
    waiters_reach(&fx.peer, "b", 1).await;
    assert_eq!(soon("the drain ends", fx.locker.drain(LONG)).await, 0);
    assert_free(&fx.peer, "a").await;
    assert_eq!(fx.peer.status("b").await.unwrap().unwrap().waiters, 0);
    assert_fails(waiter.await.unwrap(), ErrorKind::Unavailable);
}

pub async fn it_counts_the_keys_that_are_still_held_at_the_limit(fx: &Fixture) {
    let both = fx.locker.lock_all(["a", "b"]).await.unwrap();
    let kept = fx.locker.lock(KEY).run(|lease| async move { lease.keep() });
    let kept = kept.await.unwrap();
    assert_eq!(fx.locker.drain(MOMENT).await, 3);
    assert!(both.is_held() && kept.is_held());
    both.release().await.unwrap();
    assert_eq!(fx.locker.drain(Duration::ZERO).await, 1);
    drop(kept);
    assert_eq!(
        soon("the drain ends", fx.locker.drain(Duration::MAX)).await,
        0
    );
}

pub async fn it_waits_for_a_blocking_body_whose_lease_is_lost(fx: &Fixture) {
    let ((start, started), (go_on, paused)) = (oneshot::channel(), oneshot::channel::<()>());
    let request = fx.locker.lock(KEY).max_hold(SHORT_LEASE);
    std::thread::spawn(|| {
        request.run_blocking(|lease| {
            start.send(lease).unwrap();
            paused.blocking_recv()
        })
    });
    soon("the lease ends", started.await.unwrap().lost()).await;
    let mut draining = Box::pin(fx.locker.drain(LONG));
    assert!(timeout(MOMENT * 3, &mut draining).await.is_err());
    drop(go_on);
    assert_eq!(soon("the drain ends", draining).await, 0);
}

pub async fn a_body_under_another_locker_is_a_new_call(fx: &Fixture) {
    let drained: Locker = fx.connect(builder(&fx.url())).await;
    assert_eq!(drained.drain(LONG).now_or_never(), Some(0));
    let nested = fx
        .locker
        .lock(KEY)
        .run(|_| drained.lock("nested").into_future());
    assert_fails(nested.await.unwrap(), ErrorKind::Unavailable);
}
