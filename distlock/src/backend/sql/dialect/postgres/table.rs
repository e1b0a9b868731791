//! The lease table on PostgreSQL.
//!
//! Each write is one message, which the server runs as one transaction without waiting for the client.
//! Its settings last only for that transaction, so it works through a pooler in any mode. Its reply is
//! small, so a client that has stopped reading cannot delay the commit.
//!
//! On a direct connection, the two statements of an uncontended lock can be prepared. Planning them is
//! otherwise a third of the server's work.

use std::time::Duration;

use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::error::SqlState;

use super::client::{Client, number_at, store_error, text_at};
use super::{Postgres, doctor, table_definition};
use crate::backend::sql::dialect::table::statements::has_id_in;
use crate::backend::sql::dialect::table::{
    COLUMNS, COUNTER_ID, FORMAT, GRANTS, LockId, NewLines, Table, TableClient, TableDialect,
    TableName, next_version,
};
use crate::types::diagnostic::Diagnostic;
use crate::types::error::{Error, ErrorKind, Result};

impl TableDialect for Postgres {
    type Client = PostgresTableClient;

    const NOW: &str = "(date_part('epoch', statement_timestamp()) * 1e6)::int8";

    /// The `E` makes it independent of `standard_conforming_strings`.
    fn bytes(bytes: &[u8]) -> String {
        format!("E'\\\\x{}'", hex::encode(bytes))
    }

    fn hex(column: &str) -> String {
        format!("encode({column}, 'hex')")
    }

    fn rows_to_change(table: &Table, ids: &[LockId], condition: &str) -> String {
        let rows = format!("{} AND {condition}", has_id_in::<Self>(ids));
        match ids {
            [_] => rows,
            _ => format!(
                "lock_id = ANY(ARRAY(SELECT lock_id FROM {} WHERE {rows} ORDER BY lock_id \
                 FOR UPDATE)) AND {condition}",
                table.quoted
            ),
        }
    }

    /// The default schema is fixed. If it came from `search_path`, two users could each lock in a table
    /// of their own.
    fn table(&self, name: TableName, request_timeout: Duration) -> Result<Table> {
        let (schema, name) = (name.schema.unwrap_or_else(|| "public".into()), name.name);
        Ok(Table {
            quoted: format!("\"{schema}\".\"{name}\""),
            schema,
            name,
            lock_timeout: request_timeout,
        })
    }

    async fn connect_to_table(&self, table: &Table) -> Result<PostgresTableClient> {
        let attempt = self.connector.start().await?;
        let opened = attempt.open_writable().await?;
        let create = table_definition::create_if_missing(&opened.client, table);
        attempt.in_time(opened.host, create).await?;
        Ok(PostgresTableClient {
            is_direct: opened.is_direct(),
            client: opened.client,
            had_conflict: false,
            is_prepared: false,
        })
    }

    async fn diagnose_table(&self, table: &Table) -> Result<Vec<Diagnostic>> {
        doctor::diagnose(&self.connector, Some(table)).await
    }
}

pub(crate) struct PostgresTableClient {
    client: Client,
    had_conflict: bool,
    /// Whether the session is this connection's alone.
    is_direct: bool,
    is_prepared: bool,
}

impl PostgresTableClient {
    async fn run(&mut self, table: &Table, statement: &str) -> Result<Vec<SimpleQueryMessage>> {
        // A stricter isolation level would be as safe, but most writes to a busy row would have to be
        // repeated. With `synchronous_commit` off, a crash could undo a grant that has been reported.
        let statements = format!(
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = on; \
             SET LOCAL lock_timeout = {}; {statement}",
            table.lock_timeout.as_millis().clamp(1, i32::MAX as u128),
        );
        let reply = self.client.simple_query(&statements).await;
        let state = reply.as_ref().err().and_then(|error| error.code()).cloned();
        self.had_conflict = matches!(
            state,
            Some(SqlState::T_R_SERIALIZATION_FAILURE | SqlState::T_R_DEADLOCK_DETECTED)
        );
        reply.map_err(store_error).map_err(|error| match state {
            Some(SqlState::INSUFFICIENT_PRIVILEGE) => error.with_note(GRANTS),
            // The next connection creates the table again.
            Some(SqlState::UNDEFINED_TABLE) => error.with_kind(ErrorKind::Unavailable),
            _ => error,
        })
    }

    /// Runs a statement that writes. It returns the number of rows changed, and the first column of each
    /// row that it gave.
    async fn write(&mut self, table: &Table, statement: &str) -> Result<(u64, Vec<u64>)> {
        let (mut changed, mut numbers) = (0, Vec::new());
        for message in self.run(table, statement).await? {
            match message {
                SimpleQueryMessage::Row(row) => numbers.push(number_at(&row, 0)),
                SimpleQueryMessage::CommandComplete(count) => changed = count,
                _ => {}
            }
        }
        Ok((changed, numbers))
    }
}

/// `values` has a row for each write: its id and key in hexadecimal, its write id, its duration, and what
/// follows the time in its header.
fn append_statement(table: &Table, values: &str) -> String {
    format!(
        "INSERT INTO {} AS stored ({COLUMNS}) \
         SELECT decode(id, 'hex'), decode(key, 'hex'), version, {now} + duration, \
         concat('{FORMAT} ', {now}, lines) FROM (VALUES {values}) AS new (id, key, version, duration, lines) \
         ON CONFLICT (lock_id) DO UPDATE SET version = {version}, \
         expires_at = greatest(stored.expires_at, excluded.expires_at), \
         log = stored.log || excluded.log RETURNING version",
        table.quoted,
        now = Postgres::NOW,
        version = next_version("stored.version", "excluded.version"),
    )
}

impl TableClient for PostgresTableClient {
    async fn prepare(&mut self, table: &Table) -> Result<()> {
        if self.is_direct {
            let statements = format!(
                "PREPARE distlock_append (text, text, int8, int8, text) AS {}; \
                 PREPARE distlock_delete (bytea, int8) AS \
                 DELETE FROM {} WHERE lock_id = $1 AND version = $2",
                append_statement(table, "($1, $2, $3, $4, $5)"),
                table.quoted,
            );
            self.run(table, &statements).await?;
            self.is_prepared = true;
        }
        Ok(())
    }

    /// The server keeps its plan. If that was made for a nearly empty table, it would scan a full one.
    fn prepared_delete(&self, id: &LockId, version: u64) -> Option<String> {
        let id = self.is_prepared.then(|| Postgres::bytes(id))?;
        Some(format!(
            "SET LOCAL enable_seqscan = off; EXECUTE distlock_delete ({id}, {version})"
        ))
    }

    async fn append(&mut self, table: &Table, writes: &[NewLines<'_>]) -> Result<bool> {
        let values = writes.iter().map(|write| {
            let (id, key) = (hex::encode(write.id), hex::encode(write.key));
            let (version, duration, lines) = (write.write_id, write.duration, &write.lines);
            format!("('{id}','{key}',{version},{duration},' {version}\n{lines}')")
        });
        let statement = match &Vec::from_iter(values)[..] {
            [only] if self.is_prepared => format!("EXECUTE distlock_append {only}"),
            values => append_statement(table, &values.join(",")),
        };
        let (_, versions) = self.write(table, &statement).await?;
        let ids = writes.iter().map(|write| write.write_id);
        Ok(ids.eq(versions))
    }

    async fn add_to_counter(&mut self, table: &Table, count: u64) -> Result<u64> {
        let statement = format!(
            "INSERT INTO {} AS stored ({COLUMNS}) VALUES ({}, '', {count}, {}, '') \
             ON CONFLICT (lock_id) DO UPDATE SET version = stored.version + {count} RETURNING version",
            table.quoted,
            Postgres::bytes(&COUNTER_ID),
            i64::MAX,
        );
        let (_, numbers) = self.write(table, &statement).await?;
        let number = numbers.into_iter().find(|&number| number >= count);
        number.ok_or_else(|| Error::unavailable("PostgreSQL: a reply lacks its fencing number"))
    }

    async fn select(
        &mut self,
        table: &Table,
        columns: &str,
        rest: &str,
    ) -> Result<Vec<Vec<String>>> {
        let messages = self.run(table, &format!("SELECT {columns} {rest}")).await?;
        let rows = messages.iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(Vec::from_iter(
                (0..row.len()).map(|index| text_at(row, index).to_owned()),
            )),
            _ => None,
        });
        Ok(rows.collect())
    }

    async fn change(&mut self, table: &Table, statement: &str) -> Result<u64> {
        Ok(self.write(table, statement).await?.0)
    }

    fn had_conflict(&self) -> bool {
        self.had_conflict
    }

    fn is_closed(&mut self) -> bool {
        self.client.is_closed()
    }
}
