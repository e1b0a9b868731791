//! Creates the lease table on PostgreSQL, or checks the one that exists.

use super::client::{Client, text_at};
use crate::backend::sql::dialect::table::Table;
use crate::types::error::Result;

/// The columns as [`exists`] reads them from the catalog, in alphabetical order.
const EXPECTED_COLUMNS: &str =
    "expires_at bigint,lock_id bytea,lock_key bytea,log text,version bigint";

pub(super) async fn create_if_missing(client: &Client, table: &Table) -> Result<()> {
    // `CREATE TABLE IF NOT EXISTS` needs the right to create a table even if this one exists.
    if exists(client, table).await? {
        return Ok(());
    }
    let statement = format!(
        "CREATE TABLE {} (lock_id bytea PRIMARY KEY, lock_key bytea NOT NULL, \
         version bigint NOT NULL, expires_at bigint NOT NULL, log text NOT NULL)",
        table.quoted
    );
    match client.query(&statement).await {
        Ok(_) => Ok(()),
        // Several processes have tried at once, and another has won.
        Err(_) if exists(client, table).await? => Ok(()),
        Err(error) => Err(table.not_created(&error)),
    }
}

/// It fails if the table exists and is not fit for locks. A missing primary key needs no check, because
/// every append would fail.
pub(super) async fn exists(client: &Client, table: &Table) -> Result<bool> {
    let statement = format!(
        "SELECT relpersistence, (SELECT string_agg(attname || ' ' || format_type(atttypid, atttypmod), \
         ',' ORDER BY attname) FROM pg_attribute WHERE attrelid = pg_class.oid AND attname IN \
         ('lock_id', 'lock_key', 'version', 'expires_at', 'log')) \
         FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace \
         WHERE nspname = '{}' AND relname = '{}'",
        table.schema, table.name
    );
    match client.query(&statement).await?.first() {
        None => Ok(false),
        Some(row) if text_at(row, 1) != EXPECTED_COLUMNS => {
            Err(table.unfit("it does not have distlock's columns"))
        }
        Some(row) if text_at(row, 0) != "p" => {
            Err(table.unfit("it is unlogged, so a crash would empty it"))
        }
        Some(_) => Ok(true),
    }
}
