//! Restarts, full memory, idle timeouts and silent connections, for each backend that can use
//! a single server.

use distlock::ErrorKind;
use distlock_test_support::{
    Proxy, RedisServer, assert_busy, assert_free, assert_freed, assert_outlasts, eventually,
    queue_up, soon, waiters_reach,
};

use crate::fixture::*;

/// Makes a test of each case for each URL, in which `{}` is the server's address.
macro_rules! on_each {
    ($cases:tt, $($name:ident: $url:literal),*) => { $(on_each!(@one $name, $url, $cases);)* };
    (@one $name:ident, $url:literal, [$($case:ident,)*]) => {
        mod $name {
            $(
                #[tokio::test]
                async fn $case() {
                    super::$case(|address| format!($url, address)).await;
                }
            )*
        }
    };
}

on_each!(
    [
        a_restart_ends_the_lease_and_lets_the_waiter_in,
        a_release_succeeds_after_the_idle_timeout,
        a_lock_is_renewed_and_released_when_its_connections_go_silent,
    ],
    scripts: "redis://{}",
    scripts_off: "redis://{}?scripts=off",
    redlock: "redlock://{}"
);

// A full server behaves differently with `scripts=off`, which `scripts_off.rs` tests.
on_each!(
    [a_full_server_grants_nothing_but_renews_and_releases,],
    full_with_scripts: "redis://{}",
    full_with_redlock: "redlock://{}"
);

type Url = fn(std::net::SocketAddr) -> String;

async fn a_restart_ends_the_lease_and_lets_the_waiter_in(url: Url) {
    let mut server = RedisServer::start();
    let url = url(server.address());
    let (locker, peer) = (connect(&url).await, connect(&url).await);
    let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    let fence = guard.fence().await.unwrap();
    let waiter = queue_up(&peer, KEY);
    waiters_reach(&peer, KEY, 1).await;
    server.restart();

    soon("the lease is lost", guard.lost()).await;
    let next = soon("the waiter acquires", waiter).await.unwrap();
    assert!(next.fence().await.unwrap() > fence);
    drop(guard);
    assert_busy(&locker, KEY).await;
}

async fn a_full_server_grants_nothing_but_renews_and_releases(url: Url) {
    let server = RedisServer::start();
    let locker = connect(&url(server.address())).await;
    let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    server.run(&["CONFIG", "SET", "maxmemory", "1"]);

    let attempt = try_once(&locker, "other").await;
    assert_fails_with(attempt, ErrorKind::Unavailable, "OOM");
    assert_outlasts_its_ttl(&guard).await;
    guard.release().await.unwrap();
    assert!(!server.exists(STORED_KEY));
    server.run(&["CONFIG", "SET", "maxmemory", "0"]);
    assert_free(&locker, "other").await;
}

async fn a_release_succeeds_after_the_idle_timeout(url: Url) {
    let server = RedisServer::builder().args(&["--timeout", "1"]).start();
    // A subscriber would never be timed out.
    server.run(&["ACL", "SETUSER", "default", "-subscribe"]);
    let locker = connect(&url(server.address())).await;
    assert_free(&locker, KEY).await;
    let guard = locker.lock(KEY).await.unwrap();
    eventually("the server disconnects", async || server.connections() == 0).await;
    guard.release().await.unwrap();
    assert!(!server.exists(STORED_KEY));
}

async fn a_lock_is_renewed_and_released_when_its_connections_go_silent(url: Url) {
    let server = RedisServer::start();
    let proxy = Proxy::start(server.address());
    let locker = connect_with_short_timeout(&url(proxy.address())).await;
    // Half of the `ttl` passes before a renewal is tried on a new connection, so it is doubled.
    let ttl = SHORT_TTL * 2;
    let guard = locker.lock(KEY).ttl(ttl).await.unwrap();
    let lasting = locker.lock("lasting").await.unwrap();
    wait_for_renewal(&server).await;
    proxy.silence();

    assert_outlasts(&guard, ttl).await;
    proxy.silence();
    drop(lasting);
    assert_freed(&connect(&server.url()).await, "lasting").await;
    assert_freed(&locker, "lasting").await;
}
