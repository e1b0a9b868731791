//! What only `memory://` promises, and the cases that need its paused clock.

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use distlock::testing::set_down;
use distlock::{ErrorKind, Locker};
use distlock_test_support::{assert_busy, assert_fails, assert_free, queue_up, waiters_reach};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, advance, sleep, timeout};

use crate::fixture::KEY;

const HOUR: Duration = Duration::from_secs(3600);

async fn connect() -> Locker {
    Locker::connect("memory://").await.unwrap()
}

#[tokio::test]
async fn each_connect_is_a_store_of_its_own() {
    let locker = connect().await;
    let _guard = locker.lock(KEY).await.unwrap();
    assert_busy(&locker.clone(), KEY).await;
    assert_free(&connect().await, KEY).await;
}

#[tokio::test(start_paused = true)]
async fn wait_follows_paused_time() {
    let locker = connect().await;
    let guard = locker.lock(KEY).await.unwrap();
    let start = Instant::now();
    assert_fails(locker.lock(KEY).wait(HOUR).await, ErrorKind::Busy);
    assert_eq!(start.elapsed().as_secs(), HOUR.as_secs());
    assert!(guard.is_held());
}

#[tokio::test(start_paused = true)]
async fn the_builders_wait_is_the_default() {
    let builder = Locker::builder("memory://").wait(HOUR);
    let locker = builder.connect().await.unwrap();
    let _guard = locker.lock(KEY).await.unwrap();
    let start = Instant::now();
    assert_fails(locker.lock(KEY).await, ErrorKind::Busy);
    assert_eq!(start.elapsed().as_secs(), HOUR.as_secs());
}

#[tokio::test(start_paused = true)]
async fn max_hold_follows_paused_time() {
    let locker = connect().await;
    let start = Instant::now();
    let call = locker.lock(KEY).max_hold(HOUR).run(|_| pending::<()>());
    assert_fails(call.await, ErrorKind::Lost);
    assert!((HOUR * 9 / 10..HOUR * 11 / 10).contains(&start.elapsed()));
    assert_free(&locker, KEY).await;
}

#[tokio::test(start_paused = true)]
async fn the_end_of_a_nested_reader_does_not_wake_its_siblings() {
    const READERS: u32 = 200;
    let (locker, polls) = (&connect().await, &Cell::new(0));
    let read = |index| {
        locker.lock(KEY).shared().run(move |_| async move {
            let mut work = pin!(sleep(Duration::from_millis(10) * index));
            poll_fn(|cx| {
                polls.set(polls.get() + 1);
                work.as_mut().poll(cx)
            })
            .await
        })
    };
    let outer = locker.lock(KEY).run(|_| async {
        let readers: FuturesUnordered<_> = (1..=READERS).map(read).collect();
        readers.for_each(async |read| read.unwrap()).await
    });
    outer.await.unwrap();
    assert!(polls.get() < 4 * READERS, "{} polls", polls.get());
}

#[tokio::test(start_paused = true)]
async fn lost_resolves_for_a_released_nested_lock_while_the_outer_one_is_held() {
    let locker = connect().await;
    let outer = locker.lock(KEY).run(async |outer| {
        let guard = locker.lock(KEY).await.unwrap();
        let lease = distlock::Lease::clone(&guard);
        let listener = tokio::spawn(async move { lease.lost().await });
        sleep(HOUR).await;
        assert!(!listener.is_finished());
        guard.release().await.unwrap();
        timeout(HOUR, listener).await.unwrap().unwrap();
        assert!(outer.is_held());
    });
    outer.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn every_request_fails_while_the_store_is_down() {
    let (locker, other) = (connect().await, connect().await);
    let held = locker.lock("held").await.unwrap();
    set_down(&locker.clone(), true);
    assert_fails(locker.lock(KEY).await, ErrorKind::Unavailable);
    assert_fails(locker.status(KEY).await, ErrorKind::Unavailable);
    assert_fails(locker.list("").await, ErrorKind::Unavailable);
    assert_fails(locker.force_release("held").await, ErrorKind::Unavailable);
    assert_fails(held.fence().await, ErrorKind::Unavailable);
    assert_free(&other, KEY).await;

    set_down(&locker, false);
    assert_free(&locker, KEY).await;
    held.fence().await.unwrap();
    held.release().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_waiter_finds_the_outage_and_gets_the_lock_after_it() {
    let locker = connect().await;
    let held = locker.lock(KEY).permits(1).ttl(HOUR).await.unwrap();
    let start = Instant::now();
    let request = locker.lock(KEY).wait(Duration::from_secs(5));
    let gives_up = tokio::spawn(request.into_future());
    waiters_reach(&locker, KEY, 1).await;
    let stays = queue_up(&locker, KEY);
    waiters_reach(&locker, KEY, 2).await;

    set_down(&locker, true);
    assert_fails(gives_up.await.unwrap(), ErrorKind::Unavailable);
    assert_eq!(start.elapsed().as_secs(), 5);
    assert_fails(held.release().await, ErrorKind::Unavailable);
    set_down(&locker, false);
    let next = timeout(Duration::from_secs(1), stays).await.unwrap();
    assert!(next.unwrap().is_held());
}

#[tokio::test(start_paused = true)]
async fn a_lease_is_not_handed_off_while_the_store_is_down() {
    let builder = Locker::builder("memory://").local_handoff(HOUR);
    let locker = builder.connect().await.unwrap();
    let held = locker.lock(KEY).await.unwrap();
    let waiter = tokio::spawn(locker.lock(KEY).into_future());
    waiters_reach(&locker, KEY, 1).await;
    set_down(&locker, true);
    assert_fails(held.release().await, ErrorKind::Unavailable);
    assert_fails(waiter.await.unwrap(), ErrorKind::Unavailable);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_was_released_in_an_outage_is_free_as_soon_as_the_store_is_back() {
    let locker = connect().await;
    // A retry on the background thread would lose the race against the paused clock in some round.
    for round in 0..200 {
        let held = locker.lock(KEY).await.unwrap();
        set_down(&locker, true);
        match round % 2 {
            0 => drop(held),
            _ => drop(assert_fails(held.release().await, ErrorKind::Unavailable)),
        }
        if round % 4 > 1 {
            sleep(HOUR).await;
        }
        set_down(&locker, false);
        let start = Instant::now();
        assert_free(&locker, KEY).await;
        assert_eq!(start.elapsed(), Duration::ZERO);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lease_survives_each_outage_that_is_shorter_than_its_ttl() {
    let locker = connect().await;
    let held = locker.lock(KEY).ttl(HOUR).await.unwrap();
    for _ in 0..3 {
        set_down(&locker, true);
        sleep(HOUR * 9 / 10).await;
        set_down(&locker, false);
    }
    sleep(HOUR).await;
    held.release().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_outage_as_long_as_the_ttl_cancels_the_body_and_frees_the_key() {
    let locker = connect().await;
    let longer = locker.lock("longer").ttl(HOUR * 2).await.unwrap();
    let start = Instant::now();
    let call = locker.lock(KEY).ttl(HOUR).run(async |_| {
        set_down(&locker, true);
        sleep(HOUR / 2).await;
        set_down(&locker, true);
        sleep(HOUR).await;
    });
    assert_fails(call.await, ErrorKind::Lost);
    assert!((HOUR * 9 / 10..HOUR).contains(&start.elapsed()));
    set_down(&locker, false);
    assert_free(&locker, KEY).await;
    assert!(longer.is_held());
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_an_outage_ends_keeps_its_min_hold() {
    let locker = connect().await;
    let one = locker.lock(KEY).min_hold(HOUR).await.unwrap();
    let several = locker.lock_all(["a", "b"]).min_hold(HOUR).await.unwrap();
    set_down(&locker, true);
    advance(HOUR / 2).await;
    set_down(&locker, false);
    assert!(!one.is_held() && !several.is_held());
    let kept = locker.list("").await.unwrap();
    assert!(kept.len() == 3 && kept.iter().all(|status| status.is_released));
    sleep(HOUR / 2).await;
    assert_eq!(locker.list("").await.unwrap(), []);
}

#[tokio::test]
async fn set_down_on_another_store_logs_an_error_and_changes_nothing() {
    let (dir, log) = (
        tempfile::tempdir().unwrap(),
        tempfile::NamedTempFile::new().unwrap(),
    );
    let url = format!("file://{}", dir.path().display());
    let locker = Locker::connect(url).await.unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(Arc::new(log.reopen().unwrap()));
    tracing::subscriber::with_default(subscriber.finish(), || set_down(&locker, true));
    let text = std::fs::read_to_string(log).unwrap();
    assert!(
        text.contains("ERROR") && text.contains("memory://"),
        "{text}"
    );
    assert_free(&locker, KEY).await;
}
