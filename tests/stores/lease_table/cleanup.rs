//! Neither rows nor the lines of a log pile up.

use std::time::Duration;

use distlock_test_support::{LONG, Store, assert_busy, assert_free, eventually};
use futures_util::future::try_join_all;

use super::{shared_table, wait_for_no_row};
use crate::fixture::*;

on_stores!([mysql: MySql, postgres: Postgres], [
    expired_rows_are_deleted_by_a_user_of_another_key,
    a_log_stays_short_through_renewals_and_refused_tries,
    list_reads_every_page,
]);

async fn expired_rows_are_deleted_by_a_user_of_another_key(store: Store) {
    let table = shared_table(store);
    let locker = connect(&table.url()).await;
    let held = locker.lock("held").await.unwrap();
    let fence = held.fence().await.unwrap();
    // These rows must expire with their `min_hold`, and not with their long `ttl`.
    let job = |n| {
        locker
            .lock(format!("job:{n}"))
            .min_hold(Duration::from_secs(2))
    };
    (try_join_all((0..1200).map(|n| job(n).run(|_| async {}))).await).unwrap();
    eventually("they expire", async || table.locks().len() == 1).await;

    assert_free(&connect(&table.url()).await, KEY).await;
    eventually("one row is left", async || table.logs().len() == 1).await;
    assert_eq!(held.fence().await.unwrap(), fence + 1);
    held.release().await.unwrap();
    wait_for_no_row(&table).await;
}

async fn a_log_stays_short_through_renewals_and_refused_tries(store: Store) {
    let table = shared_table(store);
    let (locker, peer) = (connect(&table.url()).await, connect(&table.url()).await);
    let is_short = async || table.logs()[0].lines().count() <= 20;
    let held = locker.lock(KEY).min_hold(LONG).await.unwrap();
    for _ in 0..50 {
        held.fence().await.unwrap();
    }
    eventually("the log is short", is_short).await;
    held.release().await.unwrap();
    for _ in 0..50 {
        assert_busy(&peer, KEY).await;
    }
    eventually("the log is short again", is_short).await;
}

async fn list_reads_every_page(store: Store) {
    let table = shared_table(store);
    let locker = connect(&table.url()).await;
    let keys = Vec::from_iter((1000..2100).map(|n| n.to_string()));
    let acquires = keys.iter().map(|key| locker.lock(key).into_future());
    let _held = try_join_all(acquires).await.unwrap();
    let listed = locker.list("").await.unwrap();
    assert!(listed.iter().map(|status| &status.key).eq(&keys));
}
