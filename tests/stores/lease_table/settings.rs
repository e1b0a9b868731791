//! No default of the server, and no pooler, changes what a lock does.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use distlock::ErrorKind::Unavailable;
use distlock_test_support::{
    LONG, LeaseTable, PgBouncer, Store, TEST_TIMEOUT, assert_busy, assert_fails_with, assert_free,
};
use futures_util::future::{join_all, try_join_all};

use super::{shared_table, wait_for_no_row};
use crate::fixture::*;

/// Several lockers contend for a few keys, and each takes fencing numbers.
async fn assert_contenders_exclude_each_other(url: &str) {
    let lockers = join_all((0..4).map(|_| connect(url))).await;
    let is_inside = [(); 3].map(|()| AtomicBool::new(false));
    let contend = async |(locker, key): (&distlock::Locker, usize)| {
        for _ in 0..10 {
            let held = locker.lock(key.to_string()).await?;
            assert!(!is_inside[key].swap(true, SeqCst));
            held.fence().await?;
            is_inside[key].store(false, SeqCst);
            held.release().await?;
        }
        Ok::<_, distlock::Error>(())
    };
    let tasks = lockers.iter().flat_map(|it| [(it, 0), (it, 1), (it, 2)]);
    try_join_all(tasks.map(contend)).await.unwrap();
}

/// Holds a lock from before `change` alters the defaults of new sessions.
async fn assert_defaults_do_not_matter(table: &LeaseTable, change: impl Fn()) {
    let before = connect(&table.url()).await;
    let held = before.lock(KEY).await.unwrap();
    change();
    let after = connect(&table.url()).await;
    assert_busy(&after, KEY).await;
    let other = after.lock("o'ther\\").await.unwrap();
    for locker in [&before, &after] {
        let listed = locker.list("").await.unwrap();
        assert_eq!(listed.len(), 2);
        for status in listed {
            assert!((LONG - TEST_TIMEOUT * 2..=LONG).contains(&status.time_left.unwrap()));
        }
    }
    assert_contenders_exclude_each_other(&table.url()).await;
    held.release().await.unwrap();
    other.release().await.unwrap();
    wait_for_no_row(table).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn postgres_defaults_do_not_matter() {
    let table = shared_table(Store::Postgres);
    let (space, user) = (&table.space, &table.space.name);
    space.sql(&format!("CREATE SCHEMA elsewhere AUTHORIZATION {user}"));
    for (zone, isolation) in [
        ("Pacific/Kiritimati", "serializable"),
        ("America/Adak", "repeatable read"),
    ] {
        let settings = [
            format!("timezone = '{zone}'"),
            format!("default_transaction_isolation = '{isolation}'"),
            "search_path = elsewhere".to_owned(),
            "standard_conforming_strings = off".to_owned(),
            "bytea_output = escape".to_owned(),
            "datestyle = German".to_owned(),
            "extra_float_digits = -15".to_owned(),
        ];
        let set = |setting| drop(space.sql(&format!("ALTER ROLE {user} SET {setting}")));
        assert_defaults_do_not_matter(&table, || settings.iter().for_each(set)).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn mysql_defaults_do_not_matter() {
    let table = LeaseTable::on(Store::MySql.alone());
    for (zone, isolation, mode) in [
        ("+13:00", "SERIALIZABLE", "ANSI,NO_BACKSLASH_ESCAPES"),
        (
            "-11:00",
            "READ UNCOMMITTED",
            "TRADITIONAL,PAD_CHAR_TO_FULL_LENGTH",
        ),
        ("+05:45", "READ COMMITTED", ""),
    ] {
        // `init_connect` leaves the administrator's sessions alone.
        let statement = format!(
            "SET GLOBAL time_zone = '{zone}', GLOBAL sql_mode = '{mode}', \
             GLOBAL init_connect = 'SET autocommit = 0, sql_select_limit = 1, sql_safe_updates = 1'; \
             SET GLOBAL TRANSACTION ISOLATION LEVEL {isolation}"
        );
        assert_defaults_do_not_matter(&table, || drop(table.space.sql(&statement))).await;
    }
}

#[tokio::test]
async fn a_mysql_session_that_begins_in_a_transaction_grants_nothing() {
    let table = LeaseTable::on(Store::MySql.alone());
    table
        .space
        .sql("SET GLOBAL init_connect = 'START TRANSACTION'");
    assert_connect_fails(&table.url(), distlock::ErrorKind::Config, "autocommit").await;
}

#[tokio::test]
async fn a_mysql_server_that_is_read_only_is_refused_even_for_a_user_who_may_write() {
    let table = LeaseTable::on(Store::MySql.alone());
    let space = &table.space;
    space.sql(&format!("GRANT ALL ON *.* TO {}", space.name));
    let held = connect(&table.url()).await.lock(KEY).await.unwrap();
    space.sql("SET GLOBAL read_only = ON");
    assert_fails_with(held.fence().await, Unavailable, "read-only");
    assert_connect_fails(&table.url(), Unavailable, "read-only").await;
    space.sql("SET GLOBAL read_only = OFF");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_pooler_with_one_session_works_in_every_mode_that_shares_it_and_keeps_nothing() {
    let table = shared_table(Store::Postgres);
    let user = &table.space.name;
    table
        .space
        .sql(&format!("ALTER ROLE {user} SET synchronous_commit = off"));
    for mode in ["transaction", "statement"] {
        let pooler = PgBouncer::start(&table.space, mode, 1, "");
        let url = table.url_via(pooler.address());
        assert_contenders_exclude_each_other(&url).await;
        let locker = connect(&url).await;
        for _ in 0..100 {
            assert_free(&locker, KEY).await;
        }

        let plain = table.space.url_via(pooler.address());
        let (client, connection) = tokio_postgres::connect(&plain, tokio_postgres::NoTls)
            .await
            .unwrap();
        tokio::spawn(connection);
        let settings =
            "SELECT current_setting('synchronous_commit'), current_setting('lock_timeout')";
        let row = &client.query_typed(settings, &[]).await.unwrap()[0];
        assert_eq!((row.get(0), row.get(1)), ("off", "0"));
        let prepared = "SELECT name FROM pg_prepared_statements";
        assert!(client.query_typed(prepared, &[]).await.unwrap().is_empty());
    }
}

#[tokio::test]
async fn mariadb_creates_the_table_in_its_oracle_mode() {
    let table = LeaseTable::on(Store::MySql.alone());
    let mode = match crate::mysql::is_mariadb(&table.space) {
        true => "ORACLE,EMPTY_STRING_IS_NULL",
        false => "ANSI",
    };
    table.space.sql(&format!("SET GLOBAL sql_mode = '{mode}'"));
    assert_defaults_do_not_matter(&table, || {}).await;
}
