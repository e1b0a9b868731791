//! The statements of the lease table that differ between the servers only in a few expressions.
//!
//! Each `SELECT` has a `LIMIT`, because MySQL's `sql_select_limit` would otherwise apply.

use std::collections::BTreeMap;

use super::{Compaction, LockId, PAGE_ROWS, Row, Table, TableClient, TableDialect};
use crate::types::error::{Error, Result};

/// The rows that have these ids.
pub(in crate::backend::sql) async fn read<D: TableDialect>(
    client: &mut D::Client,
    table: &Table,
    ids: &[LockId],
) -> Result<BTreeMap<LockId, Row>> {
    let (name, condition) = (&table.quoted, has_id_in::<D>(ids));
    let rest = format!("FROM {name} WHERE {condition} LIMIT {}", ids.len());
    let rows = client.select(table, &row_columns::<D>(), &rest).await?;
    let rows = rows.into_iter().map(parse_row);
    rows.map(|row| row.map(|row| (row.id, row))).collect()
}

/// The first rows after the id `after` whose keys begin with `start` and that have not expired. Each comes
/// with its key.
pub(in crate::backend::sql) async fn read_page<D: TableDialect>(
    client: &mut D::Client,
    table: &Table,
    start: &str,
    after: &LockId,
) -> Result<Vec<(Vec<u8>, Row)>> {
    let columns = format!("{}, {}", row_columns::<D>(), D::hex("lock_key"));
    let rest = format!(
        "FROM {} WHERE lock_id > {} AND expires_at > {} AND SUBSTR(lock_key, 1, {}) = {} \
         ORDER BY lock_id LIMIT {PAGE_ROWS}",
        table.quoted,
        D::bytes(after),
        D::NOW,
        start.len(),
        D::bytes(start.as_bytes()),
    );
    let with_key = |columns: Vec<String>| {
        let key = columns.get(4).and_then(|key| hex::decode(key).ok());
        Ok((key.ok_or_else(malformed)?, parse_row(columns)?))
    };
    let rows = client.select(table, &columns, &rest).await?;
    rows.into_iter().map(with_key).collect()
}

/// Deletes each row that still has the given version, and returns how many there were.
pub(in crate::backend::sql) async fn delete<D: TableDialect>(
    client: &mut D::Client,
    table: &Table,
    rows: &[(LockId, u64)],
) -> Result<u64> {
    if let [(id, version)] = rows
        && let Some(statement) = client.prepared_delete(id, *version)
    {
        return client.change(table, &statement).await;
    }
    // A version is random and belongs to one row, so the two lists need not be paired. With a list of
    // pairs, MariaDB would scan the table.
    let ids = Vec::from_iter(rows.iter().map(|(id, _)| *id));
    let versions = Vec::from_iter(rows.iter().map(|(_, version)| version.to_string()));
    let condition = format!("version IN ({})", versions.join(","));
    delete_where::<D>(client, table, &ids, &condition).await
}

/// Deletes up to a page of expired rows, and returns whether there may be more.
pub(in crate::backend::sql) async fn delete_expired<D: TableDialect>(
    client: &mut D::Client,
    table: &Table,
) -> Result<bool> {
    // The rows are found first, because on MySQL a `DELETE` would lock every row that it looks at.
    let has_expired = format!("expires_at <= {}", D::NOW);
    let rest = format!(
        "FROM {} WHERE {has_expired} LIMIT {PAGE_ROWS}",
        table.quoted
    );
    let rows = client.select(table, &D::hex("lock_id"), &rest).await?;
    let ids = rows.iter().map(|row| parse_id(row.first()));
    let ids = ids.collect::<Result<Vec<_>>>()?;
    if ids.is_empty() {
        return Ok(false);
    }
    let deleted = delete_where::<D>(client, table, &ids, &has_expired).await?;
    Ok(ids.len() == PAGE_ROWS && deleted > 0)
}

async fn delete_where<D: TableDialect>(
    client: &mut D::Client,
    table: &Table,
    ids: &[LockId],
    condition: &str,
) -> Result<u64> {
    let rows = D::rows_to_change(table, ids, condition);
    let statement = format!("DELETE FROM {} WHERE {rows}", table.quoted);
    client.change(table, &statement).await
}

pub(in crate::backend::sql) async fn compact<D: TableDialect>(
    client: &mut D::Client,
    table: &Table,
    compactions: &[Compaction],
) -> Result<()> {
    let (mut expiries, mut logs) = (String::new(), String::new());
    for compaction in compactions {
        let (id, start, length) = (compaction.id, &compaction.start, compaction.start.len());
        expiries += &format!(
            " WHEN {} THEN {}",
            compaction.version, compaction.expires_at
        );
        logs += &format!(
            " WHEN lock_id = {} AND LEFT(log, {length}) = '{start}' \
             THEN CONCAT('{}', SUBSTR(log, {}))",
            D::bytes(&id),
            compaction.summary,
            length + 1,
        );
    }
    let ids = Vec::from_iter(compactions.iter().map(|compaction| compaction.id));
    // MySQL's `CONCAT` gives `NULL` for a result that is longer than `max_allowed_packet`.
    let statement = format!(
        "UPDATE {} SET expires_at = CASE version{expiries} ELSE expires_at END, \
         log = COALESCE(CASE{logs} END, log) WHERE {}",
        table.quoted,
        D::rows_to_change(table, &ids, "TRUE"),
    );
    client.change(table, &statement).await.map(drop)
}

pub(in crate::backend::sql::dialect) fn has_id_in<D: TableDialect>(ids: &[LockId]) -> String {
    let ids = Vec::from_iter(ids.iter().map(|id| D::bytes(id)));
    format!("lock_id IN ({})", ids.join(","))
}

fn row_columns<D: TableDialect>() -> String {
    format!("{}, version, {}, log", D::hex("lock_id"), D::NOW)
}

fn parse_row(mut columns: Vec<String>) -> Result<Row> {
    let number = |index: usize| columns.get(index).and_then(|text| text.parse().ok());
    Ok(Row {
        id: parse_id(columns.first())?,
        version: number(1).ok_or_else(malformed)?,
        read_at: number(2).ok_or_else(malformed)?,
        log: std::mem::take(columns.get_mut(3).ok_or_else(malformed)?),
    })
}

fn parse_id(column: Option<&String>) -> Result<LockId> {
    let id = column.and_then(|text| hex::FromHex::from_hex(text).ok());
    id.ok_or_else(malformed)
}

fn malformed() -> Error {
    Error::config("the lease table has a row that distlock did not write; delete it")
}
