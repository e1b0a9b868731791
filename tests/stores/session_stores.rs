//! Tests that run on MySQL, PostgreSQL and ZooKeeper, where a lock belongs to a session.

use std::pin::pin;

use distlock::ErrorKind;
use distlock_test_support::{
    Proxy, ReservedPort, Store, TEST_TIMEOUT, assert_busy, assert_fails, assert_free,
    assert_only_an_outage_ends_the_wait, assert_starts_and_degrades, queue_up, soon, waiters_reach,
    with_option,
};
use futures_util::FutureExt;

use crate::fixture::*;
use crate::worker;

on_stores!([mysql: MySql, postgres: Postgres, zookeeper: ZooKeeper], [
    processes_lose_no_update,
    a_killed_holder_frees_its_lock,
    a_frozen_holder_loses_its_lock_and_does_not_go_on,
    a_frozen_waiter_loses_its_place,
    a_silent_session_ends_the_lease_before_the_next_holder_begins,
    a_lease_outlasts_a_stall_beyond_the_request_timeout,
    a_release_behind_a_stalled_request_gets_its_own_request_timeout,
    a_release_without_a_reply_is_unavailable_and_not_lost,
    a_waiter_whose_connection_went_silent_still_gets_the_lock,
    a_waiter_that_is_no_longer_polled_does_not_keep_the_lock,
    over_a_thousand_keys_are_held_at_once,
    fencing_numbers_rise_across_a_restart,
    concurrent_fences_differ,
    a_wrong_url_names_its_cause,
    a_lazy_locker_starts_while_the_store_is_down_and_fails_fast,
    outage_wait_does_not_shorten_the_wait_for_a_busy_lock,
]);

async fn processes_lose_no_update(store: Store) {
    let space = store.shared();
    assert_processes_lose_no_update(&space.url()).await;
}

async fn a_killed_holder_frees_its_lock(store: Store) {
    let space = store.shared();
    let locker = connect(&space.url()).await;
    let mut holder = worker::holder(&space.url(), SHORT_TTL);
    holder.says("holding").await;
    let status = locker.status(KEY).await.unwrap().unwrap();
    assert_eq!(status.holder.unwrap().pid, holder.process.pid());
    let waiter = queue_up(&locker, KEY);
    waiters_reach(&locker, KEY, 1).await;
    assert!(!waiter.is_finished());
    holder.process.kill();
    drop(soon("the waiter acquires", waiter).await.unwrap());
    wait_for_empty_store(&space).await;
}

async fn a_frozen_holder_loses_its_lock_and_does_not_go_on(store: Store) {
    let space = store.shared();
    assert_a_frozen_holder_does_not_go_on(&space.url()).await;
}

async fn a_frozen_waiter_loses_its_place(store: Store) {
    let space = store.shared();
    let (locker, peer) = (connect(&space.url()).await, connect(&space.url()).await);
    let held = peer.lock(KEY).await.unwrap();
    let frozen = worker::holder(&space.url(), SHORT_TTL);
    waiters_reach(&peer, KEY, 1).await;
    frozen.process.freeze();
    held.release().await.unwrap();
    let next = locker.lock(KEY).await.unwrap();

    frozen.process.thaw();
    waiters_reach(&locker, KEY, 1).await;
    assert!(!frozen.has_said("holding"));
    next.release().await.unwrap();
    frozen.says("holding").await;
}

async fn a_silent_session_ends_the_lease_before_the_next_holder_begins(store: Store) {
    let space = store.shared();
    let proxy = Proxy::start(space.address());
    let faulty = connect(&space.url_via(proxy.address())).await;
    let held = faulty.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    proxy.hold_requests();
    let successor = connect(&space.url()).await.lock(KEY).await.unwrap();
    assert!(!held.is_held());
    soon("the lease is lost", held.lost()).await;

    proxy.heal();
    assert_fails(held.release().await, ErrorKind::Lost);
    successor.release().await.unwrap();
}

async fn a_lease_outlasts_a_stall_beyond_the_request_timeout(store: Store) {
    let space = store.shared();
    let proxy = Proxy::start(space.address());
    let faulty = connect_with_short_timeout(&space.url_via(proxy.address())).await;
    let held = faulty.lock(KEY).await.unwrap();
    proxy.hold_requests();
    for _ in 0..2 {
        assert_fails(held.fence().await, ErrorKind::Unavailable);
    }
    assert_busy(&connect(&space.url()).await, KEY).await;
    proxy.heal();
    assert!(held.is_held());
    drop(held);
    wait_for_empty_store(&space).await;
}

async fn a_release_behind_a_stalled_request_gets_its_own_request_timeout(store: Store) {
    let space = store.shared();
    let proxy = Proxy::start(space.address());
    let faulty = connect_with_short_timeout(&space.url_via(proxy.address())).await;
    let held = faulty.lock(KEY).await.unwrap();
    proxy.hold_requests();
    assert_fails(held.fence().await, ErrorKind::Unavailable);
    let heal_later = async {
        tokio::time::sleep(SHORT_TIMEOUT / 6).await;
        proxy.heal();
    };
    let (released, ()) = tokio::join!(held.release(), heal_later);
    released.unwrap();
    assert_free(&connect(&space.url()).await, KEY).await;
}

async fn a_release_without_a_reply_is_unavailable_and_not_lost(store: Store) {
    let space = store.shared();
    let proxy = Proxy::start(space.address());
    let faulty = connect_with_short_timeout(&space.url_via(proxy.address())).await;
    let held = faulty.lock(KEY).await.unwrap();
    proxy.hold_requests();
    let mut release = pin!(held.release());
    assert!(release.as_mut().now_or_never().is_none());
    // The caller is polled late, so the session gives up before the caller sees its own timeout.
    tokio::time::sleep(SHORT_TIMEOUT * 4 / 3).await;
    assert_fails(release.await, ErrorKind::Unavailable);
    proxy.heal();
    wait_for_empty_store(&space).await;
    // The retries of the release have ended.
    assert_eq!(faulty.drain(TEST_TIMEOUT).await, 0);
}

async fn a_waiter_whose_connection_went_silent_still_gets_the_lock(store: Store) {
    let space = store.shared();
    let proxy = Proxy::start(space.address());
    let faulty = connect_with_short_timeout(&space.url_via(proxy.address())).await;
    let direct = connect(&space.url()).await;
    let held = direct.lock(KEY).await.unwrap();
    let waiter = tokio::spawn(faulty.lock(KEY).ttl(SHORT_TTL).wait_forever().into_future());
    waiters_reach(&direct, KEY, 1).await;
    proxy.silence();
    held.release().await.unwrap();
    let next = soon("the waiter acquires", waiter).await.unwrap().unwrap();
    assert_busy(&direct, KEY).await;
    drop(next);
}

async fn a_waiter_that_is_no_longer_polled_does_not_keep_the_lock(store: Store) {
    let space = store.shared();
    let (locker, peer) = (connect(&space.url()).await, connect(&space.url()).await);
    let held = peer.lock(KEY).await.unwrap();
    let mut parked = locker.lock(KEY).ttl(SHORT_TTL).wait_forever().into_future();
    tokio::select! {
        _ = &mut parked => panic!("the lock is held"),
        () = waiters_reach(&peer, KEY, 1) => {}
    }
    held.release().await.unwrap();
    let next = peer.lock(KEY).await.unwrap();
    let early = tokio::time::timeout(SHORT_TTL / 4, &mut parked).await;
    assert!(early.is_err(), "it acted on a grant that had expired");
    next.release().await.unwrap();
    let guard = soon("it acquires after all", parked).await.unwrap();
    assert!(guard.is_held());
}

async fn over_a_thousand_keys_are_held_at_once(store: Store) {
    let space = store.shared();
    let (locker, peer) = (connect(&space.url()).await, connect(&space.url()).await);
    let keys = (0..1200).map(|n| format!("job:{n}"));
    let all = locker.lock_all(keys).wait_forever().await.unwrap();
    assert_eq!(space.locks().len(), 1200);
    assert_busy(&peer, "job:1199").await;
    all.release().await.unwrap();
    assert_eq!(space.locks(), [""; 0]);
}

async fn fencing_numbers_rise_across_a_restart(store: Store) {
    let space = store.alone();
    let locker = connect(&space.url()).await;
    let fence = async || {
        let call = locker
            .lock(KEY)
            .run(|lease| async move { lease.fence().await });
        call.await.unwrap().unwrap()
    };
    let before = fence().await;
    space.restart();
    assert!(fence().await > before);
}

async fn concurrent_fences_differ(store: Store) {
    let space = store.shared();
    let held = connect(&space.url()).await.lock(KEY).await.unwrap();
    assert_fences_differ(&held).await;
}

async fn a_wrong_url_names_its_cause(store: Store) {
    let space = store.shared();
    let nobody = ReservedPort::any();
    let unreachable = space.url_via(nobody.address());
    let name = match store {
        Store::MySql => "MySQL",
        Store::Postgres => "PostgreSQL",
        Store::ZooKeeper => "ZooKeeper",
        Store::Etcd => "etcd",
    };
    assert_connect_fails(&unreachable, ErrorKind::Unavailable, name).await;
    let misspelt = with_option(&space.url(), "conections=3");
    assert_connect_fails(&misspelt, ErrorKind::Config, "conections").await;
    assert_connect_fails(&space.url_via(""), ErrorKind::Config, "host").await;
    assert_free(&connect(&format!(" {}\n", space.url())).await, KEY).await;
}

async fn a_lazy_locker_starts_while_the_store_is_down_and_fails_fast(store: Store) {
    let space = store.shared();
    let proxy = Proxy::start(space.address());
    assert_starts_and_degrades(&proxy, &space.url_via(proxy.address())).await;
}

async fn outage_wait_does_not_shorten_the_wait_for_a_busy_lock(store: Store) {
    let space = store.shared();
    let (proxy, holder) = (Proxy::start(space.address()), connect(&space.url()).await);
    assert_only_an_outage_ends_the_wait(&proxy, &space.url_via(proxy.address()), &holder).await;
}
