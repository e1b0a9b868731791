//! Locks as leases in a table, for a URL with `table=`. docs/lease-table.md describes what is stored.
//!
//! # Algorithm
//!
//! Each key that is in use has one row, and that row has a log. To acquire, renew or release, a process
//! appends a line to the log, which the database stamps with its own time. The process then reads the
//! log and replays it, to learn whether its operation succeeded. If its write created the row, it knows
//! the log without reading it.
//!
//! A lock could instead be a row that is read, changed and written back if nobody else has changed it.
//! But a process that is far from the database would then never get to write a busy row, and would
//! starve or lose its lease. A transaction could lock the row first, but a process that froze before its
//! commit would block the key for good. An append has neither problem.
//!
//! # Why two processes cannot hold a key at once
//!
//! - Each append is one statement that commits by itself. The database puts the appends to one row in
//!   one order, at every isolation level.
//! - The result of an operation depends only on the lines up to it, and all processes replay them alike.
//! - A holder expires only at a line whose time is past its lease. That lease counts from the time of the
//!   holder's own line, which is after the holder sent it.
//! - Compaction replaces the start of a log only with a text that leads to the same state, and only if
//!   the log still starts that way.
//! - A row is deleted only if it has expired, or if nothing has been appended since it was seen to have
//!   no other holder.
//!
//! Each of these modules uses only those after it:
//!
//! - `handle.rs` acquires, renews and releases one key, and `admin.rs` has the operator's methods.
//! - `waiting.rs` paces a waiter.
//! - `rows.rs` has one queue for each type of request, and cleans rows up.
//! - `requests.rs` turns a batch of requests into statements.
//! - `caller.rs` sends a lone request on its caller's runtime.
//! - `batcher.rs` forms the batches, and `pool.rs` lends each a connection.
//! - `log.rs` reads and writes the text of a log, and `state.rs` has the rules of each operation.

mod admin;
mod batcher;
mod caller;
mod handle;
mod log;
mod pool;
mod requests;
mod rows;
mod state;
mod waiting;

use std::sync::Arc;
use std::time::Duration;

use self::caller::CallerConnection;
use self::handle::TableHandle;
use self::pool::Pool;
use self::rows::Rows;
use self::state::MAX_HOLDERS;
use super::dialect::table::{TableDialect, TableName};
use crate::backend::{Backend, BackendFuture, Capabilities, LockHandle};
use crate::runtime::thread;
use crate::types::diagnostic::Diagnostic;
use crate::types::error::{Error, Result};
use crate::types::options::{LockOptions, Mode};
use crate::types::status::Status;

/// The caller's runtime gets a connection only if that leaves this many for batches.
const MIN_POOLED: usize = 3;

/// `name` is the value of the URL option `table`.
pub(super) fn open<D: TableDialect>(
    dialect: D,
    name: &str,
    prefix: String,
    connections: usize,
    request_timeout: Duration,
) -> Result<Box<dyn Backend>> {
    let table = dialect.table(TableName::parse(name)?, request_timeout)?;
    let can_spare_one = connections > MIN_POOLED;
    let pooled = connections - usize::from(can_spare_one);
    let pool = Pool::new(dialect, table, pooled, request_timeout)?;
    let on_caller = can_spare_one.then(|| CallerConnection::new(pool.clone()));
    let rows = Rows::new(&pool, on_caller.transpose()?, prefix)?;
    Ok(Box::new(TableBackend { pool, rows }))
}

struct TableBackend<D: TableDialect> {
    pool: Arc<Pool<D>>,
    rows: Arc<Rows>,
}

impl<D: TableDialect> Backend for TableBackend<D> {
    fn name(&self) -> &'static str {
        D::STORE
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::server(true)
    }

    /// It reads a row that does not exist. Opening the connection creates the table.
    fn ping(&self) -> BackendFuture<'_, ()> {
        Box::pin(async { self.rows.read([u8::MAX; 32]).await.map(drop) })
    }

    fn supports(&self, options: &LockOptions) -> Result<()> {
        match options.mode {
            Mode::Permits(permits) if permits as usize > MAX_HOLDERS => Err(Error::invalid(
                format!("permits is {permits}; the limit in a lease table is {MAX_HOLDERS}"),
            )),
            _ => Ok(()),
        }
    }

    fn handle(&self, key: &Arc<str>, options: &LockOptions) -> Arc<dyn LockHandle> {
        Arc::new(TableHandle::new(self.rows.clone(), key, *options))
    }

    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(admin::status(&self.rows, key))
    }

    fn list<'a>(&'a self, start: &'a str) -> BackendFuture<'a, Vec<Status>> {
        Box::pin(admin::list(&self.rows, start))
    }

    fn force_release<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(admin::force_release(&self.rows, key))
    }

    fn diagnose(&self) -> BackendFuture<'_, Vec<Diagnostic>> {
        let pool = self.pool.clone();
        let diagnose = async move { pool.dialect.diagnose_table(&pool.table).await };
        Box::pin(thread::run(diagnose))
    }
}
