//! How a waiter on etcd learns that its turn has come, and how it keeps or loses its place.

use std::time::{Duration, Instant};

use distlock_test_support::{
    LONG, RequestFault, Store, assert_freed, eventually, eventually_slow, queue_up, soon,
    waiters_reach, within,
};
use futures_util::future::try_join_all;

use crate::etcd_fixture::*;
use crate::fixture::*;
use crate::worker::holder;

/// The end of a request that creates a watch, which is its filter, and the same number of bytes that ask
/// for the events from revision 1 on.
const WATCH_FILTER: &str = "0\x2a\x01\0";
const WATCH_FROM_THE_START: &[u8] = b"0\x18\x81\0";

#[tokio::test]
async fn waiters_watch_and_do_not_poll() {
    let space = Store::Etcd.alone();
    let lockers = [connect(&space.url()).await, connect(&space.url()).await];
    let mut held = lockers[0].lock(KEY).await.unwrap();
    // Without a notification, a waiter would try again only after a third of its lease of 10 s.
    let mut prompt_hand_offs = 0;
    let mut turn = 0;
    while prompt_hand_offs < 10 {
        turn += 1;
        assert!(turn <= 20, "only {prompt_hand_offs} waiters were notified");
        let (start, waiter) = (Instant::now(), queue_up(&lockers[turn % 2], KEY));
        waiters_reach(&lockers[1 - turn % 2], KEY, 1).await;
        held.release().await.unwrap();
        held = soon("the waiter acquires", waiter).await.unwrap();
        prompt_hand_offs += usize::from(start.elapsed() < Duration::from_secs(3));
    }

    let (start, before) = (Instant::now(), transactions(&space));
    let waited = lockers[1 - turn % 2].lock(KEY).wait(SHORT_TTL / 2).await;
    assert!(waited.is_err());
    // It joins with two requests, ends with a last try and a release, and keeps its place in between.
    let sent = transactions(&space) - before;
    assert!(sent <= 4 + start.elapsed().as_secs() / 3, "{sent} requests");
    held.release().await.unwrap();
    eventually("no watch is left", async || watches(&space) == 0).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_thousand_waiters_share_one_connection_and_one_stream() {
    let fx = Faulty::on(Store::Etcd.alone()).await;
    let keys = Vec::from_iter((0..1000).map(|n| format!("job:{n}")));
    let held = try_join_all(keys.iter().map(|key| fx.direct.lock(key).into_future())).await;
    let mut waiters = Vec::from_iter(keys.iter().map(|key| queue_up(&fx.faulty, key)));
    eventually_slow("all watch", async || watches(&fx.space) == 1000).await;
    let streams = metric(&fx.space, "etcd_debugging_mvcc_watch_stream_total");
    assert_eq!((fx.proxy.client_ports().len(), streams), (1, 1));

    waiters.drain(..500).for_each(|waiter| waiter.abort());
    eventually_slow("half are left", async || watches(&fx.space) == 500).await;
    drop(held.unwrap());
    drop(
        within("all acquire", LONG, try_join_all(waiters))
            .await
            .unwrap(),
    );
    wait_for_empty_store(&fx.space).await;
    eventually("no watch is left", async || watches(&fx.space) == 0).await;
}

#[tokio::test]
async fn a_watch_that_is_cancelled_by_a_compaction_is_replaced() {
    let fx = Faulty::on(Store::Etcd.alone()).await;
    let held = fx.direct.lock(KEY).await.unwrap();
    held.fence().await.unwrap();
    (fx.space).etcdctl(&["compact", &held.fence().await.unwrap().to_string()]);
    // A watch falls behind a compaction only under load, so this one is made to start behind it.
    (fx.proxy).fault_on_request(WATCH_FILTER, RequestFault::Replace(WATCH_FROM_THE_START));
    let waiter = queue_up(&fx.faulty, KEY);
    fx.proxy.wait_for_fault().await;
    waiters_reach(&fx.direct, KEY, 1).await;
    eventually("a watch that works is the only one", async || {
        let behind = metric(&fx.space, "etcd_debugging_mvcc_slow_watcher_total");
        let requests = r#"grpc_server_msg_received_total{grpc_method="Watch""#;
        // The requests are the first watch, its cancellation and the second watch.
        (behind, watches(&fx.space), metric(&fx.space, requests)) == (0, 1, 3)
    })
    .await;
    held.release().await.unwrap();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    next.release().await.unwrap();
}

#[tokio::test]
async fn a_waiter_keeps_its_place_through_a_cut_during_which_the_release_is_compacted() {
    let fx = Faulty::on(Store::Etcd.alone()).await;
    let held = fx.direct.lock(KEY).await.unwrap();
    let first = queue_up(&fx.faulty, KEY);
    waiters_reach(&fx.direct, KEY, 1).await;
    let second = queue_up(&connect(&fx.space.url()).await, KEY);
    waiters_reach(&fx.direct, KEY, 2).await;

    fx.proxy.refuse();
    held.release().await.unwrap();
    let other = fx.direct.lock("other").await.unwrap();
    (fx.space).etcdctl(&["compact", &other.fence().await.unwrap().to_string()]);
    other.release().await.unwrap();
    fx.proxy.heal();
    for waiter in [first, second] {
        let next = soon("the next waiter acquires", waiter).await.unwrap();
        next.release().await.unwrap();
    }
}

#[tokio::test]
async fn a_frozen_waiter_loses_its_place_long_before_its_ttl_and_then_waits_again() {
    let space = Store::Etcd.shared();
    let locker = connect(&space.url()).await;
    let held = locker.lock(KEY).await.unwrap();
    let frozen = holder(&space.url(), LONG * 10);
    waiters_reach(&locker, KEY, 1).await;
    frozen.process.freeze();
    held.release().await.unwrap();

    let next = locker.lock(KEY).wait(LONG / 2).await.unwrap();
    frozen.process.thaw();
    waiters_reach(&locker, KEY, 1).await;
    assert!(!frozen.has_said("holding"));
    next.release().await.unwrap();
    frozen.says("holding").await;
}

#[tokio::test]
async fn a_waiter_keeps_its_place_for_longer_than_its_lease() {
    let space = Store::Etcd.shared();
    let (locker, peer) = (connect(&space.url()).await, connect(&space.url()).await);
    let held = locker.lock(KEY).await.unwrap();
    let waiter = tokio::spawn(peer.lock(KEY).ttl(SHORT_TTL).wait_forever().into_future());
    waiters_reach(&locker, KEY, 1).await;
    let prefix = format!("{}:", space.name);
    let order = || fields(&space, &["get", "--prefix", &prefix], "CreateRevision");
    let before = order();
    let first_leases = leases_in_use(&space);
    eventually("the waiter's first lease expires", async || {
        let ask = |id: &i64| space.etcdctl(&["lease", "timetolive", &format!("{id:x}")]);
        first_leases.iter().any(|id| ask(id).contains("expired"))
    })
    .await;
    assert_eq!(order(), before);
    held.release().await.unwrap();
    drop(soon("the waiter acquires", waiter).await.unwrap().unwrap());
    assert_freed(&locker, KEY).await;
}
