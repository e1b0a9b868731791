//! After some lone requests, a `Locker` sends them on a connection of its caller's runtime.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use distlock::{Error, Locker};
use distlock_test_support::{
    Flavor, LeaseTable, RequestFault, Store, TEST_TIMEOUT, assert_busy, assert_free, eventually,
};
use tokio::task::block_in_place;

use super::{proxy_for, shared_table, wait_for_no_row};
use crate::fixture::*;

on_stores!([mysql: MySql, postgres: Postgres], [
    a_lone_request_whose_connection_breaks_is_sent_again,
    a_lone_acquire_that_is_dropped_and_arrives_late_takes_nothing,
    a_runtime_that_is_blocked_or_gone_stalls_no_other,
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

async fn a_runtime_that_is_blocked_or_gone_stalls_no_other(store: Store) {
    let table = shared_table(store);
    let locker = connect(&table.url()).await;
    let other = Flavor::MultiThread.runtime();
    let acquire = async {
        warm_up(&table, &locker).await;
        locker.lock(KEY).await.unwrap()
    };
    let held = block_in_place(|| other.block_on(acquire));
    // Each worker stops at the barrier twice, and is blocked between the two.
    let barrier = Arc::new(Barrier::new(Flavor::WORKERS + 1));
    for _ in 0..Flavor::WORKERS {
        let barrier = barrier.clone();
        other.spawn(async move { [barrier.wait(), barrier.wait()] });
    }
    block_in_place(|| barrier.wait());
    let released = tokio::time::timeout(TEST_TIMEOUT / 2, held.release()).await;
    block_in_place(|| barrier.wait());
    released.unwrap().unwrap();

    other.shutdown_background();
    warm_up(&table, &locker).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn lone_requests_stop_when_mysql_becomes_read_only_even_for_a_user_who_may_write() {
    let table = LeaseTable::on(Store::MySql.alone());
    let space = &table.space;
    space.sql(&format!("GRANT ALL ON *.* TO {}", space.name));
    let locker = connect(&table.url()).await;
    warm_up(&table, &locker).await;
    space.sql("SET GLOBAL read_only = ON");
    let try_lock = || locker.lock(KEY).wait(Duration::ZERO).run(|_| async {});
    let is_refused = |error: Error| error.to_string().contains("read-only");
    eventually("a lock is refused", async || {
        try_lock().await.is_err_and(is_refused)
    })
    .await;
    space.sql("SET GLOBAL read_only = OFF");
}
