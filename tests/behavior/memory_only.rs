//! What only `memory://` promises, and the cases that need its paused clock.

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::time::Duration;

use distlock::{ErrorKind, Locker};
use distlock_test_support::{assert_busy, assert_fails, assert_free};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, timeout};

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
