//! Broken connections, rolled-back statements, and processes that die or freeze.

use std::time::Duration;

use distlock::ErrorKind;
use distlock_test_support::{
    LeaseTable, Store, assert_busy, assert_fails, assert_free, assert_only_an_outage_ends_the_wait,
    assert_outlasts, assert_starts_and_degrades, eventually, soon,
};
use tokio_postgres::NoTls;

use super::{proxy_for, shared_table, wait_for_no_row};
use crate::fixture::*;
use crate::worker;

on_stores!([mysql: MySql, postgres: Postgres], [
    a_holder_keeps_its_lock_when_its_connections_break,
    a_holder_keeps_its_lock_through_a_crash_of_the_server,
    a_holder_that_is_cut_off_loses_its_lease_before_the_next_begins,
    each_release_in_a_batch_learns_whether_its_own_key_was_lost,
    a_deadlock_or_a_serialization_failure_is_retried,
    processes_lose_no_update,
    a_killed_holders_lock_expires,
    a_frozen_holder_loses_its_lock_and_does_not_go_on,
    fencing_numbers_rise_through_a_restart_and_without_the_keys_row,
    a_lazy_locker_starts_while_the_store_is_down_and_fails_fast,
    outage_wait_does_not_shorten_the_wait_for_a_busy_lock,
]);

async fn a_holder_keeps_its_lock_when_its_connections_break(store: Store) {
    let table = shared_table(store);
    let (proxy, url) = proxy_for(&table);
    let (holder, peer) = (connect(&url).await, connect(&table.url()).await);
    let ttl = SHORT_TTL * 2;
    let held = holder.lock(KEY).ttl(ttl).await.unwrap();
    let faults: [&dyn Fn(); 3] = [&|| proxy.cut(), &|| table.space.kill_sessions(), &|| {
        proxy.silence()
    }];
    for fault in faults {
        held.fence().await.unwrap();
        fault();
        assert_busy(&peer, KEY).await;
    }
    assert_outlasts(&held, ttl).await;
    assert_busy(&peer, KEY).await;
    proxy.cut();
    held.release().await.unwrap();
    assert_free(&peer, KEY).await;
}

async fn a_holder_keeps_its_lock_through_a_crash_of_the_server(store: Store) {
    let table = LeaseTable::on(store.alone());
    if table.is_postgres() {
        // With these, the server would lose the last ten seconds of commits.
        table.space.sql("ALTER SYSTEM SET synchronous_commit = off");
        table.space.sql("ALTER SYSTEM SET wal_writer_delay = '10s'");
        table.space.restart();
    }
    let (holder, peer) = (connect(&table.url()).await, connect(&table.url()).await);
    let held = holder.lock(KEY).await.unwrap();
    table.space.restart();
    assert_busy(&peer, KEY).await;
    held.fence().await.unwrap();
    held.release().await.unwrap();
    assert_free(&peer, KEY).await;
}

async fn a_holder_that_is_cut_off_loses_its_lease_before_the_next_begins(store: Store) {
    let table = shared_table(store);
    let (proxy, url) = proxy_for(&table);
    let held = connect(&url).await.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    proxy.hold_requests();
    let peer = connect(&table.url()).await;
    let successor = peer.lock(KEY).await.unwrap();
    assert!(!held.is_held());

    proxy.heal();
    assert_fails(held.release().await, ErrorKind::Lost);
    successor.fence().await.unwrap();
    successor.release().await.unwrap();
}

async fn each_release_in_a_batch_learns_whether_its_own_key_was_lost(store: Store) {
    let table = shared_table(store);
    let (locker, peer) = (connect(&table.url()).await, connect(&table.url()).await);
    let mut guards = Vec::new();
    for n in 0..30 {
        let key = n.to_string();
        guards.push(locker.lock(&key).await.unwrap());
        match n % 3 {
            0 => drop(peer.force_release(&key).await.unwrap().unwrap()),
            1 => assert_busy(&peer, &key).await,
            _ => {}
        }
    }
    let releases = guards.into_iter().map(|guard| guard.release());
    for (n, result) in (futures_util::future::join_all(releases).await)
        .iter()
        .enumerate()
    {
        let expected = (n % 3 == 0).then_some(ErrorKind::Lost);
        assert_eq!(result.as_ref().err().map(|it| it.kind()), expected, "{n}");
    }
    assert_eq!(table.locks(), [""; 0]);
}

/// A trigger makes the server report each of these twice, since the product's statements do not cause
/// them on demand.
async fn a_deadlock_or_a_serialization_failure_is_retried(store: Store) {
    let table = shared_table(store);
    let locker = connect(&table.url()).await;
    let (name, database) = (table.name(), &table.space.name);
    let trigger = match table.is_postgres() {
        true => format!(
            "CREATE SEQUENCE tries; CREATE FUNCTION fail() RETURNS trigger SECURITY DEFINER AS $$ \
             DECLARE try int := nextval('tries'); BEGIN \
             IF try <= 2 THEN RAISE deadlock_detected; END IF; \
             IF try <= 4 THEN RAISE serialization_failure; END IF; RETURN NEW; END $$ LANGUAGE plpgsql; \
             CREATE TRIGGER fail BEFORE INSERT ON {name} FOR EACH ROW EXECUTE FUNCTION fail()"
        ),
        false => format!(
            "CREATE TRIGGER {database}.fail BEFORE INSERT ON {name} FOR EACH ROW BEGIN \
             SET @try = COALESCE(@try, 0) + 1; \
             IF @try <= 2 THEN SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213; END IF; \
             IF @try <= 4 THEN SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 1020; END IF; END"
        ),
    };
    table.space.sql(&trigger);
    assert_free(&locker, KEY).await;
}

async fn processes_lose_no_update(store: Store) {
    let table = shared_table(store);
    assert_processes_lose_no_update(&table.url()).await;
    wait_for_no_row(&table).await;
}

async fn a_killed_holders_lock_expires(store: Store) {
    let table = shared_table(store);
    let locker = connect(&table.url()).await;
    let mut holder = worker::holder(&table.url(), SHORT_TTL);
    holder.says("holding").await;
    let status = locker.status(KEY).await.unwrap().unwrap();
    assert_eq!(status.holder.unwrap().pid, holder.process.pid());
    holder.process.kill();
    drop(soon("the waiter acquires", locker.lock(KEY)).await.unwrap());
    wait_for_no_row(&table).await;
}

async fn a_frozen_holder_loses_its_lock_and_does_not_go_on(store: Store) {
    let table = shared_table(store);
    assert_a_frozen_holder_does_not_go_on(&table.url()).await;
}

async fn fencing_numbers_rise_through_a_restart_and_without_the_keys_row(store: Store) {
    let table = LeaseTable::on(store.alone());
    let locker = connect(&table.url()).await;
    for expected in 1..=3 {
        let held = locker.lock(KEY).await.unwrap();
        assert_eq!(held.fence().await.unwrap(), expected);
        held.release().await.unwrap();
        wait_for_no_row(&table).await;
        if expected == 2 {
            table.space.restart();
        }
    }
    assert_fences_differ(&locker.lock(KEY).await.unwrap()).await;
}

async fn a_lazy_locker_starts_while_the_store_is_down_and_fails_fast(store: Store) {
    let table = shared_table(store);
    let (proxy, url) = proxy_for(&table);
    assert_starts_and_degrades(&proxy, &url).await;
}

async fn outage_wait_does_not_shorten_the_wait_for_a_busy_lock(store: Store) {
    let table = shared_table(store);
    let (proxy, url) = proxy_for(&table);
    assert_only_an_outage_ends_the_wait(&proxy, &url, &connect(&table.url()).await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_statement_that_was_given_up_does_not_stay_blocked_on_postgres() {
    let table = shared_table(Store::Postgres);
    let locker = connect_with_short_timeout(&table.url()).await;
    let (client, connection) = tokio_postgres::connect(&table.space.url(), NoTls)
        .await
        .unwrap();
    tokio::spawn(connection);
    client
        .batch_execute("BEGIN; LOCK TABLE locks")
        .await
        .unwrap();
    let (read, write) = tokio::join!(locker.status(KEY), locker.lock(KEY).wait(Duration::ZERO));
    assert_fails(read, ErrorKind::Unavailable);
    assert_fails(write, ErrorKind::Unavailable);
    let blocked = "SELECT pid FROM pg_stat_activity WHERE wait_event_type = 'Lock' \
                   AND datname = current_database() AND now() - query_start > '2.5 s'";
    eventually("nothing stays blocked", async || {
        table.space.sql(blocked).is_empty()
    })
    .await;
}
