//! Hand-offs on Redis, when the notification to the waiter is lost or late.

use std::time::Duration;

use distlock_test_support::{
    Flavor, RedisServer, RequestFault, eventually, on_new_runtime, queue_up, soon, waiters_reach,
};

use crate::fixture::{Fixture, KEY, SHORT_TIMEOUT, SHORT_TTL, connect, wait_for_empty_server};

/// Longer than the hand-off lease of one second, which is all that a release gives the next waiter.
const PAST_HAND_OFF_LEASE: Duration = Duration::from_millis(1500);

#[tokio::test]
async fn a_release_while_the_waiter_is_still_subscribing_is_not_missed() {
    let fx = Fixture::start().await;
    let guard = fx.direct.lock(KEY).await.unwrap();
    fx.proxy.fault_on_request("SUBSCRIBE", RequestFault::Stall);
    // A new runtime has to open a connection, and subscribe on it.
    let locker = fx.faulty.clone();
    let waiter = on_new_runtime(Flavor::CurrentThread, async move {
        locker.lock(KEY).run(|_| async {}).await
    });
    let (acquired, ()) = tokio::join!(waiter, async {
        fx.proxy.wait_for_fault().await;
        guard.release().await.unwrap();
        fx.proxy.heal();
    });
    acquired.unwrap();
}

#[tokio::test]
async fn a_release_while_the_waiters_subscription_is_down_is_not_missed() {
    let fx = Fixture::start().await;
    let guard = fx.direct.lock(KEY).await.unwrap();
    let waiter = queue_up(&fx.faulty, KEY);
    waiters_reach(&fx.direct, KEY, 1).await;

    let channels = fx.server.channels();
    fx.proxy.refuse();
    eventually("it is down", async || fx.server.channels() < channels).await;
    guard.release().await.unwrap();
    fx.proxy.heal();

    let next = soon("the waiter acquires", waiter).await.unwrap();
    next.release().await.unwrap();
    wait_for_empty_server(&fx.server).await;
}

#[tokio::test]
async fn a_waiter_acquires_although_its_notification_is_lost() {
    let fx = Fixture::with_request_timeout(SHORT_TIMEOUT).await;
    let guard = fx.direct.lock(KEY).await.unwrap();
    let waiter = queue_up(&fx.faulty, KEY);
    waiters_reach(&fx.direct, KEY, 1).await;

    fx.proxy.silence();
    guard.release().await.unwrap();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    next.release().await.unwrap();
}

#[tokio::test]
async fn a_notification_that_arrives_after_its_hand_off_lease_expired_grants_nothing() {
    let fx = Fixture::start().await;
    let guard = fx.direct.lock(KEY).await.unwrap();
    let waiter = queue_up(&fx.faulty, KEY);
    waiters_reach(&fx.direct, KEY, 1).await;

    fx.proxy.hold_replies();
    fx.proxy.hold_requests();
    guard.release().await.unwrap();
    let successor = fx.acquire_next().await;
    fx.proxy.heal();

    waiters_reach(&fx.direct, KEY, 1).await;
    assert!(!waiter.is_finished());
    successor.assert_untouched(&fx.server).await;
    assert!(soon("the waiter acquires", waiter).await.unwrap().is_held());
}

#[tokio::test]
async fn a_waiter_notices_an_expiry_without_a_notification() {
    let fx = Fixture::start().await;
    let silent = fx.faulty.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    let waiter = queue_up(&fx.direct, KEY);
    waiters_reach(&fx.faulty, KEY, 1).await;
    fx.proxy.refuse();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    assert!(next.is_held() && !silent.is_held());
}

#[tokio::test]
async fn a_hand_off_works_over_a_slow_connection() {
    let fx = Fixture::start().await;
    fx.proxy.delay(Duration::from_millis(100));
    let guard = fx.direct.lock(KEY).await.unwrap();
    let waiter = queue_up(&fx.faulty, KEY);
    waiters_reach(&fx.direct, KEY, 1).await;
    guard.release().await.unwrap();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    next.release().await.unwrap();
    wait_for_empty_server(&fx.server).await;
}

#[tokio::test]
async fn waiters_acquire_although_the_acl_denies_channels() {
    let server = RedisServer::start();
    let rights = ["on", ">pw", "~*", "+@all", "resetchannels"];
    server.run(&[&["ACL", "SETUSER", "narrow"], &rights[..]].concat());
    let narrow = format!("redis://narrow:pw@{}", server.address());
    let full = server.url();

    for (holder, waiter) in [(&narrow, &narrow), (&narrow, &full), (&full, &narrow)] {
        let guard = connect(holder).await.lock(KEY).await.unwrap();
        let locker = connect(waiter).await;
        let before = server.script_calls();
        let waiter = queue_up(&locker, KEY);
        eventually("it has tried", async || server.script_calls() > before).await;

        guard.release().await.unwrap();
        let next = soon("the waiter acquires", waiter).await.unwrap();
        next.release().await.unwrap();
    }
    wait_for_empty_server(&server).await;
}

#[tokio::test]
async fn a_lease_that_was_handed_off_outlasts_its_hand_off_lease() {
    let fx = Fixture::start().await;
    let guard = fx.direct.lock(KEY).await.unwrap();
    let waiter = fx.faulty.lock(KEY).ttl(Duration::from_secs(24 * 3600));
    let waiter = tokio::spawn(waiter.run(|_| tokio::time::sleep(PAST_HAND_OFF_LEASE)));
    waiters_reach(&fx.direct, KEY, 1).await;
    guard.release().await.unwrap();
    soon("the body ends", waiter).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_short_wait_does_not_fail_because_of_the_callers_own_dropped_guard() {
    let fx = Fixture::start().await;
    fx.proxy.delay(Duration::from_millis(20));
    for _ in 0..10 {
        let request = fx.faulty.lock(KEY).wait(Duration::from_millis(5));
        drop(request.await.unwrap());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lease_that_was_handed_off_survives_a_pause_just_after_its_grant() {
    let fx = Fixture::start().await;
    let guard = fx.direct.lock(KEY).await.unwrap();
    let waiter = fx.faulty.lock(KEY).ttl(Duration::from_secs(30));
    let body = waiter.run(|lease| {
        fx.server.run(&["CLIENT", "PAUSE", "3000"]);
        async move { lease.fence().await }
    });
    let release = async {
        waiters_reach(&fx.direct, KEY, 1).await;
        guard.release().await.unwrap();
    };
    tokio::join!(body, release).0.unwrap().unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lease_that_was_handed_off_survives_a_dead_renewal_connection() {
    let fx = Fixture::with_request_timeout(SHORT_TIMEOUT).await;
    let guard = fx.direct.lock(KEY).await.unwrap();
    let waiter = fx.faulty.lock(KEY).ttl(Duration::from_secs(30));
    let body = waiter.run(|_| {
        fx.proxy.silence();
        tokio::time::sleep(PAST_HAND_OFF_LEASE)
    });
    let release = async {
        waiters_reach(&fx.direct, KEY, 1).await;
        guard.release().await.unwrap();
    };
    tokio::join!(body, release).0.unwrap();
}
