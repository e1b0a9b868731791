//! ZooKeeper.

use std::time::Duration;

use distlock::ErrorKind;
use distlock_test_support::{
    Proxy, ReservedPort, Store, Trap, assert_busy, assert_fails, assert_free, assert_freed, soon,
};

use crate::rig::*;

/// Other releases rely on this name: the SHA-256 of `lock:coupon:7`.
#[tokio::test]
async fn the_node_is_named_by_the_documented_digest() {
    let space = Store::ZooKeeper.shared();
    let _held = connect(&space.url()).await.lock(KEY).await.unwrap();
    assert_eq!(
        space.locks(),
        ["535509512f982cfe94947493fd081ccd9d6c7fd503abc49d568aefb581a86ebc"]
    );
}

#[tokio::test]
async fn a_child_whose_reply_was_lost_is_found_again_and_used_or_deleted() {
    let space = Store::ZooKeeper.shared();
    let proxy = Proxy::start(space.address());
    let faulty = connect(&space.url_via(proxy.address())).await;
    let direct = connect(&space.url()).await;
    assert_free(&faulty, "opens the session").await;

    // A second child would wait behind the first for as long as the session lives.
    proxy.trap("/x_", Trap::LoseReply);
    let held = faulty.lock(KEY).await.unwrap();
    proxy.sprung().await;
    assert_busy(&direct, KEY).await;
    held.release().await.unwrap();
    assert_eq!(space.locks(), [""; 0]);

    proxy.trap("/x_", Trap::LoseReply);
    drop(faulty.lock(KEY).wait(Duration::ZERO).await);
    proxy.sprung().await;
    assert_freed(&direct, KEY).await;
    store_empties(&space).await;
}

#[tokio::test]
async fn a_client_that_vanishes_between_the_node_and_its_child_leaves_nothing() {
    let space = Store::ZooKeeper.shared();
    let proxy = Proxy::start(space.address());
    let faulty = connect(&space.url_via(proxy.address())).await;
    proxy.trap("/x_", Trap::Truncate);
    let request = faulty.lock(KEY).ttl(SHORT_TTL * 2).wait(Duration::ZERO);
    assert_fails(request.await, ErrorKind::Unavailable);
    proxy.sprung().await;
    store_empties(&space).await;
}

#[tokio::test]
async fn a_lease_and_its_release_outlast_a_reconnection() {
    let space = Store::ZooKeeper.shared();
    let proxy = Proxy::start(space.address());
    let faulty = connect(&space.url_via(proxy.address())).await;
    let direct = connect(&space.url()).await;
    let held = faulty.lock(KEY).await.unwrap();
    proxy.cut();
    assert_busy(&direct, KEY).await;
    assert!(held.is_held());
    proxy.refuse();
    drop(held);
    assert_busy(&direct, KEY).await;
    proxy.heal();
    assert_freed(&direct, KEY).await;
}

#[tokio::test]
async fn a_disconnection_ends_the_lease_while_the_session_still_has_the_lock() {
    let space = Store::ZooKeeper.shared();
    let proxy = Proxy::start(space.address());
    let faulty = connect(&space.url_via(proxy.address())).await;
    let direct = connect(&space.url()).await;
    // Longer than the session's timeout, which is 2 s.
    let held = faulty.lock(KEY).ttl(SHORT_TTL * 2).await.unwrap();
    proxy.refuse();
    let _successor = direct.lock(KEY).await.unwrap();
    assert!(!held.is_held());
    soon("the holder is told", held.lost()).await;
}

#[tokio::test]
async fn a_login_keeps_other_users_out_and_a_dead_host_is_passed_over() {
    let (space, nobody) = (Store::ZooKeeper.shared(), ReservedPort::any());
    let hosts = format!("{},{}", nobody.address(), space.address());
    let url = |login: &str| format!("zookeeper://{login}{hosts}/{}", space.name);
    let _held = connect(&url("app:secret@")).await.lock(KEY).await.unwrap();
    assert_busy(&connect(&url("app:secret@")).await, KEY).await;
    assert_refused(&url("app:secret2@"), ErrorKind::Config, "not authorized").await;
    assert_refused(&url(""), ErrorKind::Config, "not authorized").await;
}
