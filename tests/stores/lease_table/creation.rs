//! The table's name, its creation, and the rights that its user needs.

use distlock::ErrorKind::Config;
use distlock_test_support::{
    LONG, LeaseTable, Space, Store, assert_busy, assert_fails_with, assert_free, assert_freed,
    builder, with_option,
};
use futures_util::future::try_join_all;

use super::{shared_table, sql_in_manual};
use crate::fixture::*;

on_stores!([mysql: MySql, postgres: Postgres], [
    many_lockers_that_start_at_once_share_one_new_table,
    a_user_who_may_not_create_it_is_told_and_the_manuals_statements_suffice,
    a_name_may_be_a_keyword_and_have_a_schema,
    a_name_that_could_change_a_statement_is_refused,
    a_table_that_is_unfit_for_locks_is_refused,
    a_table_that_was_dropped_is_created_again,
    a_row_in_another_format_blocks_only_its_own_key,
    the_manuals_statement_raises_the_fencing_numbers_above_those_of_session_locks,
]);

fn url_with_table(space: &Space, name: &str) -> String {
    with_option(&space.url(), &format!("table={name}"))
}

/// The manual's statements for this server, with the space's names in place of the example's.
fn run_from_manual(space: &Space, store: Store, what: &str) {
    let name = &space.name;
    space.sql(&match store {
        Store::MySql => sql_in_manual(&format!("MySQL: {what}"))
            .replace("shop.", &format!("{name}."))
            .replace("'app'", &format!("'{name}'")),
        _ => sql_in_manual(&format!("PostgreSQL: {what}")).replace("TO app", &format!("TO {name}")),
    });
}

async fn many_lockers_that_start_at_once_share_one_new_table(store: Store) {
    let table = shared_table(store);
    for round in 0..3 {
        let url = url_with_table(&table.space, &format!("locks{round}"));
        let lockers = try_join_all((0..12).map(|_| builder(&url).connect()))
            .await
            .unwrap();
        let _held = lockers[0].lock(KEY).await.unwrap();
        assert_busy(&lockers[11], KEY).await;
    }
}

async fn a_user_who_may_not_create_it_is_told_and_the_manuals_statements_suffice(store: Store) {
    let space = store.shared();
    let url = url_with_table(&space, "locks");
    assert_connect_fails(&url, Config, "let this user create it").await;
    run_from_manual(&space, store, "the table");
    assert_connect_fails(
        &url,
        Config,
        if store == Store::MySql {
            "denied"
        } else {
            "DELETE"
        },
    )
    .await;

    run_from_manual(&space, store, "the grants");
    let locker = connect(&url).await;
    let held = locker.lock(KEY).min_hold(LONG).await.unwrap();
    held.fence().await.unwrap();
    held.release().await.unwrap();
    assert_eq!(locker.list("").await.unwrap().len(), 1);
    locker.force_release(KEY).await.unwrap().unwrap();
    assert_free(&locker, KEY).await;
    assert_free(&locker, "other").await;
}

async fn a_name_may_be_a_keyword_and_have_a_schema(store: Store) {
    let table = shared_table(store);
    let (space, user) = (&table.space, &table.space.name);
    let schema = format!("My-{user}");
    space.sql(&match store {
        Store::MySql => format!("CREATE SCHEMA `{schema}`; GRANT ALL ON `{schema}`.* TO {user}"),
        _ => format!("CREATE SCHEMA \"{schema}\" AUTHORIZATION {user}"),
    });
    let locker = async |name: &str| connect(&url_with_table(space, name)).await;
    let _held = locker(&format!("{schema}.select"))
        .await
        .lock(KEY)
        .await
        .unwrap();
    assert_busy(&locker(&format!("\"{schema}\".`select`")).await, KEY).await;
    assert_free(&locker("select").await, KEY).await;
    assert_connect_fails(&url_with_table(space, "mistyped.locks"), Config, "mistyped").await;
}

async fn a_name_that_could_change_a_statement_is_refused(store: Store) {
    let space = store.shared();
    let long = "x".repeat(64);
    for name in [
        "", "a.b.c", "a.", "a%22b", "a`b", "a'b", "a;b", "a%20b", "a%00", "锁", &long,
    ] {
        assert_connect_fails(&url_with_table(&space, name), Config, "schema.name").await;
    }
    let no_database = "mysql://user:secret@127.0.0.1:1?table=locks";
    assert_connect_fails(no_database, Config, "needs a database").await;
}

async fn a_table_that_is_unfit_for_locks_is_refused(store: Store) {
    let table = shared_table(store);
    connect(&table.url()).await;
    let name = table.name();
    let changes = match store {
        Store::MySql => vec![
            ("ENGINE = MyISAM", "InnoDB"),
            ("DROP PRIMARY KEY", "primary key"),
            ("MODIFY log VARCHAR(255)", "columns"),
        ],
        _ => vec![("SET UNLOGGED", "unlogged"), ("DROP log", "columns")],
    };
    for (change, cause) in changes {
        table.space.sql(&format!("ALTER TABLE {name} {change}"));
        assert_connect_fails(&table.url(), Config, cause).await;
    }
}

async fn a_table_that_was_dropped_is_created_again(store: Store) {
    let table = shared_table(store);
    let locker = connect(&table.url()).await;
    table.space.sql(&format!("DROP TABLE {}", table.name()));
    assert_freed(&locker, KEY).await;
}

async fn a_row_in_another_format_blocks_only_its_own_key(store: Store) {
    let table = shared_table(store);
    let locker = connect(&table.url()).await;
    let _held = locker.lock(KEY).await.unwrap();
    let change = format!(
        "UPDATE {} SET log = REPLACE(log, 'dl1', 'dl2')",
        table.name()
    );
    table.space.sql(&change);
    let peer = connect(&table.url()).await;
    let (same, other) = tokio::join!(peer.lock(KEY), peer.lock("other"));
    assert_fails_with(same, Config, "format dl1");
    other.unwrap().release().await.unwrap();
}

async fn the_manuals_statement_raises_the_fencing_numbers_above_those_of_session_locks(
    store: Store,
) {
    let table = LeaseTable::on(store.shared());
    let by_session = connect(&table.space.url()).await.lock(KEY).await.unwrap();
    // The two kinds of lock do not exclude each other.
    let by_table = connect(&table.url()).await.lock(KEY).await.unwrap();
    let before = by_session.fence().await.unwrap();
    run_from_manual(&table.space, store, "the counter");
    assert!(by_table.fence().await.unwrap() > before);
}
