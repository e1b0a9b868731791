//! The statements of the lease table. `statements.rs` has those that are nearly the same on both servers,
//! and each server's `table.rs` has the rest.
//!
//! Each statement commits by itself, and leaves nothing in its session that a later one relies on. A key
//! appears in a statement only in hexadecimal.

mod name;
pub(in crate::backend::sql) mod statements;

use std::time::Duration;

pub(in crate::backend::sql) use self::name::TableName;
use super::Dialect;
use crate::types::diagnostic::Diagnostic;
use crate::types::error::{Error, Result};

/// The version of the stored format. It is the first word of each write in a log.
pub(in crate::backend::sql) const FORMAT: &str = "dl1";

/// The digest of the prefix and the key, which is a row's primary key.
pub(in crate::backend::sql) type LockId = [u8; 32];

/// The id of the row whose `version` is the last fencing number. That row never expires.
pub(in crate::backend::sql) const COUNTER_ID: LockId = [0; 32];

/// The most rows that `list` or the search for expired rows reads at once.
pub(in crate::backend::sql) const PAGE_ROWS: usize = 500;

/// The columns, in the order of the table's definition.
pub(super) const COLUMNS: &str = "lock_id, lock_key, version, expires_at, log";

/// The id of a write, which is random and even. It is never used again, even if the write is rolled back,
/// because at MySQL's lowest isolation level another process may have seen it by then.
/// It becomes the version of a row that the write creates.
pub(in crate::backend::sql) fn new_write_id() -> u64 {
    // Both halves of a UUID have a few fixed bits, at different positions.
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    ((high ^ low) >> 2).max(1) << 1
}

/// The expression for the version that a write gives to a row that exists.
///
/// It is odd, which is how PostgreSQL's reply tells such a row from a new one. It depends on the old
/// version, so a write that is delivered twice does not bring an earlier version back.
pub(super) fn next_version(old_version: &str, write_id: &str) -> String {
    let mask = i64::MAX >> 1;
    format!("(((({old_version} >> 1) + ({write_id} >> 1)) & {mask}) << 1) | 1")
}

pub(crate) struct Table {
    pub(super) schema: String,
    pub(super) name: String,
    /// The schema and the name, as they are written in a statement.
    pub(super) quoted: String,
    /// The longest that a statement waits for a row that someone else has locked. Without a limit, the
    /// server would keep a session for each statement that was given up.
    pub(super) lock_timeout: Duration,
}

impl Table {
    /// The error for a table that could not be created.
    pub(super) fn not_created(&self, cause: &Error) -> Error {
        if cause.is_transient() {
            return cause.clone();
        }
        Error::config(format!(
            "the lease table {} does not exist or is hidden from this user, and creating it failed: \
             {cause}; let this user create it, or have an administrator run the CREATE TABLE and \
             GRANT statements in distlock's manual (docs/lease-table.md)",
            self.quoted
        ))
    }

    /// The error for a table that exists, and that `problem` makes unfit for locks.
    pub(super) fn unfit(&self, problem: &str) -> Error {
        Error::config(format!(
            "{} cannot be a lease table, because {problem}; choose another name, and distlock \
             creates the table",
            self.quoted
        ))
    }

    /// The finding for `distlock doctor`, given whether the table exists and is fit for locks.
    pub(super) fn diagnostic(&self, exists: Result<bool>) -> Diagnostic {
        let found = |seen: String| Diagnostic::ok("table", seen);
        match exists {
            Ok(true) => found(format!("{}, in the format {FORMAT}", self.quoted)),
            Ok(false) => found(format!("{} is missing or hidden", self.quoted)).with_remedy(
                "let this user create it, or run the statements in docs/lease-table.md",
            ),
            Err(error) => found(error.to_string()).with_remedy("distlock takes no lock in it"),
        }
    }
}

/// The note for an error that a missing privilege on the table has caused.
pub(super) const GRANTS: &str =
    "the user needs SELECT, INSERT, UPDATE and DELETE on the lease table";

/// One write to one row, which is created if it does not exist.
pub(crate) struct NewLines<'a> {
    pub(crate) id: LockId,
    /// The prefix and the key.
    pub(crate) key: &'a str,
    pub(crate) write_id: u64,
    /// What follows the write's header in the log. It has no quote and no backslash.
    pub(crate) lines: String,
    /// The row must last for at least this many microseconds.
    pub(crate) duration: u64,
}

#[derive(Clone)]
pub(crate) struct Row {
    pub(crate) id: LockId,
    pub(crate) version: u64,
    pub(crate) log: String,
    /// The database's time when it read the row, in microseconds since 1970.
    pub(crate) read_at: u64,
}

/// Replaces `start` with `summary`, if the row's log still begins with `start`. Neither has a quote or a
/// backslash.
pub(crate) struct Compaction {
    pub(crate) id: LockId,
    pub(crate) start: String,
    pub(crate) summary: String,
    /// The row gets this expiry if it still has this version.
    pub(crate) version: u64,
    pub(crate) expires_at: u64,
}

/// What a kind of server needs for the lease table.
pub(in crate::backend::sql) trait TableDialect: Dialect {
    type Client: TableClient;

    /// The time at which the statement began, in microseconds since 1970. No setting changes it.
    const NOW: &str;

    /// The literal for these bytes.
    fn bytes(bytes: &[u8]) -> String;

    /// The expression for a binary column in hexadecimal.
    fn hex(column: &str) -> String;

    /// The condition for a statement that changes the rows with `ids`, if they meet `condition`. It makes
    /// the statement lock them in the order of their ids, so that it cannot deadlock with an append.
    fn rows_to_change(table: &Table, ids: &[LockId], condition: &str) -> String;

    /// Completes and quotes the table's name.
    fn table(&self, name: TableName, request_timeout: Duration) -> Result<Table>;

    /// Opens a connection to a writable server. It creates the table, or checks the one that exists.
    fn connect_to_table(&self, table: &Table) -> impl Future<Output = Result<Self::Client>> + Send;

    /// Like [`Dialect::diagnose`], for locks in `table`.
    fn diagnose_table(&self, table: &Table)
    -> impl Future<Output = Result<Vec<Diagnostic>>> + Send;
}

/// A connection to the lease table. After an error other than a conflict it must be dropped, which
/// closes it.
pub(in crate::backend::sql) trait TableClient: Send + 'static {
    /// Makes later statements on one row faster, if the server allows that. No result depends on it.
    fn prepare(&mut self, _table: &Table) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// The statement that deletes one row if it has this version, if that statement has been prepared.
    fn prepared_delete(&self, _id: &LockId, _version: u64) -> Option<String> {
        None
    }

    /// Appends to each row's log in one statement, and returns whether that created all of the rows. The
    /// ids must be distinct and sorted.
    fn append(
        &mut self,
        table: &Table,
        writes: &[NewLines<'_>],
    ) -> impl Future<Output = Result<bool>> + Send;

    /// Adds `count` to the fencing counter, and returns its new value.
    fn add_to_counter(
        &mut self,
        table: &Table,
        count: u64,
    ) -> impl Future<Output = Result<u64>> + Send;

    /// Runs `SELECT <columns> <rest>`. A row may have more columns than were asked for.
    fn select(
        &mut self,
        table: &Table,
        columns: &str,
        rest: &str,
    ) -> impl Future<Output = Result<Vec<Vec<String>>>> + Send;

    /// Runs an `UPDATE` or a `DELETE`, and returns how many rows it changed.
    fn change(
        &mut self,
        table: &Table,
        statement: &str,
    ) -> impl Future<Output = Result<u64>> + Send;

    /// Whether the last statement was a write that the server has rolled back because of a deadlock or a
    /// serialization failure.
    fn had_conflict(&self) -> bool;

    /// Whether the server is known to have closed the connection.
    fn is_closed(&mut self) -> bool;
}
