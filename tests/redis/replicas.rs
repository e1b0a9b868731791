//! With `replicas=N`, a grant, a renewal or a fence counts only once N replicas have it.

use distlock::ErrorKind;
use distlock_test_support::{
    Replicated, assert_busy, assert_fails, assert_freed, eventually, queue_up, soon, waiters_reach,
    with_option,
};

use crate::fixture::*;

fn url(group: &Replicated, replicas: usize) -> String {
    with_option(&group.url(), &format!("replicas={replicas}"))
}

#[tokio::test]
async fn a_grant_and_a_fencing_number_are_on_every_replica_when_they_return() {
    let group = Replicated::start(2);
    let locker = connect(&url(&group, 2)).await;
    let guard = locker.lock(KEY).await.unwrap();
    assert!(group.servers.iter().all(|server| server.exists(STORED_KEY)));
    guard.fence().await.unwrap();
    assert!(group.servers.iter().all(|server| server.keys().len() == 2));
}

#[tokio::test]
async fn with_the_replica_paused_an_acquire_fails_and_leaves_no_key() {
    let group = Replicated::start(1);
    let locker = connect(&url(&group, 1)).await;
    group.servers[1].pause();
    let attempt = try_once(&locker, KEY).await;
    assert_fails_with(attempt, ErrorKind::Unavailable, "replicas");
    wait_until_empty(|| group.keys()).await;

    group.servers[1].resume();
    assert_freed(&locker, KEY).await;
}

#[tokio::test]
async fn the_configured_number_of_replicas_is_enough_and_fewer_are_not() {
    let group = Replicated::start(2);
    group.servers[1].pause();
    assert_freed(&connect(&url(&group, 1)).await, KEY).await;
    let attempt = try_once(&connect(&url(&group, 2)).await, KEY).await;
    assert_fails_with(attempt, ErrorKind::Unavailable, "only 1 replicas");
}

#[tokio::test]
async fn a_renewal_that_no_replica_has_does_not_extend_the_lease() {
    let group = Replicated::start(1);
    let locker = connect(&url(&group, 1)).await;
    let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    assert_outlasts_its_ttl(&guard).await;
    group.servers[1].pause();
    soon("the lease is lost", guard.lost()).await;
}

#[tokio::test]
async fn a_fencing_number_that_no_replica_has_is_not_given() {
    let group = Replicated::start(1);
    let guard = connect(&url(&group, 1)).await.lock(KEY).await.unwrap();
    group.servers[1].pause();
    let fence = soon("fence returns", guard.fence()).await;
    assert_fails(fence, ErrorKind::Unavailable);
    assert!(guard.is_held());
}

#[tokio::test]
async fn a_hand_off_counts_only_once_the_replica_has_it() {
    let group = Replicated::start(1);
    let locker = connect(&url(&group, 1)).await;
    let guard = locker.lock(KEY).await.unwrap();
    let waiter = queue_up(&connect(&url(&group, 1)).await, KEY);
    waiters_reach(&locker, KEY, 1).await;
    group.servers[1].pause();
    let waits = group.primary().calls("wait");
    guard.release().await.unwrap();

    eventually("the waiter has sent WAIT twice", async || {
        group.primary().calls("wait") >= waits + 2
    })
    .await;
    assert!(!waiter.is_finished());
    group.servers[1].resume();
    assert!(soon("the waiter acquires", waiter).await.unwrap().is_held());
}

#[tokio::test]
async fn waiting_for_a_replica_does_not_stall_other_locks() {
    let group = Replicated::start(1);
    let locker = connect(&url(&group, 1)).await;
    let mut guards = Vec::new();
    for n in 0..30 {
        guards.push(locker.lock(format!("job:{n}")).await.unwrap());
    }
    let _foreign = connect(&group.url()).await.lock("taken").await.unwrap();
    group.servers[1].pause();
    let _stuck = queue_up(&locker, KEY);
    let is_waiting = async || group.primary().info("blocked_clients") == "1";
    eventually("the acquire waits for the replica", is_waiting).await;

    let waits = group.primary().calls("wait");
    for guard in guards {
        guard.release().await.unwrap();
        assert_busy(&locker, "taken").await;
    }
    // On the connection that `WAIT` blocks, each of those requests would have waited for one to
    // end.
    assert!(group.primary().calls("wait") < waits + 15);
}
