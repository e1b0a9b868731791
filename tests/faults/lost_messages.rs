//! Requests and replies that are lost, late or sent twice.

use std::time::Duration;

use distlock::ErrorKind;
use distlock_test_support::{
    LONG, Trap, assert_busy, assert_fails, assert_freed, eventually, queue_up, soon, waiters_reach,
};

use crate::logs::Logs;
use crate::rig::{KEY, Rig, SHORT_TIMEOUT, SHORT_TTL, STORED, server_empties, traffic_stops};

async fn drop_the_call_between_grant_and_reply(rig: &Rig, ttl: Duration) {
    rig.proxy.hold_replies();
    tokio::select! {
        _ = rig.faulty.lock(KEY).ttl(ttl) => panic!("no reply can have come"),
        () = rig.key_appears() => {}
    }
    rig.proxy.heal();
}

#[tokio::test]
async fn a_call_dropped_between_grant_and_reply_frees_the_key() {
    let rig = Rig::start().await;
    drop_the_call_between_grant_and_reply(&rig, LONG).await;
    server_empties(&rig.server).await;
}

#[tokio::test]
async fn a_call_dropped_between_grant_and_reply_is_never_renewed() {
    let rig = Rig::start().await;
    drop_the_call_between_grant_and_reply(&rig, SHORT_TTL).await;
    traffic_stops(&rig.server).await;
    assert!(!rig.server.exists(STORED));
}

#[tokio::test]
async fn an_acquire_whose_reply_is_lost_makes_one_hold() {
    let rig = Rig::start().await;
    rig.proxy.trap(STORED, Trap::LoseReply);
    let guard = rig.faulty.lock(KEY).await.unwrap();
    rig.proxy.sprung().await;
    assert_busy(&rig.direct, KEY).await;

    guard.release().await.unwrap();
    assert!(!rig.server.exists(STORED));
    server_empties(&rig.server).await;
}

#[tokio::test]
async fn a_waiter_whose_reply_is_lost_is_queued_once() {
    let rig = Rig::start().await;
    let guard = rig.direct.lock(KEY).await.unwrap();
    rig.proxy.trap(STORED, Trap::LoseReply);
    let waiter = queue_up(&rig.faulty, KEY);
    rig.proxy.sprung().await;
    waiters_reach(&rig.direct, KEY, 1).await;

    guard.release().await.unwrap();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    waiters_reach(&rig.direct, KEY, 0).await;
    next.release().await.unwrap();
    server_empties(&rig.server).await;
}

#[tokio::test]
async fn an_acquire_that_arrives_after_its_caller_gave_up_leaves_no_lock() {
    let rig = Rig::with_request_timeout(SHORT_TIMEOUT).await;
    let before = rig.server.script_calls();
    rig.proxy.trap(STORED, Trap::Stall);
    tokio::select! {
        _ = rig.faulty.lock(KEY) => panic!("the request cannot have arrived"),
        () = rig.proxy.sprung() => {}
    }
    // The clean-up goes round the stalled connection, and so overtakes the acquire.
    let calls = || rig.server.script_calls() - before;
    eventually("the clean-up arrives", async || calls() > 0).await;
    let overtaking = calls();
    rig.proxy.heal();
    eventually("the acquire arrives", async || calls() > overtaking).await;
    assert_freed(&rig.direct, KEY).await;
}

#[tokio::test]
async fn a_release_that_is_lost_is_sent_again() {
    let rig = Rig::start().await;
    let body = |_| async { rig.proxy.trap(STORED, Trap::LoseRequest) };
    rig.faulty.lock(KEY).run(body).await.unwrap();
    rig.proxy.sprung().await;
    assert!(!rig.server.exists(STORED));
}

#[tokio::test]
async fn a_release_that_is_sent_twice_leaves_the_next_holder_alone() {
    let rig = Rig::start().await;
    let call = rig.faulty.lock(KEY).run(|_| async {
        let waiter = queue_up(&rig.direct, KEY);
        waiters_reach(&rig.faulty, KEY, 1).await;
        rig.proxy.trap(STORED, Trap::LoseReply);
        Some(waiter)
    });
    let waiter = call.await.unwrap().unwrap();
    rig.proxy.sprung().await;
    let next = soon("the waiter acquires", waiter).await.unwrap();
    rig.faulty.shutdown().await;
    next.release().await.unwrap();
}

#[tokio::test]
async fn a_call_dropped_while_its_release_is_lost_still_frees_the_key() {
    let rig = Rig::start().await;
    let guard = rig.faulty.lock(KEY).await.unwrap();
    rig.proxy.trap(STORED, Trap::Stall);
    tokio::select! {
        _ = guard.release() => panic!("the request cannot have arrived"),
        () = rig.proxy.sprung() => {}
    }
    rig.proxy.cut();
    rig.key_goes().await;
}

#[tokio::test]
async fn a_call_after_a_failed_release_is_no_re_entry() {
    let (rig, logs) = (
        Rig::with_request_timeout(SHORT_TIMEOUT).await,
        Logs::collect(),
    );
    let call = rig.faulty.lock("unreleased").run(|_| async {
        rig.proxy.refuse();
        42
    });
    assert_eq!(soon("the call ends", call).await.unwrap(), 42);
    logs.warn_of("unreleased").await;

    rig.server.run(&["SET", "lock:unreleased", "another's"]);
    rig.proxy.heal();
    eventually("the key is found busy", async || {
        let again = rig.faulty.lock("unreleased").wait(Duration::ZERO);
        let result = again.run(|_| async { panic!("it re-entered") }).await;
        result.is_err_and(|error| error.kind() == ErrorKind::Busy)
    })
    .await;
}

#[tokio::test]
async fn a_release_that_failed_is_made_up_for_once_the_link_is_back() {
    let rig = Rig::with_request_timeout(SHORT_TIMEOUT).await;
    let guard = rig.faulty.lock(KEY).await.unwrap();
    rig.proxy.refuse();
    assert_fails(guard.release().await, ErrorKind::Unavailable);
    rig.proxy.heal();
    rig.key_goes().await;
}

#[tokio::test]
async fn a_grant_that_arrives_after_its_ttl_does_not_start_the_body() {
    let rig = Rig::start().await;
    rig.proxy.hold_replies();
    let request = rig.faulty.lock(KEY).ttl(SHORT_TTL).wait(Duration::ZERO);
    let late = request.run(|_| async { panic!("the body ran") });
    let (result, successor) = tokio::join!(late, async {
        rig.key_appears().await;
        let successor = rig.succeed().await;
        rig.proxy.heal();
        successor
    });
    assert!(result.is_err());
    successor.assert_untouched(&rig.server).await;
}
