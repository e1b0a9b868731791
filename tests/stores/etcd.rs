//! What distlock stores in etcd, and how that fits with etcd's own lock and with other data.

use std::collections::HashSet;
use std::time::Duration;

use distlock::ErrorKind;
use distlock_test_support::{
    Space, Store, TestProcess, assert_busy, assert_fails, assert_free, assert_freed, queue_up,
    soon, waiters_reach,
};
use futures_util::future::try_join_all;

use crate::etcd_fixture::*;
use crate::fixture::*;

/// Starts `etcdctl lock`, which prints its key once it has the lock, and holds it until it is ended.
fn etcdctl_lock(space: &Space, key: &str) -> TestProcess {
    let name = format!("{}:{key}", space.name);
    TestProcess::of(space.etcdctl_command().args(["lock", &name]))
}

/// Other releases of distlock rely on this.
#[tokio::test]
async fn an_entry_has_the_documented_name_and_value() {
    let space = Store::Etcd.shared();
    let locker = connect(&space.url()).await;
    let _held = locker.lock(KEY).permits(3).await.unwrap();
    let directory = format!("{}:{KEY}/", space.name);
    let stored = space.etcdctl(&["get", "--prefix", &directory]);
    let (key, value) = stored.trim_end().split_once('\n').unwrap();

    let name = Vec::from_iter(key.strip_prefix(&directory).unwrap().split('-'));
    assert_eq!(name, ["dl1", name[1], "0", "0"]);
    assert_eq!(name[1].len(), 32);
    let value = Vec::from_iter(value.split(' '));
    let host = locker
        .status(KEY)
        .await
        .unwrap()
        .unwrap()
        .holder
        .unwrap()
        .host;
    let pid = std::process::id().to_string();
    assert_eq!(value, ["p3", "held", value[2], &pid, &host]);
    let since = std::time::UNIX_EPOCH + Duration::from_millis(value[2].parse().unwrap());
    assert!(since.elapsed().unwrap() < distlock_test_support::LONG);
}

/// etcd keeps each deleted key in its index until a compaction, and every acquire would visit them all.
#[tokio::test]
async fn a_lock_that_is_taken_again_and_again_uses_only_a_few_names() {
    let space = Store::Etcd.shared();
    let (locker, mut names) = (connect(&space.url()).await, HashSet::new());
    for _ in 0..12 {
        let held = locker.lock(KEY).await.unwrap();
        names.extend(space.locks());
        held.release().await.unwrap();
    }
    assert!(names.len() <= 3, "{names:?}");
}

#[tokio::test]
async fn etcds_own_lock_is_an_exclusive_holder_and_waits_in_the_same_queue() {
    let space = Store::Etcd.shared();
    let locker = connect(&space.url()).await;
    // A slash in the key must be stored as it is.
    let key = "jobs/nightly";
    let mut first = etcdctl_lock(&space, key);
    first.says(&space.name).await;
    assert_busy(&locker, key).await;
    let reader = locker.lock(key).shared().wait(Duration::ZERO).await;
    assert_fails(reader, ErrorKind::Busy);
    let status = locker.status(key).await.unwrap().unwrap();
    assert!(status.holder.is_none() && status.time_left.is_some() && !status.is_released);

    let second = queue_up(&connect(&space.url()).await, key);
    waiters_reach(&locker, key, 1).await;
    let mut third = etcdctl_lock(&space, key);
    waiters_reach(&locker, key, 2).await;
    first.process.stop_with("TERM");
    let second = soon("distlock acquires", second).await.unwrap();
    second.fence().await.unwrap();
    assert!(!third.has_said(&space.name));
    second.release().await.unwrap();
    third.says(&space.name).await;
    third.process.stop_with("TERM");
    assert_freed(&locker, key).await;
}

#[tokio::test]
async fn a_key_is_independent_of_the_keys_below_it() {
    let space = Store::Etcd.shared();
    let (locker, peer) = (connect(&space.url()).await, connect(&space.url()).await);
    let foreign = etcdctl_lock(&space, "a/c");
    foreign.says(&space.name).await;
    let below = peer.lock_all(["a/", "a/b", "a/b/c"]).await.unwrap();
    assert_eq!(locker.status("a").await.unwrap(), None);
    assert_eq!(locker.force_release("a").await.unwrap(), None);

    let above = locker.lock("a").wait(Duration::ZERO).await.unwrap();
    assert_busy(&peer, "a").await;
    assert_free(&peer, "a/d").await;
    let listed = locker.list("a/").await.unwrap().into_iter();
    let listed = Vec::from_iter(listed.map(|status| status.key));
    assert_eq!(listed, ["a/", "a/b", "a/b/c", "a/c"]);

    let waiter = queue_up(&peer, "a");
    waiters_reach(&locker, "a", 1).await;
    above.release().await.unwrap();
    drop(soon("the waiter acquires", waiter).await.unwrap());
    below.release().await.unwrap();
}

#[tokio::test]
async fn other_data_under_the_prefix_is_no_lock_and_is_left_alone() {
    let space = Store::Etcd.shared();
    let locker = connect(&space.url()).await;
    let lease = format!(
        "--lease={:x}",
        fields(&space, &["lease", "grant", "600"], "ID")[0]
    );
    space.etcdctl(&["put", &format!("{}:app/settings", space.name), "x"]);
    space.etcdctl(&["put", &format!("{}:app/node1", space.name), "x", &lease]);
    assert_eq!(locker.list("").await.unwrap(), []);
    let _held = locker.lock("app").wait(Duration::ZERO).await.unwrap();
    locker.force_release("app").await.unwrap().unwrap();
    assert_eq!(space.locks().len(), 2);
}

#[tokio::test]
async fn list_reads_more_than_fits_in_one_grpc_message() {
    let space = Store::Etcd.alone();
    let locker = connect(&space.url()).await;
    // gRPC's usual limit is 4 MiB. These have 5 MiB, and all lie in the directory of the key `a`.
    let keys = Vec::from_iter((0..1300).map(|n| format!("a/{n:04000}")));
    let held = try_join_all(keys.iter().map(|key| locker.lock(key).into_future())).await;
    let listed = locker.list("").await.unwrap();
    assert!(listed.iter().map(|status| &status.key).eq(&keys));
    assert_free(&locker, "a").await;
    drop(held.unwrap());
    locker.shutdown().await;
}

#[tokio::test]
async fn concurrent_fences_differ_and_numbers_rise_through_a_restart() {
    let space = Store::Etcd.alone();
    let locker = connect(&space.url()).await;
    let held = locker.lock(KEY).await.unwrap();
    assert_fences_differ(&held).await;
    let before = held.fence().await.unwrap();
    space.restart();
    assert_busy(&connect(&space.url()).await, KEY).await;
    assert!(held.fence().await.unwrap() > before);
    held.release().await.unwrap();

    let readers = try_join_all((0..20).map(|_| locker.lock(KEY).shared().into_future()));
    let readers = readers.await.unwrap();
    let numbers = try_join_all(readers.iter().map(|reader| reader.fence())).await;
    assert_eq!(HashSet::<_>::from_iter(numbers.unwrap()).len(), 20);
    drop(readers);
    locker.shutdown().await;
}
