//! The ways in which Kvrocks differs from Redis. The behaviour suite runs on it too, and
//! `tests/lua_model/expiry.rs` covers keys that expire within a script.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use distlock::ErrorKind;
use distlock_test_support::{
    LONG, Proxy, RedisServer, RequestFault, assert_fails, assert_free, eventually,
};
use tokio::task::JoinSet;

use crate::fixture::*;

/// Kvrocks sends pub/sub messages as plain arrays, which must not be mistaken for replies.
#[tokio::test(flavor = "multi_thread")]
async fn hand_offs_among_other_requests_grant_no_key_twice_and_close_no_connection() {
    let server = RedisServer::kvrocks();
    let mut lockers = Vec::new();
    for _ in 0..4 {
        let locker = connect(&server.url()).await;
        assert_free(&locker, KEY).await;
        lockers.push(locker);
    }
    let connections = server.info("total_connections_received");
    assert!(!connections.is_empty());

    let mut tasks = JoinSet::new();
    for key in 0..8 {
        let is_held = Arc::new(AtomicBool::new(false));
        for locker in &lockers {
            let (locker, is_held) = (locker.clone(), is_held.clone());
            tasks.spawn(async move {
                for _ in 0..50 {
                    let body = |_| async {
                        assert!(!is_held.swap(true, SeqCst), "two holders");
                        tokio::task::yield_now().await;
                        is_held.store(false, SeqCst);
                    };
                    locker.lock(format!("job:{key}")).run(body).await.unwrap();
                }
            });
        }
    }
    tasks.join_all().await;
    assert_eq!(server.info("total_connections_received"), connections);
}

/// Kvrocks runs a transaction even if a watched key has expired meanwhile.
#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_expires_before_the_transaction_runs_does_not_count_as_renewed() {
    let server = RedisServer::kvrocks();
    let proxy = Proxy::start(server.address());
    let locker = connect(&format!("redis://{}?scripts=off", proxy.address())).await;

    let call = locker.lock(KEY).run(|_| async {
        server.run(&["PEXPIRE", STORED_KEY, &SHORT_TTL.as_millis().to_string()]);
        proxy.fault_on_request("MULTI", RequestFault::Stall);
        // A nested `min_hold` sends a renewal, and its body starts only if that succeeds.
        let nested = locker.lock(KEY).min_hold(LONG);
        let nested = nested.run(|_| async { panic!("a body started without its key") });
        let expire = async {
            proxy.wait_for_fault().await;
            eventually("the key expires", async || !server.exists(STORED_KEY)).await;
            proxy.heal();
        };
        tokio::join!(nested, expire).0
    });
    assert_fails(call.await.and_then(|nested| nested), ErrorKind::Lost);
}

/// Kvrocks stores each write of a script by itself, so a crash can fall between `HSET` and
/// `PEXPIRE`.
#[tokio::test(flavor = "multi_thread")]
async fn a_redisson_lock_that_a_crash_left_without_an_expiry_comes_free() {
    let server = RedisServer::kvrocks();
    let locker = connect(&format!("{}?layout=redisson", server.url())).await;
    server.run(&["HSET", "ours", "dl1:abc:1:1:host", "1"]);
    server.run(&["HSET", "theirs", "someone-else", "1"]);

    let guard = locker.lock("ours").ttl(SHORT_TTL).await.unwrap();
    guard.release().await.unwrap();

    assert_fails(try_once(&locker, "theirs").await, ErrorKind::Busy);
    assert_eq!(server.pttl("theirs"), -1);
}
