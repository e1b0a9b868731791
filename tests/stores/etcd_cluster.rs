//! An etcd cluster of three members, one of which fails.

use std::time::Duration;

use distlock::ErrorKind;
use distlock_test_support::{
    EtcdCluster, Outage, assert_busy, assert_fails, assert_outlasts, builder, eventually, queue_up,
    soon, waiters_reach,
};

use crate::fixture::*;

/// It leaves time for an election, and for a second one if the first has no winner.
const TTL: Duration = Duration::from_secs(12);

/// The holder and the waiter both begin on the leader.
///
/// The outage lasts for longer than a lease. So a leader that was frozen finds, when it resumes, that
/// every lease it knew of has expired.
async fn assert_survives_the_leaders(outage: Outage) {
    let mut cluster = EtcdCluster::start();
    let leader = cluster.leader();
    let url = cluster.url_from(leader);
    let holder = connect_with_short_timeout(&url).await;
    let held = holder.lock(KEY).ttl(TTL).await.unwrap();
    let fence = held.fence().await.unwrap();
    let waiter = queue_up(&connect_with_short_timeout(&url).await, KEY);
    waiters_reach(&holder, KEY, 1).await;

    tokio::task::block_in_place(|| cluster.begin(outage, leader));
    assert_busy(&connect(&url).await, KEY).await;
    assert_outlasts(&held, TTL).await;
    tokio::task::block_in_place(|| cluster.end(outage, leader));
    eventually("the holder gets a number", async || {
        assert!(held.is_held() && !waiter.is_finished());
        held.fence().await.is_ok_and(|later| later > fence)
    })
    .await;
    drop(held);
    drop(soon("the waiter acquires", waiter).await.unwrap());
    eventually("the lock is released", async || {
        holder.status(KEY).await.is_ok_and(|it| it.is_none())
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_holder_keeps_its_lock_when_the_leader_is_killed() {
    assert_survives_the_leaders(Outage::Kill).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_holder_keeps_its_lock_when_the_leader_freezes_and_resumes() {
    assert_survives_the_leaders(Outage::Freeze).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_holder_keeps_its_lock_when_the_leader_is_cut_off() {
    assert_survives_the_leaders(Outage::CutOff).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_member_that_is_cut_off_renews_nothing_and_its_waiter_moves_to_another() {
    let mut cluster = EtcdCluster::start();
    let leader = cluster.leader();
    let only_leader = format!("etcd://{}", cluster.addresses()[leader]);
    let stranded = builder(&only_leader).request_timeout(SHORT_TIMEOUT);
    let stranded = stranded.ttl(SHORT_TTL * 2).connect().await.unwrap();
    let held = stranded.lock(KEY).await.unwrap();
    let waiter = connect_with_short_timeout(&cluster.url_from(leader)).await;
    let waiter = queue_up(&waiter, KEY);
    waiters_reach(&stranded, KEY, 1).await;

    tokio::task::block_in_place(|| cluster.begin(Outage::CutOff, leader));
    let next = distlock_test_support::within("the waiter acquires", TTL * 4, waiter);
    let next = next.await.unwrap();
    assert!(!held.is_held(), "there are two holders");
    assert_fails(stranded.status(KEY).await, ErrorKind::Unavailable);
    tokio::task::block_in_place(|| cluster.end(Outage::CutOff, leader));
    drop((held, next));
    stranded.shutdown().await;
}
