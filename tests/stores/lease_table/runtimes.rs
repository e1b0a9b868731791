//! After some lone requests, a `Locker` sends them on a connection of its caller's runtime.

use distlock::Locker;
use distlock_test_support::{
    Flavor, LeaseTable, RequestFault, Store, assert_busy, assert_free, eventually, on_new_runtime,
    soon,
};

use super::{proxy_for, shared_table, wait_for_no_row};
use crate::fixture::*;

on_stores!([mysql: MySql, postgres: Postgres], [
    a_lone_request_whose_connection_breaks_is_sent_again,
    a_lone_acquire_that_is_dropped_and_arrives_late_takes_nothing,
    a_runtime_that_is_idle_or_gone_stalls_no_other,
]);

/// Only PostgreSQL shows from outside that the connection is in use.
async fn warm_up(table: &LeaseTable, locker: &Locker) {
    let is_prepared = "SELECT pid FROM pg_stat_activity WHERE usename = current_database() \
                       AND query LIKE '%EXECUTE distlock_delete%'";
    eventually("the caller's connection is used", async || {
        for _ in 0..50 {
            assert_free(locker, KEY).await;
        }
        !table.is_postgres() || !table.space.sql(is_prepared).is_empty()
    })
    .await;
}

async fn a_lone_request_whose_connection_breaks_is_sent_again(store: Store) {
    let table = shared_table(store);
    let (proxy, url) = proxy_for(&table);
    let (locker, peer) = (connect(&url).await, connect(&table.url()).await);
    warm_up(&table, &locker).await;
    let held = locker.lock(KEY).await.unwrap();
    assert_busy(&peer, KEY).await;
    proxy.fault_on_request("\nrelease ", RequestFault::LoseReply);
    held.release().await.unwrap();
    wait_for_no_row(&table).await;

    warm_up(&table, &locker).await;
    proxy.fault_on_request("\nacquire ", RequestFault::LoseReply);
    let held = locker.lock(KEY).permits(2).await.unwrap();
    assert_eq!(peer.status(KEY).await.unwrap().unwrap().holders.len(), 1);
    held.release().await.unwrap();
    assert_free(&peer, KEY).await;
}

async fn a_lone_acquire_that_is_dropped_and_arrives_late_takes_nothing(store: Store) {
    let table = shared_table(store);
    let (proxy, url) = proxy_for(&table);
    let locker = connect(&url).await;
    warm_up(&table, &locker).await;
    proxy.fault_on_request("\nacquire ", RequestFault::Stall);
    tokio::select! {
        _ = locker.lock(KEY).into_future() => panic!("the acquire was not stalled"),
        () = proxy.wait_for_fault() => {}
    }
    locker.shutdown().await;

    proxy.heal();
    eventually("it arrives", async || {
        table.logs()[0].contains("\nacquire ")
    })
    .await;
    assert_free(&connect(&table.url()).await, KEY).await;
}

async fn a_runtime_that_is_idle_or_gone_stalls_no_other(store: Store) {
    let table = shared_table(store);
    let locker = connect(&table.url()).await;
    let idle = Flavor::CurrentThread.runtime();
    let acquire = async {
        warm_up(&table, &locker).await;
        locker.lock(KEY).await.unwrap()
    };
    let held = tokio::task::block_in_place(|| idle.block_on(acquire));
    soon("the release returns", held.release()).await.unwrap();
    assert_free(&locker, KEY).await;

    idle.shutdown_background();
    warm_up(&table, &locker).await;
    let other = locker.clone();
    on_new_runtime(Flavor::CurrentThread, async move {
        assert_free(&other, KEY).await
    })
    .await;
}
