//! What `distlock doctor` reports about a lease table.

use distlock::__private::diagnose;
use distlock_test_support::{LeaseTable, Store, builder};

use crate::fixture::connect;

on_stores!([mysql: MySql, postgres: Postgres], [
    it_reports_a_missing_table_and_commits_that_a_crash_can_undo,
]);

/// The topic of each diagnostic that has a remedy.
async fn problems(url: &str) -> Vec<&'static str> {
    let all = diagnose(&builder(url).connect_lazy().unwrap())
        .await
        .unwrap();
    Vec::from_iter(
        all.iter()
            .filter(|it| it.remedy.is_some())
            .map(|it| it.topic),
    )
}

async fn it_reports_a_missing_table_and_commits_that_a_crash_can_undo(store: Store) {
    let table = LeaseTable::on(store.alone());
    table.sync_commits();
    assert_eq!(problems(&table.url()).await, ["table"]);
    connect(&table.url()).await;
    assert_eq!(problems(&table.url()).await, [""; 0]);

    if table.is_postgres() {
        table.space.sql("ALTER SYSTEM SET fsync = off");
        table.space.restart();
    } else {
        table
            .space
            .sql("SET GLOBAL innodb_flush_log_at_trx_commit = 2");
    }
    assert_eq!(problems(&table.url()).await, ["durability"]);
}

#[tokio::test]
async fn a_pooler_in_transaction_mode_is_no_problem() {
    let table = LeaseTable::behind_pgbouncer(Store::Postgres.shared());
    connect(&table.url()).await;
    // The tests' PostgreSQL does not sync its commits.
    assert_eq!(problems(&table.url()).await, ["durability"]);
}
