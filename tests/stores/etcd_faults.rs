//! Requests to etcd, and replies from it, that are lost or arrive late.

use std::time::Duration;

use distlock::{ErrorKind, Guard, Locker};
use distlock_test_support::{
    LONG, Proxy, RequestFault, Space, Store, assert_busy, assert_fails, assert_fails_with,
    assert_free, assert_only_an_outage_ends_the_wait, assert_outlasts, assert_starts_and_degrades,
    eventually, queue_up, soon, wait_until_empty, waiters_reach,
};
use futures_util::future::{join_all, try_join_all};

use crate::etcd_fixture::*;
use crate::fixture::*;

/// Only a request that names an entry contains this.
const ENTRY: &str = "/dl1-";

/// A server of its own, so that the test can tell when a late request has run. The faulty locker's
/// requests time out soon.
async fn with_short_timeout() -> Faulty {
    let mut fx = Faulty::on(Store::Etcd.alone()).await;
    fx.faulty = connect_with_short_timeout(&fx.space.url_via(fx.proxy.address())).await;
    fx
}

/// Delivers the request that the proxy has stalled, and waits until the server has run it.
async fn deliver_late_request(fx: &Faulty) {
    let before = transactions(&fx.space);
    // The client has cancelled the request since. The delay lets the server run it before it learns that.
    fx.proxy.delay(Duration::from_millis(500));
    fx.proxy.resume_only_stalled();
    eventually("it arrives", async || transactions(&fx.space) > before).await;
    assert_free(&fx.direct, "follows it in the log").await;
    fx.proxy.heal();
}

#[tokio::test]
async fn an_acquire_whose_request_or_reply_is_lost_is_one_hold() {
    for fault in [RequestFault::LoseReply, RequestFault::LoseRequest] {
        let fx = Faulty::start().await;
        fx.proxy.fault_on_request(ACQUIRE, fault);
        let held = fx.faulty.lock(KEY).wait(Duration::ZERO).await.unwrap();
        fx.proxy.wait_for_fault().await;
        assert_eq!(entries(&fx.space).len(), 1);
        assert_busy(&fx.direct, KEY).await;
        held.release().await.unwrap();
        assert_eq!(entries(&fx.space), [""; 0]);
    }
}

#[tokio::test]
async fn a_release_whose_reply_is_lost_succeeds_and_leaves_the_next_holder_alone() {
    let fx = Faulty::start().await;
    let held = fx.faulty.lock(KEY).await.unwrap();
    let waiter = queue_up(&fx.direct, KEY);
    waiters_reach(&fx.faulty, KEY, 1).await;
    fx.proxy.fault_on_request(ENTRY, RequestFault::LoseReply);
    held.release().await.unwrap();
    fx.proxy.wait_for_fault().await;
    let next = soon("the waiter acquires", waiter).await.unwrap();
    next.release().await.unwrap();
}

#[tokio::test]
async fn a_renewal_whose_reply_is_lost_or_withheld_keeps_the_lock() {
    for fault in [RequestFault::LoseReply, RequestFault::WithholdReplies] {
        let fx = Faulty::start().await;
        let held = fx.faulty.lock(KEY).ttl(SHORT_TTL * 2).await.unwrap();
        fx.proxy.fault_on_request(ENTRY, fault);
        assert_outlasts(&held, SHORT_TTL * 2).await;
        fx.proxy.wait_for_fault().await;
        held.release().await.unwrap();
    }
}

#[tokio::test]
async fn an_acquire_that_arrives_after_its_release_takes_nothing() {
    let fx = with_short_timeout().await;
    fx.proxy.fault_on_request(ACQUIRE, RequestFault::Stall);
    let given_up = fx.faulty.lock(KEY).wait(Duration::ZERO).await;
    assert_fails(given_up, ErrorKind::Unavailable);
    fx.proxy.wait_for_fault().await;
    fx.faulty.shutdown().await;
    deliver_late_request(&fx).await;
    assert_eq!(entries(&fx.space), [""; 0]);
}

/// Acquires the key until its entry has this name, which it has once the earlier handle is gone.
async fn acquire_with_name(locker: &Locker, space: &Space, name: &[String]) -> Guard {
    let mut held = None;
    eventually("the name is used again", async || {
        held = Some(locker.lock(KEY).await.unwrap()).filter(|_| entries(space) == name);
        held.is_some()
    })
    .await;
    held.unwrap()
}

#[tokio::test]
async fn a_release_that_arrives_late_leaves_a_later_entry_of_the_same_name_alone() {
    let fx = with_short_timeout().await;
    let held = fx.faulty.lock(KEY).await.unwrap();
    let name = entries(&fx.space);
    fx.proxy.fault_on_request(ENTRY, RequestFault::Stall);
    assert_fails(held.release().await, ErrorKind::Unavailable);
    wait_for_empty_store(&fx.space).await;
    let next = acquire_with_name(&fx.faulty, &fx.space, &name).await;
    deliver_late_request(&fx).await;
    next.release().await.unwrap();
}

#[tokio::test]
async fn a_force_release_that_arrives_late_leaves_the_next_holder_alone() {
    let fx = with_short_timeout().await;
    let held = fx.direct.lock(KEY).await.unwrap();
    let name = entries(&fx.space);
    fx.proxy.fault_on_request(ENTRY, RequestFault::Stall);
    assert_fails(fx.faulty.force_release(KEY).await, ErrorKind::Unavailable);
    held.release().await.unwrap();
    let next = acquire_with_name(&fx.direct, &fx.space, &name).await;
    deliver_late_request(&fx).await;
    next.release().await.unwrap();
}

#[tokio::test]
async fn a_waiters_write_that_arrives_late_does_not_shorten_the_holders_lease() {
    let fx = with_short_timeout().await;
    let held = fx.direct.lock(KEY).await.unwrap();
    let waiter = queue_up(&fx.faulty, KEY);
    waiters_reach(&fx.direct, KEY, 1).await;
    fx.proxy.fault_on_request("x waiting ", RequestFault::Stall);
    fx.proxy.wait_for_fault().await;
    held.release().await.unwrap();
    let next = soon("the waiter acquires", waiter).await.unwrap();

    let granted = leases_in_use(&fx.space);
    deliver_late_request(&fx).await;
    assert_eq!(leases_in_use(&fx.space), granted);
    next.release().await.unwrap();
}

#[tokio::test]
async fn a_renewal_that_arrives_late_does_not_shorten_the_entrys_life() {
    let fx = with_short_timeout().await;
    let outer = fx.faulty.lock(KEY).ttl(SHORT_TTL * 4);
    let call = outer.run(|_| async {
        fx.proxy.fault_on_request(ENTRY, RequestFault::Stall);
        fx.proxy.wait_for_fault().await;
        // This moves the entry to a far later lease, once it has a connection that works.
        let nested = async || fx.faulty.lock(KEY).min_hold(LONG).await.is_ok();
        eventually("the min_hold is stored", nested).await;
        deliver_late_request(&fx).await;
        let status = fx.direct.status(KEY).await.unwrap().unwrap();
        assert!(status.time_left.unwrap() > LONG / 2, "{status:?}");
    });
    call.await.unwrap();
}

#[tokio::test]
async fn a_renewal_does_not_bring_back_an_entry_that_was_force_released() {
    let fx = Faulty::start().await;
    let held = fx.faulty.lock(KEY).ttl(SHORT_TTL * 2).await.unwrap();
    fx.direct.force_release(KEY).await.unwrap().unwrap();
    soon("the holder is told", held.lost()).await;
    let error = assert_fails(held.release().await, ErrorKind::Lost);
    assert!(error.to_string().contains("no longer has it"), "{error}");
    assert_eq!(fx.space.locks(), [""; 0]);
}

#[tokio::test]
async fn a_force_release_whose_reply_is_lost_is_not_sent_again() {
    let fx = Faulty::on(Store::Etcd.alone()).await;
    let _held = fx.direct.lock(KEY).await.unwrap();
    let before = transactions(&fx.space);
    fx.proxy.fault_on_request(ENTRY, RequestFault::LoseReply);
    assert_fails(fx.faulty.force_release(KEY).await, ErrorKind::Unavailable);
    fx.proxy.wait_for_fault().await;
    eventually("it arrives", async || transactions(&fx.space) > before).await;
    // A second copy would have been sent before this, which is not a transaction.
    fx.faulty.status(KEY).await.unwrap();
    assert_eq!(transactions(&fx.space), before + 1);
}

#[tokio::test]
async fn a_holder_that_is_cut_off_is_told_before_anyone_else_gets_the_lock() {
    let fx = Faulty::start().await;
    let held = fx.faulty.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    // The later leases come from renewals.
    assert_outlasts(&held, SHORT_TTL).await;
    fx.proxy.hold_requests();
    let _next = fx.direct.lock(KEY).await.unwrap();
    assert!(!held.is_held(), "there are two holders");
    fx.proxy.heal();
}

#[tokio::test]
async fn a_lazy_locker_starts_in_an_outage_and_only_an_outage_ends_its_wait() {
    let space = Store::Etcd.shared();
    let proxy = Proxy::start(space.address());
    let url = space.url_via(proxy.address());
    assert_starts_and_degrades(&proxy, &url).await;
    assert_only_an_outage_ends_the_wait(&proxy, &url, &connect(&space.url()).await).await;
}

#[tokio::test]
async fn a_full_database_grants_nothing_and_still_takes_releases() {
    let space = Store::Etcd.alone();
    let locker = connect(&space.url()).await;
    let held = locker.lock_all(["a", "b", "c", "d"]).await.unwrap();
    space.restart_etcd_with(&["--quota-backend-bytes", "1"]);
    let calls = (0..20).map(|n| locker.lock(format!("job:{n}")).wait(Duration::ZERO));
    for result in join_all(calls.map(IntoFuture::into_future)).await {
        assert_fails_with(result, ErrorKind::Unavailable, "database space exceeded");
    }
    held.release().await.unwrap();
    wait_until_empty(|| entries(&space)).await;
}

#[tokio::test]
async fn a_server_that_allows_only_small_transactions_gets_each_alone() {
    let space = Store::Etcd.alone();
    space.restart_etcd_with(&["--max-txn-ops", "4"]);
    let locker = connect(&space.url()).await;
    let calls = (0..50).map(|n| locker.lock(format!("job:{n}")).wait(Duration::ZERO));
    let held = try_join_all(calls.map(IntoFuture::into_future))
        .await
        .unwrap();
    assert_eq!(space.locks().len(), 50);
    drop(held);
    wait_for_empty_store(&space).await;
}
