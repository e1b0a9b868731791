//! `scripts=off` gives the same guarantees without Lua.

use distlock::ErrorKind;
use distlock_test_support::{
    Proxy, RedisServer, RequestFault, assert_busy, assert_fails, assert_free, eventually, soon,
    with_option,
};

use crate::fixture::*;

fn url(server: &RedisServer) -> String {
    with_option(&server.url(), "scripts=off")
}

#[tokio::test]
async fn a_server_without_lua_points_to_the_option_and_works_with_it() {
    let server = RedisServer::builder()
        .args(&["--rename-command", "EVAL", ""])
        .args(&["--rename-command", "EVALSHA", ""])
        .start();
    let attempt = try_once(&connect(&server.url()).await, KEY).await;
    assert_fails_with(attempt, ErrorKind::Config, "scripts=off");

    let locker = connect(&url(&server)).await;
    let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    assert_outlasts_its_ttl(&guard).await;
    guard.release().await.unwrap();
    assert_eq!(server.keys(), [""; 0]);
}

#[tokio::test]
async fn it_shares_locks_and_fencing_numbers_with_clients_that_use_scripts() {
    let server = RedisServer::start();
    let (plain, scripted) = (connect(&url(&server)).await, connect(&server.url()).await);
    let mut last = 0;
    for (holder, other) in [
        (&plain, &scripted),
        (&scripted, &plain),
        (&plain, &scripted),
    ] {
        let guard = holder.lock(KEY).await.unwrap();
        assert_busy(other, KEY).await;
        let fence = guard.fence().await.unwrap();
        assert!(fence > std::mem::replace(&mut last, fence));
        guard.release().await.unwrap();
    }
    assert_eq!(server.keys().len(), 1, "one counter serves both");
}

#[tokio::test]
async fn a_key_taken_between_the_check_and_the_release_is_left_alone() {
    let server = RedisServer::start();
    let proxy = Proxy::start(server.address());
    let locker = connect(&format!("redis://{}?scripts=off", proxy.address())).await;
    let guard = locker.lock(KEY).await.unwrap();
    proxy.fault_on_request("MULTI", RequestFault::Stall);
    let release = tokio::spawn(guard.release());
    proxy.wait_for_fault().await;
    server.run(&["SET", STORED_KEY, "theirs"]);
    proxy.heal();

    assert_fails(soon("it ends", release).await.unwrap(), ErrorKind::Lost);
    assert_eq!(server.get(STORED_KEY).unwrap(), b"theirs");
}

#[tokio::test]
async fn a_key_taken_between_the_check_and_the_renewal_is_left_alone() {
    let server = RedisServer::start();
    let proxy = Proxy::start(server.address());
    let locker = connect(&format!("redis://{}?scripts=off", proxy.address())).await;
    proxy.fault_on_request("MULTI", RequestFault::Stall);
    let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    proxy.wait_for_fault().await;
    server.run(&["SET", STORED_KEY, "theirs"]);
    proxy.heal();

    soon("the lease is lost", guard.lost()).await;
    assert_eq!(server.pttl(STORED_KEY), -1);
}

#[tokio::test]
async fn an_acquire_whose_reply_is_lost_is_one_hold() {
    let server = RedisServer::start();
    let proxy = Proxy::start(server.address());
    let locker = connect(&format!("redis://{}?scripts=off", proxy.address())).await;
    proxy.fault_on_request("NX", RequestFault::LoseReply);
    let guard = try_once(&locker, KEY).await.unwrap();
    proxy.wait_for_fault().await;
    guard.release().await.unwrap();
    assert_eq!(server.keys(), [""; 0]);
}

#[tokio::test]
async fn an_acquire_that_arrives_after_its_release_is_undone() {
    let server = RedisServer::start();
    let proxy = Proxy::start(server.address());
    let locker = connect(&format!("redis://{}?scripts=off", proxy.address())).await;
    proxy.fault_on_request("NX", RequestFault::Stall);
    let call = tokio::spawn(locker.lock(KEY).into_future());
    proxy.wait_for_fault().await;
    call.abort();
    eventually("the release runs", async || server.calls("watch") > 0).await;

    proxy.heal();
    eventually("the acquire runs", async || server.calls("set") > 0).await;
    wait_until_empty(|| server.keys()).await;
}

#[tokio::test]
async fn a_key_of_another_type_is_busy() {
    let server = RedisServer::start();
    let locker = connect(&url(&server)).await;
    server.run(&["HSET", STORED_KEY, "owner", "1"]);
    assert_busy(&locker, KEY).await;
    server.run(&["DEL", STORED_KEY]);
    assert_free(&locker, KEY).await;
}

/// When their memory is full, Redis 6.2 and 7.0 reject every command in a transaction, even `DEL`.
fn accepts_transactions(server: &RedisServer) -> bool {
    server.run(&["MULTI"]);
    let is_queued = server.try_query::<()>(&["DEL", "nothing"]).is_ok();
    server.run(&["DISCARD"]);
    is_queued
}

#[tokio::test]
async fn a_full_server_renews_and_releases_only_if_it_still_accepts_transactions() {
    let server = RedisServer::start();
    let locker = connect(&url(&server)).await;
    let short = locker.lock("short").ttl(SHORT_TTL).await.unwrap();
    let guard = locker.lock(KEY).await.unwrap();
    server.run(&["CONFIG", "SET", "maxmemory", "1"]);

    assert_fails_with(
        try_once(&locker, "other").await,
        ErrorKind::Unavailable,
        "OOM",
    );
    if accepts_transactions(&server) {
        assert_outlasts_its_ttl(&short).await;
        guard.release().await.unwrap();
        short.release().await.unwrap();
    } else {
        assert_fails_with(guard.release().await, ErrorKind::Unavailable, "OOM");
        soon("the lease is lost", short.lost()).await;
    }
    server.run(&["CONFIG", "SET", "maxmemory", "0"]);
    wait_until_empty(|| server.keys()).await;
}
