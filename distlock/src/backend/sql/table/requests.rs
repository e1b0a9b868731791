//! The requests that a lock sends, and the statements that a batch of each becomes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use super::batcher::Request;
use super::log::{self, Replay};
use super::pool::Pool;
use super::state::{Operation, State, Write};
use crate::backend::sql::dialect::table::{
    Compaction, LockId, NewLines, Row, TableClient, TableDialect, new_write_id, statements,
};
use crate::types::error::Result;

/// The key of a row, with the prefix, and its digest.
pub(super) struct RowKey {
    pub(super) id: LockId,
    pub(super) name: String,
}

/// Appends operations to a key's log, and finds out what the log then leads to.
pub(super) struct Append {
    pub(super) key: Arc<RowKey>,
    /// Each with its owner token. There is at least one.
    pub(super) operations: Vec<(Arc<str>, Operation)>,
}

/// What is known after an [`Append`].
pub(super) struct Appended {
    /// What the first operation returned. It is `None` if the log no longer had the write when it was
    /// read, because another process had compacted it or deleted the row.
    pub(super) result: Option<bool>,
    pub(super) row: Arc<WrittenRow>,
}

impl Appended {
    /// Whether `token` holds the key, with a lease that this very acquire or renewal has extended.
    pub(super) fn has_extended(&self, token: &str) -> bool {
        let holder = self.row.state.active_holder(token);
        holder.is_some_and(|it| self.result.unwrap_or(it.write_id == self.row.write_id))
    }
}

/// A row at some time after a write.
pub(super) struct WrittenRow {
    /// A time before the database began the write.
    pub(super) sent: Instant,
    pub(super) write_id: u64,
    pub(super) version: u64,
    pub(super) state: State,
    pub(super) line_count: usize,
    /// It is `None` if the row is gone, or if this write created it so that it was not read.
    pub(super) log: Option<String>,
    /// The requests of one write share this value, and only the first of them cleans the row up. The
    /// flag guards no other data, so it needs no ordering.
    pub(super) is_cleaned_up: AtomicBool,
}

impl Request for Append {
    /// The error is that of a log that cannot be read, which must not fail the other keys.
    type Output = Result<Appended>;

    fn size(&self) -> usize {
        self.key.name.len() * 2 + self.operations.len() * 200
    }

    async fn run<D: TableDialect>(
        client: &mut D::Client,
        pool: &Pool<D>,
        batch: &[Self],
    ) -> Result<Vec<Self::Output>> {
        // A statement can write a row only once. In sorted order, two statements cannot deadlock.
        let mut by_key: BTreeMap<LockId, Vec<&Self>> = BTreeMap::new();
        let mut first_operations = Vec::new();
        for request in batch {
            let earlier = by_key.entry(request.key.id).or_default();
            first_operations.push(earlier.iter().map(|it| it.operations.len()).sum::<usize>());
            earlier.push(request);
        }
        let writes = Vec::from_iter(by_key.values().map(|requests| new_lines(requests)));

        let sent = Instant::now();
        let mut rows = match client.append(&pool.table, &writes).await? {
            true => None,
            false => {
                let ids = Vec::from_iter(by_key.keys().copied());
                Some(statements::read::<D>(client, &pool.table, &ids).await?)
            }
        };

        let mut replayed = BTreeMap::new();
        for (write, requests) in writes.iter().zip(by_key.values()) {
            let (replay, version, log) = match rows.as_mut().map(|rows| rows.remove(&write.id)) {
                None => (Ok(replay_alone(write, requests)), write.write_id, None),
                Some(None) => (Ok(Replay::default()), 0, None),
                Some(Some(Row { log, version, .. })) => {
                    (log::replay(&log, Some(write.write_id)), version, Some(log))
                }
            };
            let row = replay.map(|replay| {
                let row = WrittenRow {
                    sent,
                    write_id: write.write_id,
                    version,
                    state: replay.state,
                    line_count: replay.line_count,
                    log,
                    is_cleaned_up: AtomicBool::new(false),
                };
                (replay.results, Arc::new(row))
            });
            replayed.insert(write.id, row);
        }
        let output = |(request, index): (&Self, usize)| {
            let (results, row) = replayed[&request.key.id].as_ref().map_err(Clone::clone)?;
            Ok(Appended {
                result: results.as_ref().and_then(|all| all.get(index).copied()),
                row: row.clone(),
            })
        };
        Ok(batch.iter().zip(first_operations).map(output).collect())
    }
}

/// The write for `requests`, which have the same key. There must be at least one.
fn new_lines<'a>(requests: &[&'a Append]) -> NewLines<'a> {
    let operations = requests.iter().flat_map(|request| &request.operations);
    let durations = operations.clone().map(|(_, it)| it.max_duration());
    NewLines {
        id: requests[0].key.id,
        key: &requests[0].key.name,
        write_id: new_write_id(),
        lines: String::from_iter(operations.map(|(token, it)| log::operation_line(token, it))),
        duration: durations.max().unwrap_or_default(),
    }
}

/// What a log that has only this write leads to. The write's time is not known, and cannot change which
/// operations succeed.
fn replay_alone(lines: &NewLines<'_>, requests: &[&Append]) -> Replay {
    let mut state = State::default();
    let write = Write {
        time: 0,
        id: lines.write_id,
    };
    let operations = requests.iter().flat_map(|request| &request.operations);
    let results = Vec::from_iter(operations.map(|(token, it)| state.apply(write, token, it)));
    Replay {
        line_count: results.len() + 1,
        results: Some(results),
        state,
    }
}

/// Reads a key's row, if it has one.
pub(super) struct Read(pub(super) LockId);

impl Request for Read {
    type Output = Option<Row>;

    async fn run<D: TableDialect>(
        client: &mut D::Client,
        pool: &Pool<D>,
        batch: &[Self],
    ) -> Result<Vec<Option<Row>>> {
        let ids = Vec::from_iter(batch.iter().map(|read| read.0));
        let rows = statements::read::<D>(client, &pool.table, &ids).await?;
        Ok(ids.iter().map(|id| rows.get(id).cloned()).collect())
    }
}

/// Deletes a row, unless something has been appended to it since it had this version.
pub(super) struct Delete {
    pub(super) id: LockId,
    pub(super) version: u64,
}

/// How many rows of its batch a [`Delete`] removed. MySQL does not say which.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Deleted {
    All,
    Some,
    None,
}

impl Request for Delete {
    type Output = Deleted;

    async fn run<D: TableDialect>(
        client: &mut D::Client,
        pool: &Pool<D>,
        batch: &[Self],
    ) -> Result<Vec<Deleted>> {
        let rows = Vec::from_iter(batch.iter().map(|delete| (delete.id, delete.version)));
        let deleted = match statements::delete::<D>(client, &pool.table, &rows).await? {
            0 => Deleted::None,
            count if count == rows.len() as u64 => Deleted::All,
            _ => Deleted::Some,
        };
        Ok(vec![deleted; batch.len()])
    }
}

impl Request for Compaction {
    type Output = ();

    fn size(&self) -> usize {
        self.start.len() + self.summary.len()
    }

    async fn run<D: TableDialect>(
        client: &mut D::Client,
        pool: &Pool<D>,
        batch: &[Self],
    ) -> Result<Vec<()>> {
        statements::compact::<D>(client, &pool.table, batch).await?;
        Ok(vec![(); batch.len()])
    }
}

/// Takes the next number from the table's fencing counter.
pub(super) struct NextFence;

impl Request for NextFence {
    type Output = u64;

    async fn run<D: TableDialect>(
        client: &mut D::Client,
        pool: &Pool<D>,
        batch: &[Self],
    ) -> Result<Vec<u64>> {
        let count = batch.len() as u64;
        let last = client.add_to_counter(&pool.table, count).await?;
        let numbers = (0..count).rev().map(|back| last.saturating_sub(back));
        Ok(numbers.collect())
    }
}

/// Reads one page of the rows that have not expired and whose keys begin with `start`.
pub(super) struct ReadPage {
    pub(super) start: String,
    /// The last id of the page before.
    pub(super) after: LockId,
}

impl Request for ReadPage {
    type Output = Vec<(Vec<u8>, Row)>;

    async fn run<D: TableDialect>(
        client: &mut D::Client,
        pool: &Pool<D>,
        batch: &[Self],
    ) -> Result<Vec<Self::Output>> {
        let mut pages = Vec::new();
        for Self { start, after } in batch {
            pages.push(statements::read_page::<D>(client, &pool.table, start, after).await?);
        }
        Ok(pages)
    }
}

/// Deletes one page of expired rows. Its output says whether there may be more.
pub(super) struct DeleteExpired;

impl Request for DeleteExpired {
    type Output = bool;

    async fn run<D: TableDialect>(
        client: &mut D::Client,
        pool: &Pool<D>,
        batch: &[Self],
    ) -> Result<Vec<bool>> {
        let has_more = statements::delete_expired::<D>(client, &pool.table).await?;
        Ok(vec![has_more; batch.len()])
    }
}
