//! A server that stops, hangs, loses its data or closes connections.

use std::future::pending;
use std::time::Duration;

use distlock::{ErrorKind, Locker};
use distlock_test_support::{
    assert_fails, assert_free, assert_freed, eventually, queue_up, soon, waiters_reach,
};

use crate::fixture::{Fixture, KEY, SHORT_TIMEOUT, SHORT_TTL, STORED_KEY, wait_for_empty_server};

const WAIT: Duration = Duration::from_millis(300);

/// Makes one call without a wait, and then several at once, because calls that wait behind the
/// first in the same process must get `Unavailable` too, and not `Busy`.
async fn assert_unavailable(locker: &Locker) {
    let call = async |wait| {
        let request = locker.lock(KEY).wait(wait);
        let result = request.run(|_| async { panic!("the body ran") }).await;
        let error = assert_fails(result, ErrorKind::Unavailable);
        assert_eq!(error.key(), Some(KEY));
    };
    soon("the calls end", async {
        call(Duration::ZERO).await;
        tokio::join!(call(WAIT), call(WAIT), call(WAIT));
    })
    .await;
}

#[tokio::test]
async fn a_stopped_server_is_unavailable_until_it_is_back() {
    let mut fx = Fixture::start().await;
    let locker = Locker::builder(fx.server.url()).request_timeout(SHORT_TIMEOUT);
    let locker = locker.connect().await.unwrap();
    fx.server.stop();
    assert_unavailable(&locker).await;
    assert_fails(locker.status(KEY).await, ErrorKind::Unavailable);

    fx.server.restart();
    assert_freed(&locker, KEY).await;
}

#[tokio::test]
async fn a_hung_server_is_unavailable_and_keeps_no_lock_when_it_wakes() {
    let fx = Fixture::with_request_timeout(SHORT_TIMEOUT).await;
    fx.server.pause();
    assert_unavailable(&fx.faulty).await;

    fx.server.resume();
    assert_freed(&fx.direct, KEY).await;
    wait_for_empty_server(&fx.server).await;
}

#[tokio::test]
async fn a_slow_connection_and_a_slow_request_share_one_timeout() {
    let fx = Fixture::with_request_timeout(Duration::from_secs(4)).await;
    let connections = fx.server.connections();
    fx.proxy.cut();
    eventually("it closes", async || fx.server.connections() < connections).await;
    // The two round trips of connecting fit in the timeout. The acquire's round trip does not.
    fx.proxy.delay(Duration::from_millis(950));
    let call = fx.faulty.lock(KEY).wait(Duration::from_millis(50));
    assert_fails(call.await, ErrorKind::Unavailable);
    fx.proxy.heal();
    assert_freed(&fx.direct, KEY).await;
}

#[tokio::test]
async fn a_waiter_whose_server_stops_gets_unavailable_and_not_busy() {
    let fx = Fixture::with_request_timeout(SHORT_TIMEOUT).await;
    let _guard = fx.direct.lock(KEY).await.unwrap();
    let waiter = async { fx.faulty.lock(KEY).wait(SHORT_TIMEOUT * 2).await };
    let (result, ()) = tokio::join!(waiter, async {
        waiters_reach(&fx.direct, KEY, 1).await;
        fx.proxy.refuse();
    });
    assert_fails(result, ErrorKind::Unavailable);
}

#[tokio::test]
async fn a_waiter_survives_a_restart() {
    let mut fx = Fixture::start().await;
    let _lost = fx.faulty.lock(KEY).await.unwrap();
    let waiter = queue_up(&fx.direct, KEY);
    waiters_reach(&fx.faulty, KEY, 1).await;
    fx.server.restart();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    next.release().await.unwrap();
}

#[tokio::test]
async fn a_restart_that_loses_the_key_cancels_the_body() {
    let mut fx = Fixture::start().await;
    let call = fx.direct.lock(KEY).ttl(SHORT_TTL).run(|_| async {
        fx.server.restart();
        pending::<()>().await;
    });
    assert_fails(soon("the call ends", call).await, ErrorKind::Lost);
}

#[tokio::test]
async fn fencing_numbers_rise_across_a_restart() {
    let mut fx = Fixture::start().await;
    let fence = async |locker: &Locker| {
        let guard = locker.lock(KEY).await.unwrap();
        let number = guard.fence().await.unwrap();
        guard.release().await.unwrap();
        number
    };
    let before = fence(&fx.direct).await;
    fx.server.restart();
    assert!(fence(&fx.direct).await > before);
}

#[tokio::test]
async fn a_release_succeeds_after_the_server_closed_the_idle_connection() {
    let fx = Fixture::start().await;
    let guard = fx.direct.lock(KEY).await.unwrap();
    let kill = |kind| fx.server.query::<usize>(&["CLIENT", "KILL", "TYPE", kind]);
    assert!(kill("normal") + kill("pubsub") > 0);
    guard.release().await.unwrap();
    assert!(!fx.server.exists(STORED_KEY));
}

#[tokio::test]
async fn a_single_try_succeeds_after_the_idle_connection_was_closed() {
    let fx = Fixture::start().await;
    let connections = fx.server.connections();
    fx.proxy.cut();
    eventually("it closes", async || fx.server.connections() < connections).await;
    assert_free(&fx.faulty, KEY).await;
}

#[tokio::test]
async fn acquire_and_release_work_after_a_script_flush() {
    let fx = Fixture::start().await;
    fx.server.run(&["SCRIPT", "FLUSH"]);
    let guard = fx.direct.lock(KEY).wait(Duration::ZERO).await.unwrap();
    fx.server.run(&["SCRIPT", "FLUSH"]);
    guard.release().await.unwrap();
    assert!(!fx.server.exists(STORED_KEY));
}

#[tokio::test]
async fn a_full_server_grants_nothing_but_still_releases() {
    let fx = Fixture::start().await;
    let guard = fx.direct.lock("earlier").await.unwrap();
    fx.server.run(&["CONFIG", "SET", "maxmemory", "1"]);
    assert_unavailable(&fx.direct).await;
    guard.release().await.unwrap();
    assert!(!fx.server.exists("lock:earlier"));
}
