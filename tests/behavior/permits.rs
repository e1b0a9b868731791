//! A semaphore has at most as many holders as it has permits.

use std::time::Duration;

use distlock::{ErrorKind, Locker};
use distlock_test_support::{assert_busy, assert_fails, soon, waiters_reach};
use futures_util::FutureExt;
use futures_util::future::try_join_all;
use tokio::task::JoinSet;

use crate::fixture::{Fixture, KEY};
use crate::occupancy::Occupancy;

pub async fn every_permit_is_given_out_and_no_more(fx: &Fixture) {
    let request_permit = |locker: &Locker| locker.lock(KEY).permits(4);
    let mut holders = Vec::new();
    for locker in [&fx.locker, &fx.peer].repeat(2) {
        holders.push(request_permit(locker).await.unwrap());
    }
    for locker in [&fx.locker, &fx.peer] {
        assert_fails(
            request_permit(locker).wait(Duration::ZERO).await,
            ErrorKind::Busy,
        );
    }

    let waiter = tokio::spawn(request_permit(&fx.locker).wait_forever().into_future());
    holders.pop().unwrap().release().await.unwrap();
    holders.push(soon("a permit comes", waiter).await.unwrap().unwrap());
    assert_fails(
        request_permit(&fx.peer).wait(Duration::ZERO).await,
        ErrorKind::Busy,
    );
    for holder in holders {
        holder.release().await.unwrap();
    }
    fx.assert_nothing_is_left().await;
}

pub async fn contending_tasks_never_exceed_the_permits(fx: &Fixture) {
    let occupancy = Occupancy::default();
    let mut tasks = JoinSet::new();
    let third = fx.another_peer().await;
    for locker in [&fx.locker, &fx.peer, &third].repeat(3) {
        let (locker, occupancy) = (locker.clone(), occupancy.clone());
        tasks.spawn(async move {
            for _ in 0..10 {
                let request = locker.lock(KEY).permits(2).wait_forever();
                request.run(|_| occupancy.occupy(|| ())).await.unwrap();
            }
        });
    }
    tasks.join_all().await;
    assert!(
        (1..=2).contains(&occupancy.peak()),
        "{} at once",
        occupancy.peak()
    );
    fx.assert_nothing_is_left().await;
}

pub async fn a_caller_with_another_number_waits_until_the_key_is_free(fx: &Fixture) {
    let holder = fx.locker.lock(KEY).permits(2).await.unwrap();
    for locker in [&fx.locker, &fx.peer] {
        let once = || locker.lock(KEY).wait(Duration::ZERO);
        assert_fails(once().permits(3).await, ErrorKind::Busy);
        assert_fails(once().shared().await, ErrorKind::Busy);
        assert_busy(locker, KEY).await;
    }
    let other = fx.peer.lock(KEY).permits(3);
    let (other, released) = tokio::join!(other, holder.release());
    released.and(other.unwrap().release().await).unwrap();
}

pub async fn a_nested_call_uses_its_callers_permit(fx: &Fixture) {
    let request_permit = || fx.locker.lock(KEY).permits(1).wait(Duration::ZERO);
    let nested =
        request_permit().run(|_| request_permit().run(|lease| async move { lease.is_held() }));
    assert!(nested.await.unwrap().unwrap());
    assert_fails(request_permit().permits(0).await, ErrorKind::Invalid);
    assert_fails(request_permit().shared().await, ErrorKind::Invalid);
}

pub async fn the_free_permits_go_to_the_tasks_that_came_first(fx: &Fixture) {
    let request_permit = |locker: &Locker| locker.lock(KEY).permits(12).into_future();
    let of_peer = try_join_all((0..4).map(|_| request_permit(&fx.peer))).await;
    let of_peer = of_peer.unwrap();
    // The first poll of each call puts it in the queue. Only eight of them fit.
    let mut calls = Vec::from_iter((0..12).map(|_| request_permit(&fx.locker).boxed()));
    for call in &mut calls {
        if let Some(outcome) = call.now_or_never() {
            *call = std::future::ready(outcome).boxed();
        }
    }
    let late = tokio::spawn(try_join_all(calls.split_off(8)));
    let early = soon("the first eight acquire", try_join_all(calls)).await;
    let early = early.unwrap();
    waiters_reach(&fx.locker, KEY, 4).await;

    drop(of_peer);
    let late = soon("the others acquire", late).await.unwrap().unwrap();
    drop((early, late));
    fx.assert_nothing_is_left().await;
}
