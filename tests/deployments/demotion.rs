//! A primary becomes a replica with its sockets still open, and its name moves to the new one.

use distlock::ErrorKind;
use distlock_test_support::{Proxy, Replicated, assert_free, eventually};

use crate::common::*;

fn demote(group: &mut Replicated, name: &Proxy) {
    group.sync();
    name.point_to(group.servers[1].address());
    group.promote(1);
}

#[tokio::test(flavor = "multi_thread")]
async fn renewal_and_wake_up_move_to_the_new_primary() {
    for options in ["", "?replicas=1"] {
        let mut group = Replicated::start(1);
        let name = Proxy::start(group.primary().address());
        let url = format!("redis://{}{options}", name.address());
        let contention = Contention::start(&url, SHORT_TTL * 3).await;
        // So that the renewing connection is open too.
        is_renewed_on(group.primary()).await;
        demote(&mut group, &name);
        is_renewed_on(group.primary()).await;
        contention.assert_hands_over().await;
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
        assert!(group.primary().exists(STORED));
    }
}

#[tokio::test]
async fn a_replica_is_unavailable_until_it_is_promoted() {
    let mut group = Replicated::start(1);
    let locker = connect(&group.servers[1].url()).await;
    let attempt = try_once(&locker, KEY).await;
    assert_names(attempt, ErrorKind::Unavailable, "READONLY");
    group.promote(1);
    eventually("it grants", async || try_once(&locker, KEY).await.is_ok()).await;
}
