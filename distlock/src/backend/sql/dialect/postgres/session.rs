//! The statements of a session that holds advisory locks.
//!
//! `pooler.rs` refuses a pooler that shares server sessions among its clients. In case it misses one,
//! a new session stores a random marker in the setting `distlock.session`, and fails if one is already
//! there. Each batch then runs only on a session that has this marker.
//!
//! A session also holds an exclusive advisory lock for its whole life, whose two 32-bit keys are the
//! halves of its marker. `terminate` tells by that lock whether the session is still the same client's.
//!
//! The locks for the bits of [`ExtraReaders`] are shared advisory locks with two 32-bit keys, which
//! never conflict with those that have one key. The keys are the two halves of the lock's id, with
//! the number of the bit in place of the lowest five bits.

use std::collections::HashMap;
use std::iter::repeat_n;

use tokio_postgres::SimpleQueryRow;

use super::client::{Client, number_at};
use super::pooler::pooler_error;
use super::shared_memory;
use crate::backend::sql::dialect::{
    Connection, ExtraReaders, LockInfo, LockName, LockUsage, ServerLock, SessionIdentity, Step,
    new_nonce,
};
use crate::types::error::Result;
use crate::types::status::Holder;

/// The condition that selects this database's advisory locks in `pg_locks`.
const IS_ADVISORY: &str = "locktype = 'advisory' \
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

pub(crate) struct PostgresConnection {
    client: Client,
    /// The value of `distlock.session` on our server session.
    marker: u64,
    /// The limit on advisory locks, once it has been read.
    lock_limit: Option<usize>,
}

impl PostgresConnection {
    /// Marks and names the server session, and turns off the timeouts that would cancel a blocking wait.
    pub(super) async fn set_up(client: Client) -> Result<(Self, SessionIdentity)> {
        let marker = new_nonce();
        // `status` reads the holder from this name. It is not sent with the login, because a pooler
        // would then set it on a session that we may yet refuse.
        let Holder { host, pid } = Holder::this_process();
        let name = hex::encode(format!("distlock {pid} {host}"));
        // If the session already has a marker, this changes nothing and returns no row.
        let setup = format!(
            "SELECT pg_backend_pid(), pg_try_advisory_lock({}), \
             set_config('distlock.session', '{marker}', false), \
             set_config('application_name', encode(decode('{name}', 'hex'), 'escape'), false), \
             set_config('statement_timeout', '0', false), set_config('lock_timeout', '0', false) \
             WHERE coalesce(current_setting('distlock.session', true), '') = ''",
            key_arguments(halves(marker))
        );
        let rows = client.query(&setup).await?;
        let row = rows.first().ok_or_else(pooler_error)?;
        let identity = SessionIdentity {
            id: number_at(row, 0),
            nonce: marker,
        };
        let session = Self {
            client,
            marker,
            lock_limit: None,
        };
        // Without this setting, a blocked session stays in the wait queue after its client has
        // gone. Some platforms do not support it, so an error is ignored.
        let check_connection = "set_config('client_connection_check_interval', '1s', false)";
        let _ = session.select(check_connection).await;
        Ok((session, identity))
    }

    /// Evaluates `columns` if the server session has our marker. On any other session it evaluates
    /// nothing, and fails.
    async fn select(&self, columns: &str) -> Result<SimpleQueryRow> {
        let marker = self.marker;
        let statement = format!(
            "SELECT {columns} WHERE current_setting('distlock.session', true) = '{marker}'"
        );
        let mut rows = self.client.query(&statement).await?;
        rows.pop().ok_or_else(pooler_error)
    }
}

impl Connection for PostgresConnection {
    async fn run(&mut self, steps: &[Step]) -> Result<Vec<u64>> {
        let columns: Vec<_> = steps.iter().map(column).collect();
        let row = self.select(&columns.join(", ")).await;
        let row = row.map_err(shared_memory::refuse_if_full)?;
        Ok((0..steps.len())
            .map(|index| number_at(&row, index))
            .collect())
    }

    async fn lock_usage(&mut self, held: usize) -> LockUsage {
        shared_memory::usage(&self.client, &mut self.lock_limit, held).await
    }

    async fn set_idle_timeout(&mut self, seconds: u64) -> Result<()> {
        let column = format!("set_config('idle_session_timeout', '{seconds}s', false)");
        self.select(&column).await.map(drop)
    }

    async fn inspect(&mut self, name: LockName) -> Result<Option<LockInfo>> {
        let statement = format!(
            "SELECT granted::int, pid, application_name, objsubid, objid::int8 % 32 \
             FROM pg_locks LEFT JOIN pg_stat_activity USING (pid) WHERE ({}) OR ({})",
            pg_locks_filter(name),
            extra_readers_filter(name)
        );
        let rows = self.client.query(&statement).await?;
        let (bits, rows): (Vec<_>, Vec<_>) = rows.iter().partition(|row| number_at(row, 3) == 2);
        let mut extra_readers = HashMap::<u64, usize>::new();
        for row in bits {
            let bit = number_at(row, 4) % u64::from(ExtraReaders::BITS);
            *extra_readers.entry(number_at(row, 1)).or_default() |= 1 << bit;
        }
        let (held, waiting): (Vec<&SimpleQueryRow>, Vec<_>) =
            rows.into_iter().partition(|row| number_at(row, 0) == 1);
        let holds = held.iter().filter_map(|row| {
            let holder = parse_holder(row.try_get(2).ok()??)?;
            let bits = extra_readers.get(&number_at(row, 1)).unwrap_or(&0);
            Some(repeat_n(holder, 1 + ExtraReaders::count(*bits)))
        });
        Ok((!held.is_empty()).then(|| LockInfo {
            holders: holds.flatten().take(1 << ExtraReaders::BITS).collect(),
            waiters: waiting.iter().map(|row| number_at(row, 1)).collect(),
        }))
    }

    async fn terminate(&mut self, SessionIdentity { id, nonce }: SessionIdentity) -> Result<()> {
        // By the time this arrives, a pooler in session mode may have passed the session on to another
        // client, which holds locks there. The pooler has then released the marker's lock.
        let statement = format!(
            "SELECT pg_terminate_backend({id}) WHERE NOT pg_try_advisory_xact_lock_shared({})",
            key_arguments(halves(nonce))
        );
        self.client.query(&statement).await.map(drop)
    }

    async fn closed(&mut self) {
        self.client.closed().await;
    }
}

fn halves(number: u64) -> (u32, u32) {
    ((number >> 32) as u32, number as u32)
}

/// The SQL arguments that name an advisory lock with two keys.
fn key_arguments((high, low): (u32, u32)) -> String {
    format!("'{}'::int4, '{}'::int4", high as i32, low as i32)
}

fn advisory_id(name: LockName) -> i64 {
    i64::from_be_bytes(std::array::from_fn(|index| name[index]))
}

/// The two halves of a lock's id, which `pg_locks` shows in separate columns.
fn id_halves(name: LockName) -> (u32, u32) {
    halves(advisory_id(name) as u64)
}

/// The two keys of the lock for one bit of [`ExtraReaders`].
fn bit_keys(name: LockName, bit: u32) -> (u32, u32) {
    let (high, low) = id_halves(name);
    (high, low & !31 | bit)
}

/// The condition that selects a lock's rows in `pg_locks`.
fn pg_locks_filter(name: LockName) -> String {
    let (high, low) = id_halves(name);
    format!("{IS_ADVISORY} AND classid = {high} AND objid = {low} AND objsubid = 1")
}

/// The condition that selects the rows for the bits of a lock's [`ExtraReaders`].
fn extra_readers_filter(name: LockName) -> String {
    let ((high, first), (_, last)) = (bit_keys(name, 0), bit_keys(name, ExtraReaders::BITS - 1));
    format!(
        "{IS_ADVISORY} AND classid = {high} AND objid BETWEEN {first} AND {last} AND objsubid = 2"
    )
}

/// The SQL expression that locks and unlocks the bits that `change` changes. Its value is 1.
fn change_bits(name: LockName, change: ExtraReaders) -> String {
    let changed = (0..ExtraReaders::BITS).filter(|bit| (change.from ^ change.to) >> bit & 1 == 1);
    let calls = changed.map(|bit| {
        let function = match change.to >> bit & 1 {
            1 => "pg_try_advisory_lock_shared",
            _ => "pg_advisory_unlock_shared",
        };
        format!(", {function}({})", key_arguments(bit_keys(name, bit)))
    });
    format!("num_nulls(NULL::bool{})", calls.collect::<String>())
}

/// The SQL expression that performs `step`.
fn column(step: &Step) -> String {
    let call = |function, lock: &ServerLock| {
        let shared = if lock.is_shared { "_shared" } else { "" };
        format!("{function}{shared}('{}'::int8)", advisory_id(lock.name))
    };
    match step {
        Step::Try(lock) => format!("{}::int", call("pg_try_advisory_lock", lock)),
        Step::Wait(lock) => format!("({} IS NOT NULL)::int", call("pg_advisory_lock", lock)),
        Step::Unlock(lock) => format!("{}::int", call("pg_advisory_unlock", lock)),
        Step::JoinShared(lock, change) => format!(
            "CASE WHEN EXISTS (SELECT FROM pg_locks WHERE NOT granted AND {}) THEN 0 ELSE {} END",
            pg_locks_filter(lock.name),
            change_bits(lock.name, *change)
        ),
        Step::LeaveShared(lock, change) => change_bits(lock.name, *change),
        Step::ReadClock => "(extract(epoch FROM clock_timestamp()) * 1000000)::int8".to_owned(),
    }
}

/// Parses `distlock <pid> <host>`.
fn parse_holder(application_name: &str) -> Option<Holder> {
    let (pid, host) = application_name
        .strip_prefix("distlock ")?
        .split_once(' ')?;
    Some(Holder {
        host: host.to_owned(),
        pid: pid.parse().ok()?,
    })
}
