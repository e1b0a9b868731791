//! How much of the server's shared lock table advisory locks may take.
//!
//! Every connection needs that table, even to log in. Its *nominal size* is `max_locks_per_transaction`
//! for each process and prepared transaction that the server allows. It can grow into spare shared
//! memory, and on PostgreSQL 15 has room for more than one and a half times as many advisory locks.

use super::client::{Client, number_at};
use crate::backend::sql::dialect::{LockUsage, USE_A_TABLE_FOR_MORE};
use crate::types::error::Error;

/// The limit with the server's default settings. It has room for the largest `lock_all`, and a few more.
const DEFAULT_LIMIT: usize = 10_240;

/// The last process is the autovacuum launcher.
const NOMINAL_SIZE: &str = "SELECT current_setting('max_locks_per_transaction')::int8 * (\
    current_setting('max_connections')::int8 + current_setting('max_prepared_transactions')::int8 + \
    current_setting('autovacuum_max_workers')::int8 + current_setting('max_worker_processes')::int8 + \
    current_setting('max_wal_senders')::int8 + 1)";

/// All databases share the table, so this counts in all of them.
const ADVISORY_LOCKS: &str = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'";

/// The nominal size, or up to a third more if that is needed to reach [`DEFAULT_LIMIT`].
fn limit(nominal_size: usize) -> usize {
    let stretched = nominal_size.saturating_add(nominal_size / 3);
    nominal_size.max(stretched.min(DEFAULT_LIMIT))
}

async fn read_number(client: &Client, statement: &str) -> Option<usize> {
    let row = client.query_one(statement).await.ok()?;
    number_at(&row, 0).try_into().ok()
}

/// The usage for a session that has `held` locks. `known_limit` keeps the limit between calls, because
/// its settings change only with a restart.
///
/// An error is ignored, since the user may lack the right to read `pg_locks`. If the connection has
/// failed, the next statement fails too.
pub(super) async fn usage(
    client: &Client,
    known_limit: &mut Option<usize>,
    held: usize,
) -> LockUsage {
    if known_limit.is_none() {
        *known_limit = read_number(client, NOMINAL_SIZE).await.map(limit);
    }
    LockUsage {
        limit: known_limit.unwrap_or(DEFAULT_LIMIT),
        used: read_number(client, ADVISORY_LOCKS).await.unwrap_or(held),
    }
}

pub(super) fn limit_error(limit: usize) -> Error {
    refusal(format!(
        "PostgreSQL has reached the limit of {limit} session locks, \
         which leaves the rest of its shared lock table to other clients"
    ))
}

/// Turns the server's report of a full lock table into a refusal, and returns any other error as it is.
///
/// That report shares its SQLSTATE with every other lack of memory. But its hint names the setting, in
/// every language.
pub(super) fn refuse_if_full(error: Error) -> Error {
    match error.to_string().contains("max_locks_per_transaction") {
        true => refusal(format!("no room is left for session locks: {error}").replace('\n', " ")),
        false => error,
    }
}

fn refusal(message: String) -> Error {
    let error = Error::config(message).with_note(USE_A_TABLE_FOR_MORE);
    error.with_note("or raise the server's max_locks_per_transaction")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_exceeds_the_nominal_size_only_to_make_room_for_the_largest_lock_all() {
        let default_settings = 64 * (100 + 3 + 8 + 10 + 1);
        let limits = [3000, default_settings, 20_000, usize::MAX].map(limit);
        assert_eq!(limits, [4000, DEFAULT_LIMIT, 20_000, usize::MAX]);
    }
}
