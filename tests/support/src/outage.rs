//! Tests of `connect_lazy` and `outage_wait` that are the same on every store with a server.
//!
//! Each takes a proxy in front of the store, and the URL that leads through it.

use std::time::{Duration, Instant};

use distlock::{ErrorKind, Locker};

use crate::locks::{KEY, assert_fails, builder, waiters_reach};
use crate::proxy::Proxy;
use crate::wait::{eventually, soon};

const OUTAGE_WAIT: Duration = Duration::from_millis(300);

/// A locker that waits without limit, so that only `outage_wait` can end a call.
fn lazy_locker(url: &str) -> Locker {
    let builder = builder(url).request_timeout(Duration::from_secs(3));
    let builder = builder.wait(Duration::MAX).outage_wait(OUTAGE_WAIT);
    builder.connect_lazy().unwrap()
}

/// Asserts that a long queue of calls fails together. One after another, they would take minutes.
async fn assert_all_give_up(locker: &Locker) {
    let start = Instant::now();
    let calls = Vec::from_iter((0..500).map(|_| tokio::spawn(locker.lock(KEY).into_future())));
    soon("the calls give up", async {
        for call in calls {
            assert_fails(call.await.unwrap(), ErrorKind::Unavailable);
        }
    })
    .await;
    assert!(start.elapsed() >= OUTAGE_WAIT, "they gave up too soon");
}

async fn wait_until_locking_works(locker: &Locker) {
    eventually("the store is back", async || {
        locker.lock(KEY).run(|_| async {}).await.is_ok()
    })
    .await;
}

/// Asserts that a lazy locker starts and fails fast while the store refuses connections, or does not
/// answer, and that it works once the store is back.
pub async fn assert_starts_and_degrades(proxy: &Proxy, url: &str) {
    proxy.refuse();
    let locker = lazy_locker(url);
    assert_all_give_up(&locker).await;
    proxy.heal();
    wait_until_locking_works(&locker).await;

    proxy.hold_requests();
    assert_all_give_up(&locker).await;
    proxy.heal();
    wait_until_locking_works(&locker).await;
}

/// Asserts that `outage_wait` leaves a waiter alone while `holder` has the lock, and ends its wait once
/// the store goes down.
pub async fn assert_only_an_outage_ends_the_wait(proxy: &Proxy, url: &str, holder: &Locker) {
    let locker = lazy_locker(url);
    wait_until_locking_works(&locker).await;
    let _held = holder.lock(KEY).await.unwrap();
    let mut waiter = tokio::spawn(locker.lock(KEY).into_future());
    waiters_reach(&locker, KEY, 1).await;
    let outcome = tokio::time::timeout(OUTAGE_WAIT * 3, &mut waiter).await;
    assert!(outcome.is_err(), "the waiter ended with {outcome:?}");

    proxy.refuse();
    let outcome = soon("the waiter gives up", waiter).await.unwrap();
    assert_fails(outcome, ErrorKind::Unavailable);
    proxy.heal();
}
