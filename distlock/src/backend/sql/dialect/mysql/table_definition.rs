//! Creates the lease table on MySQL, or checks the one that exists.

use super::protocol::{Client, Row};
use crate::backend::sql::dialect::table::Table;
use crate::types::error::Result;

/// The names and types of the columns. The types matter, because outside strict mode the server cuts a
/// value short to make it fit.
const EXPECTED_COLUMNS: [(&str, &str); 5] = [
    ("lock_id", "binary(32)"),
    ("lock_key", "blob"),
    ("version", "bigint"),
    ("expires_at", "bigint"),
    ("log", "longtext"),
];

pub(super) async fn create_if_missing(client: &mut Client, table: &Table) -> Result<()> {
    // `CREATE TABLE IF NOT EXISTS` needs the right to create a table even if this one exists.
    if exists(client, table).await? {
        return Ok(());
    }
    // In MariaDB's `ORACLE` mode, a `BLOB` without a length is another type.
    let statement = format!(
        "CREATE TABLE IF NOT EXISTS {} (lock_id BINARY(32) PRIMARY KEY, \
         lock_key BLOB(65535) NOT NULL, version BIGINT NOT NULL, expires_at BIGINT NOT NULL, \
         log LONGTEXT CHARACTER SET ascii COLLATE ascii_bin NOT NULL) ENGINE = InnoDB",
        table.quoted
    );
    let created = client.query(&statement).await;
    // A server without InnoDB may have used another engine.
    match (exists(client, table).await?, created) {
        (false, Err(error)) => Err(table.not_created(&error)),
        _ => Ok(()),
    }
}

/// It fails if the table exists and is not fit for locks.
pub(super) async fn exists(client: &mut Client, table: &Table) -> Result<bool> {
    let is_this_table = format!(
        "table_schema = _utf8mb4 x'{}' AND table_name = '{}'",
        hex::encode(&table.schema),
        table.name
    );
    let statement = format!(
        "SELECT column_name, column_type, column_key, \
         (SELECT MAX(engine) FROM information_schema.tables WHERE {is_this_table}) \
         FROM information_schema.columns WHERE {is_this_table} LIMIT 4096"
    );
    let columns = client.query(&statement).await?.rows;
    let Some(first) = columns.first() else {
        return Ok(false);
    };
    // Older servers show a display width, as in `bigint(20)`.
    let has_column = |(name, kind): (&str, &str)| {
        let has_type = |column: &Row| column.text(1).is_some_and(|it| it.starts_with(kind));
        (columns.iter()).any(|column| column.text(0) == Some(name) && has_type(column))
    };
    let primary_key = columns.iter().filter(|it| it.text(2) == Some("PRI"));
    if !EXPECTED_COLUMNS.into_iter().all(has_column) {
        Err(table.unfit("it does not have distlock's columns"))
    } else if !primary_key.map(|it| it.text(0)).eq([Some("lock_id")]) {
        Err(table.unfit("its primary key is not lock_id, so a key could get two rows"))
    } else if first.text(3) != Some("InnoDB") {
        Err(table.unfit("its engine is not InnoDB, so a crash could undo a grant"))
    } else {
        Ok(true)
    }
}
