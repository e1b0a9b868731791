//! A server that stops, hangs, forgets or hangs up.

use std::future::pending;
use std::time::Duration;

use distlock::{ErrorKind, Locker};
use distlock_test_support::{
    assert_fails, assert_free, assert_freed, eventually, queue_up, soon, waiters_reach,
};

use crate::rig::{KEY, Rig, SHORT_TIMEOUT, SHORT_TTL, STORED, server_empties};

const WAIT: Duration = Duration::from_millis(300);

/// Several at once, since those that queue behind the first must not be told `Busy`.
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
    let mut rig = Rig::start().await;
    let locker = Locker::builder(rig.server.url()).request_timeout(SHORT_TIMEOUT);
    let locker = locker.connect().await.unwrap();
    rig.server.stop();
    assert_unavailable(&locker).await;
    assert_fails(locker.status(KEY).await, ErrorKind::Unavailable);

    rig.server.restart();
    assert_freed(&locker, KEY).await;
}

#[tokio::test]
async fn a_hung_server_is_unavailable_and_keeps_no_lock_when_it_wakes() {
    let rig = Rig::with_request_timeout(SHORT_TIMEOUT).await;
    rig.server.pause();
    assert_unavailable(&rig.faulty).await;

    rig.server.resume();
    assert_freed(&rig.direct, KEY).await;
    server_empties(&rig.server).await;
}

#[tokio::test]
async fn a_slow_connection_and_a_slow_request_share_one_timeout() {
    let rig = Rig::with_request_timeout(SHORT_TIMEOUT * 4).await;
    let connections = rig.server.connections();
    rig.proxy.cut();
    eventually("it closes", async || rig.server.connections() < connections).await;
    // Connecting takes two round trips, which fit. The third does not.
    rig.proxy.delay(Duration::from_millis(950));
    let call = rig.faulty.lock(KEY).wait(Duration::from_millis(50));
    assert_fails(call.await, ErrorKind::Unavailable);
    rig.proxy.heal();
    assert_freed(&rig.direct, KEY).await;
}

#[tokio::test]
async fn a_waiter_whose_server_stops_is_told_unavailable_and_not_busy() {
    let rig = Rig::with_request_timeout(SHORT_TIMEOUT).await;
    let _guard = rig.direct.lock(KEY).await.unwrap();
    let waiter = async { rig.faulty.lock(KEY).wait(Duration::from_secs(3)).await };
    let (result, ()) = tokio::join!(waiter, async {
        waiters_reach(&rig.direct, KEY, 1).await;
        rig.proxy.refuse();
    });
    assert_fails(result, ErrorKind::Unavailable);
}

#[tokio::test]
async fn a_waiter_lives_through_a_restart() {
    let mut rig = Rig::start().await;
    let _forgotten = rig.faulty.lock(KEY).await.unwrap();
    let waiter = queue_up(&rig.direct, KEY);
    waiters_reach(&rig.faulty, KEY, 1).await;
    rig.server.restart();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    next.release().await.unwrap();
}

#[tokio::test]
async fn a_restart_that_forgets_the_key_cancels_the_body() {
    let mut rig = Rig::start().await;
    let call = rig.direct.lock(KEY).ttl(SHORT_TTL).run(|_| async {
        rig.server.restart();
        pending::<()>().await;
    });
    assert_fails(soon("the call ends", call).await, ErrorKind::Lost);
}

#[tokio::test]
async fn fencing_numbers_rise_across_a_restart() {
    let mut rig = Rig::start().await;
    let fence = async |locker: &Locker| {
        let guard = locker.lock(KEY).await.unwrap();
        let number = guard.fence().await.unwrap();
        guard.release().await.unwrap();
        number
    };
    let before = fence(&rig.direct).await;
    rig.server.restart();
    assert!(fence(&rig.direct).await > before);
}

#[tokio::test]
async fn a_release_succeeds_after_the_server_closed_the_idle_connection() {
    let rig = Rig::start().await;
    let guard = rig.direct.lock(KEY).await.unwrap();
    for kind in ["normal", "pubsub"] {
        rig.server.run(&["CLIENT", "KILL", "TYPE", kind]);
    }
    guard.release().await.unwrap();
    assert!(!rig.server.exists(STORED));
}

#[tokio::test]
async fn a_single_try_succeeds_after_the_idle_connection_was_closed() {
    let rig = Rig::start().await;
    let connections = rig.server.connections();
    rig.proxy.cut();
    eventually("it closes", async || rig.server.connections() < connections).await;
    assert_free(&rig.faulty, KEY).await;
}

#[tokio::test]
async fn flushed_scripts_go_unnoticed() {
    let rig = Rig::start().await;
    rig.server.run(&["SCRIPT", "FLUSH"]);
    let guard = rig.direct.lock(KEY).wait(Duration::ZERO).await.unwrap();
    rig.server.run(&["SCRIPT", "FLUSH"]);
    guard.release().await.unwrap();
    assert!(!rig.server.exists(STORED));
}

#[tokio::test]
async fn a_full_server_grants_nothing_but_still_releases() {
    let rig = Rig::start().await;
    let guard = rig.direct.lock("earlier").await.unwrap();
    rig.server.run(&["CONFIG", "SET", "maxmemory", "1"]);
    assert_unavailable(&rig.direct).await;
    guard.release().await.unwrap();
    assert!(!rig.server.exists("lock:earlier"));
}
