//! How locks share etcd's leases, and what happens when the server changes a lease.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use distlock::ErrorKind;
use distlock_test_support::{
    LONG, RequestFault, Store, assert_busy, assert_fails, assert_free, assert_freed,
    assert_outlasts, builder, eventually, soon,
};
use futures_util::future::try_join_all;

use crate::etcd_fixture::*;
use crate::fixture::*;
use crate::worker::{holder, holder_with};

/// The gRPC message that asks for a lease of 120 s, which is [`LONG`], and those that ask for others.
const GRANT_LONG: &str = "\0\0\0\0\x02\x08\x78";
const GRANT_3_SECONDS: &[u8] = b"\0\0\0\0\x02\x08\x03";
const GRANT_3_TEXT: &str = "\0\0\0\0\x02\x08\x03";

#[tokio::test]
async fn a_lease_that_the_server_shortens_is_counted_at_its_real_length() {
    let fx = Faulty::start().await;
    (fx.proxy).fault_on_request(GRANT_LONG, RequestFault::Replace(GRANT_3_SECONDS));
    let held = fx.faulty.lock(KEY).await.unwrap();
    fx.proxy.wait_for_fault().await;
    fx.proxy.refuse();
    let _next = fx.direct.lock(KEY).await.unwrap();
    assert!(!held.is_held(), "there are two holders");
    fx.proxy.heal();
}

#[tokio::test]
async fn a_lease_that_the_server_shortens_is_renewed() {
    let fx = Faulty::start().await;
    (fx.proxy).fault_on_request(GRANT_LONG, RequestFault::Replace(GRANT_3_SECONDS));
    let held = fx.faulty.lock(KEY).await.unwrap();
    fx.proxy.wait_for_fault().await;
    assert_outlasts(&held, SHORT_TTL).await;
}

/// A new leader would start the longer lease again at its full length.
#[tokio::test]
async fn a_lock_does_not_share_a_longer_lease_that_is_about_to_end() {
    let space = Store::Etcd.shared();
    let locker = connect(&space.url()).await;
    let _longer = locker.lock("longer").ttl(LONG).await.unwrap();
    tokio::time::sleep(Duration::from_secs(1)).await;
    let _shorter = locker
        .lock(KEY)
        .ttl(LONG - Duration::from_secs(1))
        .await
        .unwrap();
    assert_eq!(HashSet::<_>::from_iter(leases_in_use(&space)).len(), 2);
}

#[tokio::test]
async fn a_refused_try_with_a_long_min_hold_takes_no_lease() {
    let space = Store::Etcd.alone();
    let (holder, locker) = (connect(&space.url()).await, connect(&space.url()).await);
    let _held = holder.lock(KEY).await.unwrap();
    let request = locker.lock(KEY).min_hold(LONG * 10).wait(Duration::ZERO);
    assert_fails(request.await, ErrorKind::Busy);
    assert_eq!(metric(&space, "etcd_debugging_lease_granted_total"), 1);
}

#[tokio::test]
async fn a_min_hold_with_a_lengthened_lease_ends_once_an_outage_at_its_end_is_over() {
    let fx = Faulty::start().await;
    let min_hold = Duration::from_millis(2700);
    (fx.proxy).fault_on_request(GRANT_3_TEXT, RequestFault::Replace(GRANT_LONG.as_bytes()));
    let request = fx.faulty.lock(KEY).ttl(SHORT_TTL).min_hold(min_hold);
    request.run(|_| async {}).await.unwrap();
    fx.proxy.wait_for_fault().await;
    fx.proxy.refuse();
    tokio::time::sleep(min_hold * 3 / 2).await;
    fx.proxy.heal();
    assert_freed(&fx.direct, KEY).await;
}

#[tokio::test]
async fn a_lease_that_the_server_lengthens_does_not_lengthen_the_ttl_or_the_hold() {
    let fx = Faulty::start().await;
    (fx.proxy).fault_on_request(GRANT_3_TEXT, RequestFault::Replace(GRANT_LONG.as_bytes()));
    let held = fx.faulty.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    fx.proxy.wait_for_fault().await;
    fx.proxy.refuse();
    assert!(held.time_left().unwrap() <= SHORT_TTL);
    soon("the lease is lost", held.lost()).await;
    // The release frees the key long before the lease would.
    fx.proxy.heal();
    assert_freed(&fx.direct, KEY).await;
}

#[tokio::test]
async fn a_min_hold_ends_on_time_although_its_lease_is_lengthened() {
    let fx = Faulty::start().await;
    let (min_hold, start) = (Duration::from_millis(2700), Instant::now());
    (fx.proxy).fault_on_request(GRANT_3_TEXT, RequestFault::Replace(GRANT_LONG.as_bytes()));
    let request = fx.faulty.lock(KEY).ttl(SHORT_TTL).min_hold(min_hold);
    request.run(|_| async {}).await.unwrap();
    fx.proxy.wait_for_fault().await;
    assert_freed(&fx.direct, KEY).await;
    assert!(start.elapsed() >= min_hold);
}

#[tokio::test]
async fn a_revoked_lease_is_lost_and_is_not_used_again() {
    let space = Store::Etcd.shared();
    let locker = connect(&space.url()).await;
    let held = locker.lock(KEY).await.unwrap();
    let lease = format!("{:x}", leases_in_use(&space)[0]);
    space.etcdctl(&["lease", "revoke", &lease]);
    // These go in batches, which the one dead lease must not fail.
    let others = (0..20).map(|n| locker.lock(format!("job:{n}")).wait(Duration::ZERO));
    try_join_all(others.map(IntoFuture::into_future))
        .await
        .unwrap();
    assert_fails(held.fence().await, ErrorKind::Lost);
    assert_free(&connect(&space.url()).await, KEY).await;
}

#[tokio::test]
async fn a_renewed_lock_does_not_keep_alive_an_entry_that_shared_its_lease() {
    let space = Store::Etcd.shared();
    let locker = builder(&space.url())
        .ttl(SHORT_TTL)
        .connect()
        .await
        .unwrap();
    let held = locker.lock(KEY).await.unwrap();
    // This stands for an entry whose deletion has failed.
    let lease = format!("--lease={:x}", leases_in_use(&space)[0]);
    let left_behind = format!("{}:other/dl1-0-0", space.name);
    space.etcdctl(&["put", &left_behind, "x", &lease]);
    assert_freed(&locker, "other").await;
    assert_outlasts(&held, SHORT_TTL).await;
    held.release().await.unwrap();
}

#[tokio::test]
async fn a_holder_that_is_killed_or_frozen_loses_the_lock_to_its_ttl() {
    let space = Store::Etcd.shared();
    let locker = connect(&space.url()).await;
    for signal in ["KILL", "STOP"] {
        let worker = holder(&space.url(), SHORT_TTL);
        worker.says("holding").await;
        worker.process.signal(signal);
        let status = locker.status(KEY).await.unwrap().unwrap();
        assert!(status.time_left.unwrap() <= SHORT_TTL);
        let next = locker.lock(KEY).await.unwrap();
        if signal == "STOP" {
            worker.process.thaw();
            worker.says("failed Lost").await;
            worker.says("shut down").await;
        }
        next.release().await.unwrap();
    }
}

#[tokio::test]
async fn a_min_hold_outlives_its_process_and_is_not_shortened_by_renewals() {
    for option in ["min_hold", "nested_min_hold"] {
        let space = Store::Etcd.shared();
        let mut worker = holder_with(&space.url(), SHORT_TTL, option);
        worker.says("holding").await;
        let locker = connect(&space.url()).await;
        assert_fails(locker.lock(KEY).wait(SHORT_TTL / 2).await, ErrorKind::Busy);
        worker.process.kill();
        let status = locker.status(KEY).await.unwrap().unwrap();
        assert!(status.time_left.unwrap() > LONG / 2, "{option}: {status:?}");
        assert_busy(&locker, KEY).await;
    }
}

#[tokio::test]
async fn a_release_shortens_the_entrys_life_to_what_is_left_of_min_hold() {
    let space = Store::Etcd.shared();
    let locker = connect(&space.url()).await;
    let request = locker.lock(KEY).min_hold(SHORT_TTL);
    request.run(|_| async {}).await.unwrap();
    // Only the lease can end the entry now.
    drop(locker);
    eventually("the entry expires", async || space.locks().is_empty()).await;
}
