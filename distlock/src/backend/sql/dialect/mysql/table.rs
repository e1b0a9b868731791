//! The lease table on MySQL and MariaDB.
//!
//! Each statement must commit by itself. A new connection turns `autocommit` on, and the reply to each
//! statement is checked for an open transaction, in case a proxy has dropped that setting.

use std::time::{Duration, Instant};

use futures_util::FutureExt;

use super::protocol::{Client, QueryResult};
use super::variables::check_writable;
use super::{MySql, table_definition};
use crate::backend::sql::dialect::table::statements::has_id_in;
use crate::backend::sql::dialect::table::{
    COLUMNS, COUNTER_ID, FORMAT, GRANTS, LockId, NewLines, Table, TableClient, TableDialect,
    TableName, next_version,
};
use crate::types::diagnostic::Diagnostic;
use crate::types::error::{Error, ErrorKind, Result};

/// The errors after which the server has rolled the statement back, and it can succeed at once: a
/// deadlock, MariaDB's serialization failure, and a conflict in Group Replication.
const CONFLICTS: [u16; 3] = [1213, 1020, 3101];
const NO_SUCH_TABLE: u16 = 1146;
const ACCESS_DENIED: [u16; 2] = [1142, 1143];

/// Every read checks that the server is not read-only. Uncontended locks read nothing, so an append makes
/// that check first if there has been none for this long.
const WRITABLE_FOR: Duration = Duration::from_secs(1);

/// The longest `lock_wait_timeout` that the servers accept.
const MAX_LOCK_TIMEOUT_SECS: u64 = 365 * 24 * 60 * 60;

impl TableDialect for MySql {
    type Client = MySqlTableClient;

    const NOW: &str = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))";

    fn bytes(bytes: &[u8]) -> String {
        format!("x'{}'", hex::encode(bytes))
    }

    fn hex(column: &str) -> String {
        format!("HEX({column})")
    }

    /// InnoDB visits rows in the order of their primary key anyway.
    fn rows_to_change(_table: &Table, ids: &[LockId], condition: &str) -> String {
        format!("{} AND {condition}", has_id_in::<Self>(ids))
    }

    fn table(&self, name: TableName, request_timeout: Duration) -> Result<Table> {
        let schema = name.schema.or_else(|| self.settings.database.clone());
        let schema = schema.ok_or_else(|| {
            Error::config(
                "URL option table needs a database; write mysql://host/database?table=name, or \
                 table=database.name",
            )
        })?;
        Ok(Table {
            // The URL's database can have any name.
            quoted: format!("`{}`.`{}`", schema.replace('`', "``"), name.name),
            schema,
            name: name.name,
            lock_timeout: request_timeout,
        })
    }

    async fn connect_to_table(&self, table: &Table) -> Result<MySqlTableClient> {
        let mut client = MySqlTableClient {
            client: self.open_client().await?,
            had_conflict: false,
            writable_at: Instant::now(),
        };
        let seconds = (table.lock_timeout.as_secs() + 1).min(MAX_LOCK_TIMEOUT_SECS);
        let settings = format!(
            "SET autocommit = 1, innodb_lock_wait_timeout = {seconds}, lock_wait_timeout = {seconds}"
        );
        client.run(&settings).await?;
        client.check_writable(table).await?;
        table_definition::create_if_missing(&mut client.client, table).await?;
        Ok(client)
    }

    async fn diagnose_table(&self, table: &Table) -> Result<Vec<Diagnostic>> {
        self.diagnose_locks_in(Some(table)).await
    }
}

pub(crate) struct MySqlTableClient {
    client: Client,
    had_conflict: bool,
    /// When a read last showed that the server is not read-only.
    writable_at: Instant,
}

impl MySqlTableClient {
    async fn check_writable(&mut self, table: &Table) -> Result<()> {
        self.select(table, "1", "LIMIT 1").await.map(drop)
    }

    async fn run(&mut self, statement: &str) -> Result<QueryResult> {
        self.had_conflict = false;
        match self.client.query_with_code(statement).await? {
            Ok(result) if result.is_in_transaction => Err(Error::config(
                "MySQL has left a transaction open, so the statement was not committed; the lease \
                 table needs autocommit, so check init_connect and any proxy",
            )),
            Ok(result) => Ok(result),
            Err((code, error)) if ACCESS_DENIED.contains(&code) => Err(error.with_note(GRANTS)),
            // The next connection creates the table again.
            Err((NO_SUCH_TABLE, error)) => Err(error.with_kind(ErrorKind::Unavailable)),
            Err((code, error)) => {
                self.had_conflict = CONFLICTS.contains(&code);
                Err(error)
            }
        }
    }
}

impl TableClient for MySqlTableClient {
    async fn append(&mut self, table: &Table, writes: &[NewLines<'_>]) -> Result<bool> {
        if self.writable_at.elapsed() > WRITABLE_FOR {
            self.check_writable(table).await?;
        }
        let values = writes.iter().map(|write| {
            let (id, key) = (MySql::bytes(&write.id), MySql::bytes(write.key.as_bytes()));
            let (version, duration, lines) = (write.write_id, write.duration, &write.lines);
            format!(
                "({id},{key},{version},{now}+{duration},CONCAT('{FORMAT} ',{now},' {version}\n{lines}'))",
                now = MySql::NOW
            )
        });
        // `CONCAT` gives `NULL` for a result that is longer than `max_allowed_packet`. Outside strict
        // mode, that would empty the log.
        let statement = format!(
            "INSERT INTO {} ({COLUMNS}) VALUES {} ON DUPLICATE KEY UPDATE \
             version = {version}, expires_at = GREATEST(expires_at, VALUES(expires_at)), \
             log = COALESCE(CONCAT(log, VALUES(log)), log)",
            table.quoted,
            Vec::from_iter(values).join(","),
            version = next_version("version", "VALUES(version)"),
        );
        // The server counts 1 for an inserted row, and 2 for an updated one.
        Ok(self.run(&statement).await?.affected_rows == writes.len() as u64)
    }

    async fn add_to_counter(&mut self, table: &Table, count: u64) -> Result<u64> {
        // The server puts the last value that was given to `LAST_INSERT_ID` in its reply.
        let statement = format!(
            "INSERT INTO {} ({COLUMNS}) VALUES ({}, x'', LAST_INSERT_ID({count}), {}, x'') \
             ON DUPLICATE KEY UPDATE version = LAST_INSERT_ID(version + {count})",
            table.quoted,
            MySql::bytes(&COUNTER_ID),
            i64::MAX,
        );
        let number = self.run(&statement).await?.last_insert_id;
        (number.filter(|&number| number >= count))
            .ok_or_else(|| Error::unavailable("MySQL answered with no fencing number"))
    }

    /// A server can become a replica at any time, and a user with `SUPER` could go on writing to it.
    async fn select(
        &mut self,
        _table: &Table,
        columns: &str,
        rest: &str,
    ) -> Result<Vec<Vec<String>>> {
        let statement = format!("SELECT @@read_only, @@innodb_read_only, {columns} {rest}");
        let mut rows = Vec::new();
        for row in self.run(&statement).await?.rows {
            check_writable(row.text(0), row.text(1))?;
            self.writable_at = Instant::now();
            let columns = (2..row.len()).map(|index| row.text(index).unwrap_or("?").to_owned());
            rows.push(columns.collect());
        }
        Ok(rows)
    }

    async fn change(&mut self, _table: &Table, statement: &str) -> Result<u64> {
        Ok(self.run(statement).await?.affected_rows)
    }

    fn had_conflict(&self) -> bool {
        self.had_conflict
    }

    fn is_closed(&mut self) -> bool {
        self.client.closed().now_or_never().is_some()
    }
}
