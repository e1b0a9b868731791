//! A key is held by any number of readers, or by one writer.

use std::time::Duration;

use distlock::{ErrorKind, Locker};
use distlock_test_support::{
    assert_busy, assert_fails, assert_fails_with, assert_free, queue_up, soon, waiters_reach,
};
use tokio::task::JoinSet;

use crate::fixture::{Fixture, KEY, SHORT_LEASE};
use crate::occupancy::Occupancy;

pub async fn readers_hold_together_and_never_beside_a_writer(fx: &Fixture) {
    let read = |locker: &Locker| locker.lock(KEY).shared().wait(Duration::ZERO);
    let mut readers = Vec::new();
    for locker in [&fx.locker, &fx.peer, &fx.locker] {
        readers.push(read(locker).await.unwrap());
    }
    for reader in readers {
        assert_busy(&fx.locker, KEY).await;
        assert_busy(&fx.peer, KEY).await;
        reader.release().await.unwrap();
    }

    let writer = fx.locker.lock(KEY).wait(Duration::ZERO).await.unwrap();
    for locker in [&fx.locker, &fx.peer] {
        assert_fails(read(locker).await, ErrorKind::Busy);
    }
    writer.release().await.unwrap();
    fx.assert_nothing_is_left().await;
}

pub async fn contending_readers_and_writers_never_overlap(fx: &Fixture) {
    let (readers, writers) = (Occupancy::default(), Occupancy::default());
    let mut tasks = JoinSet::new();
    for (task, locker) in [&fx.locker, &fx.peer].repeat(3).into_iter().enumerate() {
        let (locker, readers, writers) = (locker.clone(), readers.clone(), writers.clone());
        tasks.spawn(async move {
            for round in 0..15 {
                let request = locker.lock(KEY).wait_forever();
                let (request, own, other) = match (task + round) % 3 {
                    0 => (request, &writers, &readers),
                    _ => (request.shared(), &readers, &writers),
                };
                let body = |_| own.occupy(|| assert_eq!(other.current(), 0));
                request.run(body).await.unwrap();
            }
        });
    }
    tasks.join_all().await;
    assert_eq!(writers.peak(), 1);
    fx.assert_nothing_is_left().await;
}

pub async fn shared_re_enters_inside_exclusive_and_keeps_the_writer(fx: &Fixture) {
    let inner = fx.locker.lock(KEY).shared().wait(Duration::ZERO);
    let outer = fx.locker.lock(KEY).run(|_| async {
        inner.run(|_| async {}).await.unwrap();
        let outsider = fx.peer.lock(KEY).shared().wait(Duration::ZERO);
        let outsider = tokio::spawn(outsider.into_future());
        assert_fails(outsider.await.unwrap(), ErrorKind::Busy);
    });
    outer.await.unwrap();
    assert_free(&fx.peer, KEY).await;
}

pub async fn shared_re_enters_inside_shared_while_a_writer_waits(fx: &Fixture) {
    let outer = fx.locker.lock(KEY).shared().run(|_| async {
        let writer = queue_up(&fx.locker, KEY);
        waiters_reach(&fx.locker, KEY, 1).await;
        let inner = fx.locker.lock(KEY).shared().wait(Duration::ZERO);
        inner.run(|_| async {}).await.unwrap();
        assert!(!writer.is_finished());
        Some(writer)
    });
    let writer = outer.await.unwrap().unwrap();
    let writer = soon("the writer acquires", writer).await.unwrap();
    writer.release().await.unwrap();
}

pub async fn exclusive_inside_shared_names_the_deadlock(fx: &Fixture) {
    let inner = |_| fx.locker.lock(KEY).wait_forever().into_future();
    let outer = fx.locker.lock(KEY).shared().run(inner);
    let error = assert_fails(soon("it fails", outer).await.unwrap(), ErrorKind::Invalid);
    assert!(error.to_string().contains("deadlock"), "{error}");
    assert_free(&fx.peer, KEY).await;
}

pub async fn one_readers_loss_leaves_the_others(fx: &Fixture) {
    let stays = fx.locker.lock(KEY).shared().await.unwrap();
    let brief = fx.peer.lock(KEY).shared();
    let brief = brief.max_hold(SHORT_LEASE).await.unwrap();
    soon("its lease ends", brief.lost()).await;
    drop(brief);

    assert_busy(&fx.peer, KEY).await;
    assert!(stays.fence().await.unwrap() > 0);
    stays.release().await.unwrap();
}

pub async fn a_writer_that_waits_for_its_own_read_guard_is_told_why(fx: &Fixture) {
    let _reader = fx.locker.lock(KEY).shared().await.unwrap();
    let writer = fx.locker.lock(KEY).wait(Duration::ZERO).await;
    assert_fails_with(writer, ErrorKind::Busy, "this process holds it");
}

pub async fn queued_readers_enter_together_but_not_past_a_writer(fx: &Fixture) {
    const READERS: usize = 6;
    let first = fx.locker.lock(KEY).await.unwrap();
    let reader = || tokio::spawn(fx.locker.lock(KEY).shared().into_future());
    let early = Vec::from_iter((0..READERS).map(|_| reader()));
    waiters_reach(&fx.locker, KEY, READERS).await;
    let writer = tokio::spawn(fx.locker.lock(KEY).into_future());
    waiters_reach(&fx.locker, KEY, READERS + 1).await;
    let late = reader();
    waiters_reach(&fx.locker, KEY, READERS + 2).await;

    first.release().await.unwrap();
    let mut guards = Vec::new();
    for reader in early {
        guards.push(reader.await.unwrap().unwrap());
    }
    waiters_reach(&fx.locker, KEY, 2).await;
    drop(guards);
    let writer = writer.await.unwrap().unwrap();
    assert!(!late.is_finished());
    writer.release().await.unwrap();
    late.await.unwrap().unwrap().release().await.unwrap();
    fx.assert_nothing_is_left().await;
}
