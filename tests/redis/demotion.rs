//! A replica grants no lock. That includes a primary that is demoted while its connections stay
//! open.
//!
//! A proxy stands for a DNS name that moves to the new primary.

use distlock::ErrorKind;
use distlock_test_support::{
    GroupOptions, Proxy, RedisServer, RedisServerBuilder, Replicated, RequestFault, SentinelGroup,
    assert_fails, assert_free, eventually, soon,
};

use crate::fixture::*;

fn demote(group: &mut Replicated, name: &Proxy) {
    group.sync();
    name.point_to(group.servers[1].address());
    group.promote(1);
}

#[tokio::test(flavor = "multi_thread")]
async fn renewals_and_notifications_move_to_the_new_primary() {
    for options in ["", "?replicas=1"] {
        let mut group = Replicated::start(1);
        let name = Proxy::start(group.primary().address());
        let url = format!("redis://{}{options}", name.address());
        let contention = Contention::start(&url, SHORT_TTL * 2).await;
        // After the first renewal, the background thread's connection is open too.
        wait_for_renewal(group.primary()).await;
        demote(&mut group, &name);
        wait_for_renewal(group.primary()).await;
        contention.assert_hands_off().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_first_acquire_and_release_after_a_demotion_succeed() {
    for options in ["", "?scripts=off"] {
        let mut group = Replicated::start(1);
        let name = Proxy::start(group.primary().address());
        let url = format!("redis://{}{options}", name.address());
        let (locker, peer) = (connect(&url).await, connect(&url).await);
        assert_free(&locker, KEY).await;
        assert_free(&peer, KEY).await;
        let guard = locker.lock(KEY).await.unwrap();
        demote(&mut group, &name);

        guard.release().await.unwrap();
        let _guard = try_once(&peer, KEY).await.unwrap();
        assert!(group.primary().exists(STORED_KEY));
    }
}

#[tokio::test]
async fn a_replica_is_unavailable_until_it_is_promoted() {
    let mut group = Replicated::start(1);
    let locker = connect(&group.servers[1].url()).await;
    let attempt = try_once(&locker, KEY).await;
    assert_fails_with(attempt, ErrorKind::Unavailable, "READONLY");
    group.promote(1);
    eventually("it grants", async || try_once(&locker, KEY).await.is_ok()).await;
}

const URLS: [&str; 4] = [
    "redis://ADDRESS",
    "redis://ADDRESS?scripts=off",
    "redis://ADDRESS?layout=redisson",
    "redlock://ADDRESS",
];

fn writable() -> RedisServerBuilder {
    RedisServer::builder().args(&["--replica-read-only", "no"])
}

#[tokio::test]
async fn a_writable_replica_grants_nothing_but_shows_the_status() {
    let group = Replicated::start_with(&writable(), 1);
    let replica = &group.servers[1];
    for url_pattern in URLS {
        let locker = connect(&url_pattern.replace("ADDRESS", &replica.address().to_string())).await;
        let attempt = try_once(&locker, KEY).await;
        assert_fails_with(attempt, ErrorKind::Unavailable, "is a replica");
        assert_eq!(locker.status(KEY).await.unwrap(), None);
    }
    assert_eq!(replica.keys(), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_primary_that_becomes_a_writable_replica_stops_granting_and_renewing() {
    let mut group = Replicated::start_with(&writable(), 1);
    let address = group.primary().address().to_string();
    let mut holders = Vec::new();
    for (index, url_pattern) in URLS.iter().enumerate() {
        let locker = connect(&url_pattern.replace("ADDRESS", &address)).await;
        let guard = locker.lock(format!("held:{index}")).ttl(SHORT_TTL).await;
        holders.push((locker, guard.unwrap()));
    }
    group.sync();
    group.promote(1);

    for (locker, guard) in holders {
        soon("the lease is lost", guard.lost()).await;
        let attempt = try_once(&locker, KEY).await;
        assert_fails_with(attempt, ErrorKind::Unavailable, "is a replica");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_writable_replica_grants_nothing_even_if_the_sentinels_name_it() {
    let group = SentinelGroup::start_with(&GroupOptions {
        server: writable(),
        ..GroupOptions::steady()
    });
    let other = RedisServer::start();
    let port = other.address().port().to_string();
    group.primary().run(&["REPLICAOF", "127.0.0.1", &port]);
    let attempt = try_once(&connect(&group.url()).await, KEY).await;
    assert_fails_with(attempt, ErrorKind::Unavailable, "is a replica");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_that_is_closed_at_its_hello_does_not_disable_the_role_check() {
    let group = Replicated::start_with(&writable(), 1);
    let proxy = Proxy::start(group.servers[1].address());
    let locker = connect(&format!("redis://{}?scripts=off", proxy.address())).await;
    for _ in 0..2 {
        proxy.fault_on_request("HELLO", RequestFault::LoseRequest);
        assert_fails(try_once(&locker, KEY).await, ErrorKind::Unavailable);
        proxy.wait_for_fault().await;
    }
    assert_eq!(group.servers[1].keys(), [""; 0]);
}
