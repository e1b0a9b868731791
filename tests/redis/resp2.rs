//! Servers without `HELLO`, and so without RESP3. The behaviour suite runs every kind of lock on one.

use distlock::ErrorKind;
use distlock_test_support::{
    Proxy, RedisServer, RedisServerBuilder, Replicated, RequestFault, assert_busy, assert_free,
    eventually, queue_up, soon, waiters_reach, with_option,
};

use crate::fixture::*;

fn without_hello() -> RedisServerBuilder {
    RedisServer::builder().without("HELLO")
}

#[tokio::test]
async fn the_lock_is_handed_off_after_a_login_and_in_another_database() {
    let server = without_hello().password("hunter2").start();
    let contention = Contention::start(&format!("{}/3", server.url()), SHORT_TTL).await;
    assert_outlasts_its_ttl(&contention.guard).await;
    assert_free(&connect(&server.url()).await, KEY).await;
    contention.assert_hands_off().await;
    assert_eq!(server.calls("publish"), 1);
    assert_config_error(&format!("redis://{}", server.address()), "no password").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sentinel_failover_and_a_moved_slot_are_followed() {
    assert_follows_a_failover(without_hello()).await;
    assert_follows_a_moved_slot(without_hello()).await;
}

#[tokio::test]
async fn a_message_that_arrives_after_its_hand_off_has_ended_grants_nothing() {
    let server = without_hello().start();
    let proxy = Proxy::start(server.address());
    let holder = connect(&server.url()).await;
    let locker = connect(&format!("redis://{}", proxy.address())).await;
    let guard = holder.lock(KEY).await.unwrap();
    let waiter = queue_up(&locker, KEY);
    waiters_reach(&holder, KEY, 1).await;

    proxy.hold_messages();
    guard.release().await.unwrap();
    let guard = soon("a poll finds the hand-off", waiter).await.unwrap();
    guard.release().await.unwrap();
    assert_eq!(server.calls("publish"), 1);

    let guard = holder.lock(KEY).await.unwrap();
    let waiter = queue_up(&locker, KEY);
    waiters_reach(&holder, KEY, 1).await;
    let polls = server.calls("lpos");
    proxy.heal();
    eventually("it polls again", async || server.calls("lpos") > polls + 1).await;
    assert!(!waiter.is_finished());
    guard.release().await.unwrap();
    assert!(soon("the waiter acquires", waiter).await.unwrap().is_held());
}

#[tokio::test]
async fn a_subscription_that_is_closed_or_falls_silent_is_replaced() {
    let server = without_hello().start();
    let proxy = Proxy::start(server.address());
    let url = format!("redis://{}", proxy.address());
    let contention = Contention::start(&url, FAILOVER_TTL).await;
    let subscribes_again = async |disturb: &dyn Fn()| {
        let before = server.calls("subscribe");
        disturb();
        eventually("it subscribes", async || server.calls("subscribe") > before).await;
    };
    subscribes_again(&|| server.run(&["CLIENT", "KILL", "TYPE", "pubsub"])).await;
    subscribes_again(&|| proxy.hold_messages()).await;
    proxy.heal();
    contention.assert_hands_off().await;
}

#[tokio::test]
async fn a_waiter_in_redissons_layout_subscribes_on_the_second_connection() {
    let server = without_hello().start();
    let proxy = Proxy::start(server.address());
    let holder = connect(&with_option(&server.url(), "layout=redisson")).await;
    let locker = connect(&format!("redis://{}?layout=redisson", proxy.address())).await;
    let subscribers = || {
        let channel = format!("redisson_lock__channel:{{{KEY}}}");
        (server.query::<(String, usize)>(&["PUBSUB", "NUMSUB", &channel])).1
    };
    let guard = holder.lock(KEY).await.unwrap();
    proxy.fault_on_request("subscribe", RequestFault::Stall);
    let waiter = queue_up(&locker, KEY);
    proxy.wait_for_fault().await;
    assert_free(&locker, "the stalled subscription delays no other key").await;
    proxy.heal();
    eventually("it subscribes", async || subscribers() == 1).await;

    guard.release().await.unwrap();
    let _guard = soon("the waiter acquires", waiter).await.unwrap();
    assert_busy(&holder, KEY).await;
    eventually("it unsubscribes", async || subscribers() == 0).await;
}

#[tokio::test]
async fn waiters_poll_where_there_is_no_pub_sub_either() {
    let server = without_hello().without("SUBSCRIBE").start();
    let (holder, locker) = (connect(&server.url()).await, connect(&server.url()).await);
    let guard = holder.lock(KEY).await.unwrap();
    let waiter = queue_up(&locker, KEY);
    eventually("it polls", async || server.script_calls() > 10).await;
    assert_eq!(server.calls("rpush"), 0);
    guard.release().await.unwrap();
    assert!(soon("the waiter acquires", waiter).await.unwrap().is_held());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_primary_that_becomes_a_writable_replica_stops_granting_and_renewing() {
    let writable = without_hello().args(&["--replica-read-only", "no"]);
    let mut group = Replicated::start_with(&writable, 1);
    let locker = connect(&group.url()).await;
    let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    group.sync();
    group.promote(1);
    soon("the lease is lost", guard.lost()).await;
    let attempt = try_once(&locker, "other").await;
    assert_fails_with(attempt, ErrorKind::Unavailable, "is a replica");
}

#[tokio::test]
async fn the_options_that_need_a_real_server_still_work() {
    let group = Replicated::start_with(&without_hello(), 1);
    for option in ["scripts=off", "replicas=1", "restart_grace=3s"] {
        let locker = connect(&with_option(&group.url(), option)).await;
        let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
        guard.fence().await.unwrap();
        guard.release().await.unwrap();
    }
}
