//! Requests and replies that are lost, late or sent twice.

use std::time::Duration;

use distlock::ErrorKind;
use distlock_test_support::{
    LONG, Proxy, RedisServer, RequestFault, assert_busy, assert_fails, assert_freed, connect,
    eventually, queue_up, soon, waiters_reach,
};

use crate::fixture::{
    Fixture, KEY, SHORT_TIMEOUT, SHORT_TTL, STORED_KEY, wait_for_empty_server,
    wait_until_renewals_stop,
};
use crate::logs::Logs;

async fn drop_the_call_between_grant_and_reply(fx: &Fixture, ttl: Duration) {
    fx.proxy.hold_replies();
    tokio::select! {
        _ = fx.faulty.lock(KEY).ttl(ttl) => panic!("no reply can have come"),
        () = fx.wait_for_key() => {}
    }
    fx.proxy.heal();
}

#[tokio::test]
async fn a_call_dropped_between_grant_and_reply_frees_the_key() {
    let fx = Fixture::start().await;
    drop_the_call_between_grant_and_reply(&fx, LONG).await;
    wait_for_empty_server(&fx.server).await;
}

#[tokio::test]
async fn a_call_dropped_between_grant_and_reply_is_never_renewed() {
    let fx = Fixture::start().await;
    drop_the_call_between_grant_and_reply(&fx, SHORT_TTL).await;
    wait_until_renewals_stop(&fx.server).await;
    fx.wait_until_key_is_gone().await;
}

#[tokio::test]
async fn an_acquire_whose_reply_is_lost_makes_one_hold() {
    let fx = Fixture::start().await;
    fx.proxy
        .fault_on_request(STORED_KEY, RequestFault::LoseReply);
    let guard = fx.faulty.lock(KEY).await.unwrap();
    fx.proxy.wait_for_fault().await;
    assert_busy(&fx.direct, KEY).await;

    guard.release().await.unwrap();
    assert!(!fx.server.exists(STORED_KEY));
    wait_for_empty_server(&fx.server).await;
}

/// An acquire that got no reply makes the release repeat itself on another connection.
#[tokio::test]
async fn a_release_that_its_own_repeat_overtakes_is_not_a_lost_lock() {
    for options in ["", "layout=redisson", "scripts=off"] {
        let server = RedisServer::start();
        let proxy = Proxy::start(server.address());
        let url = format!("redis://{}?prefix=lock:&{options}", proxy.address());
        let locker = connect(&url).await;
        assert_freed(&locker, "warm-up").await;
        proxy.fault_on_request(STORED_KEY, RequestFault::LoseReply);
        let guard = locker.lock(KEY).await.unwrap();
        proxy.wait_for_fault().await;

        proxy.fault_on_request(STORED_KEY, RequestFault::Stall);
        let (released, ()) = tokio::join!(guard.release(), async {
            proxy.wait_for_fault().await;
            eventually("the key is freed", async || !server.exists(STORED_KEY)).await;
            proxy.heal();
        });
        assert!(released.is_ok(), "{options}: {released:?}");
    }
}

#[tokio::test]
async fn a_waiter_whose_reply_is_lost_is_queued_once() {
    let fx = Fixture::start().await;
    let guard = fx.direct.lock(KEY).await.unwrap();
    fx.proxy
        .fault_on_request(STORED_KEY, RequestFault::LoseReply);
    let waiter = queue_up(&fx.faulty, KEY);
    fx.proxy.wait_for_fault().await;
    waiters_reach(&fx.direct, KEY, 1).await;

    guard.release().await.unwrap();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    waiters_reach(&fx.direct, KEY, 0).await;
    next.release().await.unwrap();
    wait_for_empty_server(&fx.server).await;
}

#[tokio::test]
async fn an_acquire_that_arrives_after_its_caller_gave_up_leaves_no_lock() {
    let fx = Fixture::with_request_timeout(SHORT_TIMEOUT).await;
    let before = fx.server.script_calls();
    fx.proxy.fault_on_request(STORED_KEY, RequestFault::Stall);
    tokio::select! {
        _ = fx.faulty.lock(KEY) => panic!("the request cannot have arrived"),
        () = fx.proxy.wait_for_fault() => {}
    }
    // The cleanup uses another connection than the stalled one, so it overtakes the acquire.
    eventually("the cleanup arrives", async || {
        fx.server.script_calls() > before
    })
    .await;
    // The cleanup is repeated, so the acquire is recognized by its `SET`.
    let sets = fx.server.calls("set");
    fx.proxy.heal();
    eventually("the acquire arrives", async || {
        fx.server.calls("set") > sets
    })
    .await;
    assert_freed(&fx.direct, KEY).await;
}

#[tokio::test]
async fn a_release_that_is_lost_is_sent_again() {
    let fx = Fixture::start().await;
    let body = |_| async {
        fx.proxy
            .fault_on_request(STORED_KEY, RequestFault::LoseRequest)
    };
    fx.faulty.lock(KEY).run(body).await.unwrap();
    fx.proxy.wait_for_fault().await;
    assert!(!fx.server.exists(STORED_KEY));
}

#[tokio::test]
async fn a_release_that_is_sent_twice_leaves_the_next_holder_alone() {
    let fx = Fixture::start().await;
    let call = fx.faulty.lock(KEY).run(|_| async {
        let waiter = queue_up(&fx.direct, KEY);
        waiters_reach(&fx.faulty, KEY, 1).await;
        fx.proxy
            .fault_on_request(STORED_KEY, RequestFault::LoseReply);
        Some(waiter)
    });
    let waiter = call.await.unwrap().unwrap();
    fx.proxy.wait_for_fault().await;
    let next = soon("the waiter acquires", waiter).await.unwrap();
    fx.faulty.shutdown().await;
    next.release().await.unwrap();
}

#[tokio::test]
async fn a_call_dropped_while_its_release_is_lost_still_frees_the_key() {
    let fx = Fixture::start().await;
    let guard = fx.faulty.lock(KEY).await.unwrap();
    fx.proxy.fault_on_request(STORED_KEY, RequestFault::Stall);
    tokio::select! {
        _ = guard.release() => panic!("the request cannot have arrived"),
        () = fx.proxy.wait_for_fault() => {}
    }
    fx.proxy.cut();
    fx.wait_until_key_is_gone().await;
}

#[tokio::test]
async fn a_call_after_a_failed_release_does_not_re_enter() {
    let fx = Fixture::with_request_timeout(SHORT_TIMEOUT).await;
    let logs = Logs::collect();
    let call = fx.faulty.lock("unreleased").run(|_| async {
        fx.proxy.refuse();
        42
    });
    assert_eq!(soon("the call ends", call).await.unwrap(), 42);
    logs.wait_for_warning("unreleased").await;

    fx.server.run(&["SET", "lock:unreleased", "another's"]);
    fx.proxy.heal();
    eventually("the key is found busy", async || {
        let again = fx.faulty.lock("unreleased").wait(Duration::ZERO);
        let result = again.run(|_| async { panic!("it re-entered") }).await;
        result.is_err_and(|error| error.kind() == ErrorKind::Busy)
    })
    .await;
}

#[tokio::test]
async fn a_release_that_failed_is_retried_once_the_server_is_reachable() {
    let fx = Fixture::with_request_timeout(SHORT_TIMEOUT).await;
    let guard = fx.faulty.lock(KEY).await.unwrap();
    fx.proxy.refuse();
    assert_fails(guard.release().await, ErrorKind::Unavailable);
    fx.proxy.heal();
    fx.wait_until_key_is_gone().await;
}

#[tokio::test]
async fn a_grant_that_arrives_after_its_ttl_does_not_start_the_body() {
    let fx = Fixture::start().await;
    fx.proxy.hold_replies();
    let request = fx.faulty.lock(KEY).ttl(SHORT_TTL).wait(Duration::ZERO);
    let late = request.run(|_| async { panic!("the body ran") });
    let (result, successor) = tokio::join!(late, async {
        fx.wait_for_key().await;
        let successor = fx.acquire_next().await;
        fx.proxy.heal();
        successor
    });
    assert!(result.is_err());
    successor.assert_untouched(&fx.server).await;
}
