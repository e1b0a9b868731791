//! One `Locker`'s access to the table's rows, and the removal of what they no longer need.
//!
//! # Cleaning up
//!
//! - A writer that finds nothing left in a row deletes it.
//! - A writer that finds a long log compacts it. It also compacts a row that nobody is going to write
//!   to again, such as one that is kept for `min_hold`, because that corrects the row's expiry.
//! - Rows that nobody comes back to, such as those of a killed process, are deleted once they have
//!   expired. A `Locker` looks for them at its first write, and then at most every [`SWEEP_INTERVAL`].
//!
//! None of this changes the state that a log leads to, so it may fail or come late.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::batcher::{Batcher, Reply};
use super::caller::CallerConnection;
use super::log;
use super::pool::{Pool, Priority};
use super::requests::{
    Append, Appended, Delete, DeleteExpired, NextFence, Read, ReadPage, RowKey, WrittenRow,
};
use super::state::{Micros, Operation, State};
use crate::backend::digest;
use crate::backend::sql::dialect::table::{Compaction, LockId, Row, TableDialect};
use crate::runtime::{logging, thread};
use crate::types::error::Result;

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

/// A log is compacted when it has this many lines more than twice those of its summary.
const SPARE_LINES: usize = 16;

/// The shortest time for which a token is cancelled. An acquire that arrives after that time takes the key
/// for its `ttl` or its `min_hold`, with nobody to use it.
pub(super) const MIN_CANCEL_DURATION: Micros = 30_000_000;

pub(super) struct Rows {
    pub(super) prefix: String,
    /// The start of this `Locker`'s owner tokens.
    client_id: String,
    /// It only has to give distinct numbers, so it needs no ordering.
    next_serial: AtomicU64,
    /// Each handle that waits has a clone, so that they can be counted.
    pub(super) waiting: Arc<()>,
    last_sweep: Mutex<Option<Instant>>,
    background: &'static Handle,
    appends: Batcher<Append>,
    renewals: Batcher<Append>,
    reads: Batcher<Read>,
    compactions: Batcher<Compaction>,
    sweeps: Batcher<DeleteExpired>,
    pub(super) deletes: Batcher<Delete>,
    pub(super) fences: Batcher<NextFence>,
    pub(super) pages: Batcher<ReadPage>,
}

/// What a key's row holds at the database's time `now`.
#[derive(Default)]
pub(super) struct Snapshot {
    pub(super) state: State,
    pub(super) now: Micros,
}

impl Snapshot {
    pub(super) fn of(row: &Row) -> Result<Self> {
        let mut state = log::replay(&row.log, None)?.state;
        state.expire(row.read_at);
        Ok(Self {
            state,
            now: row.read_at,
        })
    }
}

impl Rows {
    pub(super) fn new<D: TableDialect>(
        pool: &Arc<Pool<D>>,
        on_caller: Option<Arc<CallerConnection<D>>>,
        prefix: String,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            prefix,
            client_id: format!("{}:", uuid::Uuid::new_v4().simple()),
            next_serial: AtomicU64::new(0),
            waiting: Arc::default(),
            last_sweep: Mutex::default(),
            background: thread::runtime()?,
            appends: Batcher::new(pool, Priority::Other)?.or_unbatched(on_caller.clone()),
            renewals: Batcher::new(pool, Priority::Renewal)?,
            reads: Batcher::new(pool, Priority::Other)?,
            compactions: Batcher::new(pool, Priority::Other)?,
            sweeps: Batcher::new(pool, Priority::Other)?,
            deletes: Batcher::new(pool, Priority::Other)?.or_unbatched(on_caller),
            fences: Batcher::new(pool, Priority::Other)?,
            pages: Batcher::new(pool, Priority::Other)?,
        }))
    }

    pub(super) fn key(&self, key: &str) -> Arc<RowKey> {
        Arc::new(RowKey {
            id: digest(&self.prefix, key),
            name: format!("{}{key}", self.prefix),
        })
    }

    pub(super) fn new_token(&self) -> Arc<str> {
        let serial = self.next_serial.fetch_add(1, Ordering::Relaxed);
        format!("{}{serial}", self.client_id).into()
    }

    pub(super) fn is_own_token(&self, token: &str) -> bool {
        token.starts_with(&self.client_id)
    }

    pub(super) async fn read(&self, id: LockId) -> Result<Snapshot> {
        let row = self.reads.send(Read(id)).await.result?;
        row.as_ref().map_or(Ok(Snapshot::default()), Snapshot::of)
    }

    /// Appends the operations to the key's log in one write.
    pub(super) async fn append(
        self: &Arc<Self>,
        key: &Arc<RowKey>,
        operations: Vec<(Arc<str>, Operation)>,
    ) -> Reply<Appended> {
        self.sweep_if_due();
        let batcher = match operations[..] {
            [(_, Operation::Renew { .. })] => &self.renewals,
            _ => &self.appends,
        };
        let key = key.clone();
        let reply = batcher.send(Append { key, operations }).await;
        Reply {
            result: reply.result.and_then(|appended| appended),
            was_unanswered: reply.was_unanswered,
        }
    }

    /// Starts to delete or compact a row that has just been written, if it needs that. A caller that may
    /// exit next should await the returned future. The work goes on if that is dropped.
    pub(super) fn clean_up(
        self: &Arc<Self>,
        id: LockId,
        row: &Arc<WrittenRow>,
    ) -> impl Future<Output = ()> + use<> {
        let is_long = row.line_count > row.state.len() * 2 + SPARE_LINES;
        let is_needed = row.version != 0 && (is_long || !row.state.is_in_use());
        let task = (is_needed && !row.is_cleaned_up.swap(true, Ordering::Relaxed)).then(|| {
            let (rows, row) = (self.clone(), row.clone());
            (self.background).spawn(async move { rows.delete_or_compact(id, &row).await })
        });
        async move {
            if let Some(task) = task {
                let _ = task.await;
            }
        }
    }

    async fn delete_or_compact(&self, id: LockId, row: &WrittenRow) {
        match (row.state.last_expiry(), &row.log) {
            (None, _) => {
                let version = row.version;
                self.deletes.send(Delete { id, version }).await;
            }
            (Some(expires_at), Some(log)) => {
                let compaction = Compaction {
                    id,
                    version: row.version,
                    start: log.clone(),
                    summary: log::summary(&row.state),
                    expires_at,
                };
                self.compactions.send(compaction).await;
            }
            // The log has only the one write, which set the expiry.
            (Some(_), None) => {}
        }
    }

    fn sweep_if_due(self: &Arc<Self>) {
        let mut last_sweep = self.last_sweep.lock();
        if last_sweep.is_none_or(|at| at.elapsed() >= SWEEP_INTERVAL) {
            *last_sweep = Some(Instant::now());
            self.background.spawn(self.clone().sweep());
        }
    }

    async fn sweep(self: Arc<Self>) {
        loop {
            match self.sweeps.send(DeleteExpired).await.result {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) if error.is_transient() => return,
                Err(error) => {
                    return logging::emit(move || {
                        tracing::warn!(%error, "expired rows could not be deleted");
                    });
                }
            }
        }
    }
}
