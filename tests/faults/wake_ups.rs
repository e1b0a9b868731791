//! A waiter gets the lock although its wake-up goes astray.

use std::time::Duration;

use distlock_test_support::{
    Flavor, RedisServer, Trap, eventually, on_new_runtime, queue_up, soon, waiters_reach,
};

use crate::rig::{KEY, Rig, SHORT_TIMEOUT, SHORT_TTL, connect, server_empties};

#[tokio::test]
async fn a_release_while_the_waiter_is_still_subscribing_is_not_missed() {
    let rig = Rig::start().await;
    let guard = rig.direct.lock(KEY).await.unwrap();
    rig.proxy.trap("SUBSCRIBE", Trap::Stall);
    // A new runtime has to open a connection, and subscribe on it.
    let locker = rig.faulty.clone();
    let waiter = on_new_runtime(Flavor::CurrentThread, async move {
        locker.lock(KEY).run(|_| async {}).await
    });
    let (acquired, ()) = tokio::join!(waiter, async {
        rig.proxy.sprung().await;
        guard.release().await.unwrap();
        rig.proxy.heal();
    });
    acquired.unwrap();
}

#[tokio::test]
async fn a_release_while_the_waiters_subscription_is_down_is_not_missed() {
    let rig = Rig::start().await;
    let guard = rig.direct.lock(KEY).await.unwrap();
    let waiter = queue_up(&rig.faulty, KEY);
    waiters_reach(&rig.direct, KEY, 1).await;

    let channels = rig.server.channels();
    rig.proxy.refuse();
    eventually("it is down", async || rig.server.channels() < channels).await;
    guard.release().await.unwrap();
    rig.proxy.heal();

    let next = soon("the waiter acquires", waiter).await.unwrap();
    next.release().await.unwrap();
    server_empties(&rig.server).await;
}

#[tokio::test]
async fn a_wake_up_that_is_dropped_on_the_way_is_made_up_for() {
    let rig = Rig::with_request_timeout(SHORT_TIMEOUT).await;
    let guard = rig.direct.lock(KEY).await.unwrap();
    let waiter = queue_up(&rig.faulty, KEY);
    waiters_reach(&rig.direct, KEY, 1).await;

    rig.proxy.silence();
    guard.release().await.unwrap();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    next.release().await.unwrap();
}

#[tokio::test]
async fn a_wake_up_that_arrives_after_its_claim_ran_out_grants_nothing() {
    let rig = Rig::start().await;
    let guard = rig.direct.lock(KEY).await.unwrap();
    let waiter = queue_up(&rig.faulty, KEY);
    waiters_reach(&rig.direct, KEY, 1).await;

    rig.proxy.hold_replies();
    rig.proxy.hold_requests();
    guard.release().await.unwrap();
    let successor = rig.succeed().await;
    rig.proxy.heal();

    waiters_reach(&rig.direct, KEY, 1).await;
    assert!(!waiter.is_finished());
    successor.assert_untouched(&rig.server).await;
    assert!(soon("the waiter acquires", waiter).await.unwrap().is_held());
}

#[tokio::test]
async fn a_waiter_notices_an_expiry_that_nobody_announces() {
    let rig = Rig::start().await;
    let silent = rig.faulty.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    let waiter = queue_up(&rig.direct, KEY);
    waiters_reach(&rig.faulty, KEY, 1).await;
    rig.proxy.refuse();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    assert!(next.is_held() && !silent.is_held());
}

#[tokio::test]
async fn the_lock_changes_hands_over_a_slow_link() {
    let rig = Rig::start().await;
    rig.proxy.delay(Duration::from_millis(100));
    let guard = rig.direct.lock(KEY).await.unwrap();
    let waiter = queue_up(&rig.faulty, KEY);
    waiters_reach(&rig.direct, KEY, 1).await;
    guard.release().await.unwrap();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    next.release().await.unwrap();
    server_empties(&rig.server).await;
}

#[tokio::test]
async fn users_who_are_denied_channels_still_take_turns() {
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
    server_empties(&server).await;
}

#[tokio::test]
async fn a_hand_off_works_with_a_ttl_far_longer_than_its_claim() {
    let rig = Rig::start().await;
    let guard = rig.direct.lock(KEY).await.unwrap();
    let waiter = rig.faulty.lock(KEY).ttl(Duration::from_secs(24 * 3600));
    let waiter = tokio::spawn(waiter.run(|_| tokio::time::sleep(SHORT_TTL)));
    waiters_reach(&rig.direct, KEY, 1).await;
    guard.release().await.unwrap();
    soon("the body ends", waiter).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_short_wait_is_not_refused_by_the_callers_own_dropped_guard() {
    let rig = Rig::start().await;
    rig.proxy.delay(Duration::from_millis(20));
    for _ in 0..10 {
        let request = rig.faulty.lock(KEY).wait(Duration::from_millis(5));
        drop(request.await.unwrap());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lease_that_was_handed_off_survives_a_pause_just_after_its_grant() {
    let rig = Rig::start().await;
    let guard = rig.direct.lock(KEY).await.unwrap();
    let waiter = rig.faulty.lock(KEY).ttl(Duration::from_secs(30));
    let body = waiter.run(|lease| {
        rig.server.run(&["CLIENT", "PAUSE", "3000"]);
        async move { lease.fence().await }
    });
    let release = async {
        waiters_reach(&rig.direct, KEY, 1).await;
        guard.release().await.unwrap();
    };
    tokio::join!(body, release).0.unwrap().unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lease_that_was_handed_off_survives_a_dead_renewal_connection() {
    let rig = Rig::with_request_timeout(SHORT_TTL).await;
    let guard = rig.direct.lock(KEY).await.unwrap();
    let waiter = rig.faulty.lock(KEY).ttl(Duration::from_secs(30));
    let body = waiter.run(|_| {
        rig.proxy.silence();
        tokio::time::sleep(SHORT_TTL)
    });
    let release = async {
        waiters_reach(&rig.direct, KEY, 1).await;
        guard.release().await.unwrap();
    };
    tokio::join!(body, release).0.unwrap();
}
