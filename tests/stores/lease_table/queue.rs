//! The order of waiters, when some of them are slow, frozen or dead.

use std::time::Duration;

use distlock::ErrorKind;
use distlock_test_support::{
    LONG, Store, assert_fails_with, assert_freed, assert_outlasts, eventually, queue_up,
    waiters_reach,
};
use tokio::task::{JoinSet, yield_now};

use super::{proxy_for, shared_table};
use crate::fixture::*;
use crate::worker;

on_stores!([mysql: MySql, postgres: Postgres], [
    a_killed_waiter_loses_its_place,
    a_waiter_that_was_frozen_gets_its_place_back,
    a_distant_process_is_not_starved_by_busy_ones_near_the_database,
]);

async fn a_killed_waiter_loses_its_place(store: Store) {
    let table = shared_table(store);
    let locker = connect(&table.url()).await;
    let held = locker.lock(KEY).await.unwrap();
    let mut waiter = worker::holder(&table.url(), LONG);
    waiters_reach(&locker, KEY, 1).await;
    waiter.process.kill();
    held.release().await.unwrap();
    assert_freed(&locker, KEY).await;
}

async fn a_waiter_that_was_frozen_gets_its_place_back(store: Store) {
    let table = shared_table(store);
    let (locker, peer) = (connect(&table.url()).await, connect(&table.url()).await);
    let held = locker.lock(KEY).await.unwrap();
    let first = worker::holder(&table.url(), SHORT_TTL);
    waiters_reach(&locker, KEY, 1).await;
    // A waiter learns its time of arrival from the read that follows its first write.
    let has_refreshed = |line: &str| line.split(' ').nth(5).is_some_and(|arrived| arrived != "0");
    eventually("it has refreshed its place", async || {
        table.logs()[0].lines().any(has_refreshed)
    })
    .await;
    first.process.freeze();
    waiters_reach(&locker, KEY, 0).await;
    let second = queue_up(&peer, KEY);
    waiters_reach(&locker, KEY, 1).await;

    first.process.thaw();
    waiters_reach(&locker, KEY, 2).await;
    held.release().await.unwrap();
    first.says("holding").await;
    assert!(!second.is_finished());
}

async fn a_distant_process_is_not_starved_by_busy_ones_near_the_database(store: Store) {
    let table = shared_table(store);
    let mut readers = JoinSet::<()>::new();
    for _ in 0..3 {
        let near = connect(&table.url()).await;
        readers.spawn(async move {
            loop {
                let read = near.lock(KEY).shared().wait_forever();
                read.run(|_| yield_now()).await.unwrap();
            }
        });
    }
    let (proxy, url) = proxy_for(&table);
    proxy.delay(Duration::from_millis(50));
    let distant = connect(&url).await;

    let ttl = SHORT_TTL * 2;
    let reader = distant.lock(KEY).shared().ttl(ttl).await.unwrap();
    assert_outlasts(&reader, ttl).await;
    reader.release().await.unwrap();
    distant.lock(KEY).await.unwrap().release().await.unwrap();
    assert!(readers.try_join_next().is_none(), "a reader panicked");
}

#[tokio::test]
async fn more_permits_than_the_limit_are_invalid() {
    let table = shared_table(Store::Postgres);
    let locker = connect(&table.url()).await;
    assert_fails_with(
        locker.lock(KEY).permits(1001).await,
        ErrorKind::Invalid,
        "1000",
    );
    assert!(locker.lock(KEY).permits(1000).await.unwrap().is_held());
}
