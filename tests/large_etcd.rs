//! Ten thousand locks at once on etcd.
//!
//! This is a binary of its own because a process has only one background thread. In a debug build these
//! locks keep it so busy that it would renew the short leases of other tests too late.
#![cfg(feature = "stores")]

#[allow(dead_code)]
#[path = "stores/etcd_fixture.rs"]
mod etcd_fixture;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use distlock_test_support::{LONG, Store, builder, eventually_slow};
use futures_util::future::try_join_all;

use crate::etcd_fixture::{leases_in_use, transactions};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn ten_thousand_locks_share_a_few_etcd_leases_and_are_renewed_in_batches() {
    let space = Store::Etcd.alone();
    let locker = builder(&space.url())
        .ttl(Duration::from_secs(40))
        .wait(LONG);
    let locker = locker.connect().await.unwrap();
    let calls = (0..10_000).map(|n| tokio::spawn(locker.lock(format!("job:{n}")).into_future()));
    let held = Vec::from_iter(try_join_all(calls).await.unwrap().into_iter().flatten());
    let first = leases_in_use(&space);
    assert_eq!((held.len(), first.len()), (10_000, 10_000));

    let first = HashSet::<_>::from_iter(first);
    assert!(first.len() <= 50, "{} leases", first.len());
    let time_left = || held.iter().map(|guard| guard.time_left().unwrap());
    let deadlines = Vec::from_iter(time_left().map(|left| Instant::now() + left));
    eventually_slow("every lock is renewed", async || {
        assert!(held.iter().all(|guard| guard.is_held()));
        let later = time_left().map(|left| Instant::now() + left - Duration::from_secs(5));
        later.zip(&deadlines).all(|(later, first)| later > *first)
    })
    .await;
    let second = HashSet::<_>::from_iter(leases_in_use(&space));
    assert!(second.len() <= 50, "{} leases", second.len());
    assert_eq!(locker.list("job:").await.unwrap().len(), 10_000);

    drop(held);
    locker.shutdown().await;
    assert_eq!(space.locks(), [""; 0]);
    let count = transactions(&space);
    assert!(count < 10_000, "{count} requests for 30,000 operations");
}
