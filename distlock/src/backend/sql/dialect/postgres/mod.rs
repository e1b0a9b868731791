//! PostgreSQL, through session-level advisory locks. A lock's id is the first 64 bits of the key's
//! digest.
//!
//! A pooler in transaction mode shares one server session among its clients, and each of them could
//! then acquire the locks that the others hold. To detect that, a new connection stores a random
//! marker in the setting `distlock.session`, and fails if one is already there. Each batch then
//! runs only on a session that has this marker.
//!
//! The locks for the bits of [`ExtraReaders`] are shared advisory locks with two 32-bit keys, which
//! never conflict with those that have one key. The keys are the two halves of the lock's id, with
//! the number of the bit in place of the lowest five bits.

mod tls;

use std::collections::HashMap;
use std::error::Error as _;
use std::iter::repeat_n;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio_postgres::config::TargetSessionAttrs;
use tokio_postgres::{Client, Config, SimpleQueryMessage, SimpleQueryRow};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{
    Connection, Dialect, ExtraReaders, LockInfo, LockName, ServerLock, SessionIdentity, Step,
    new_nonce,
};
use crate::backend::login::Login;
use crate::backend::url::{StoreUrl, host};
use crate::types::credentials::{Credentials, Provider};
use crate::types::error::{Error, ErrorKind, Result};
use crate::types::status::Holder;

/// The SQL expression for when a session in `pg_stat_activity` started, in microseconds. It serves
/// as the session's nonce.
const SESSION_START: &str = "(extract(epoch FROM backend_start) * 1000000)::int8";

/// The condition that selects this database's advisory locks in `pg_locks`.
const IS_ADVISORY: &str = "locktype = 'advisory' \
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

pub(crate) struct Postgres {
    config: Config,
    login: Login,
    tls: MakeRustlsConnect,
}

impl Dialect for Postgres {
    type Connection = PostgresConnection;

    const STORE: &str = "PostgreSQL";

    const HAS_SHARED_LOCKS: bool = true;

    const KEEPALIVE: Duration = Duration::from_secs(1);

    fn from_url(
        store_url: &mut StoreUrl,
        provider: Option<Provider>,
        request_timeout: Duration,
    ) -> Result<Self> {
        let mut config = Config::new();
        // The `host` option replaces the URL's hosts, and may name the directory of a Unix socket.
        match store_url.take("host") {
            Some(host) => drop(config.host(host).port(store_url.url.port().unwrap_or(5432))),
            None => {
                for url in &store_url.hosts {
                    config.host(host(url)?).port(url.port().unwrap_or(5432));
                }
            }
        }
        let Credentials { user, password } = store_url.credentials()?;
        let credentials = Credentials {
            user: store_url.take("user").or(user),
            password: store_url.take("password").or(password),
        };
        let login = Login::new(store_url, credentials, provider, request_timeout)?;
        let database = store_url.trimmed_path()?;
        if !database.is_empty() {
            config.dbname(database);
        }
        // A standby grants advisory locks independently of its primary. So the server must be
        // writable, whatever the URL says.
        store_url.take("target_session_attrs");
        config.target_session_attrs(TargetSessionAttrs::ReadWrite);
        // The URL's value is ignored here too, because `status` reads the holder from this name.
        store_url.take("application_name");
        let Holder { host, pid } = Holder::this_process();
        config.application_name(format!("distlock {pid} {host}"));
        let (mode, tls) = tls::from_url(store_url)?;
        config.ssl_mode(mode);
        Ok(Self { config, login, tls })
    }

    fn lock_name(mut digest: [u8; 32]) -> LockName {
        digest[8..].fill(0);
        digest
    }

    async fn connect(&self) -> Result<(PostgresConnection, SessionIdentity)> {
        let Credentials { user, password } = self.login.credentials().await?;
        let mut config = self.config.clone();
        user.map(|user| config.user(user));
        password.map(|password| config.password(password));
        let (client, socket) = config
            .connect(self.tls.clone())
            .await
            .map_err(store_error)?;
        let session = PostgresConnection {
            client,
            socket: tokio::spawn(socket),
            marker: new_nonce(),
        };
        // Mark the session, and turn off the timeouts that would cancel a blocking wait. If the
        // session already has a marker, this changes nothing and returns no row.
        let marker = session.marker;
        let setup = format!(
            "SELECT pid, {SESSION_START}, set_config('distlock.session', '{marker}', false), \
             set_config('statement_timeout', '0', false), set_config('lock_timeout', '0', false) \
             FROM pg_stat_activity WHERE pid = pg_backend_pid() \
             AND coalesce(current_setting('distlock.session', true), '') = ''"
        );
        let rows = session.query(&setup).await?;
        let row = rows.first().ok_or_else(pooler_error)?;
        let identity = SessionIdentity {
            id: number_at(row, 0),
            nonce: number_at(row, 1),
        };
        // Without this setting, a blocked session stays in the wait queue after its client has
        // gone. Some platforms do not support it, so an error is ignored.
        let check_connection = "set_config('client_connection_check_interval', '1s', false)";
        let _ = session.select(check_connection).await;
        Ok((session, identity))
    }
}

pub(crate) struct PostgresConnection {
    client: Client,
    /// The driver's task, which owns the socket and ends when the connection closes.
    socket: JoinHandle<Result<(), tokio_postgres::Error>>,
    /// The value of `distlock.session` on our server session.
    marker: u64,
}

impl Drop for PostgresConnection {
    fn drop(&mut self) {
        self.socket.abort();
    }
}

impl PostgresConnection {
    async fn query(&self, statement: &str) -> Result<Vec<SimpleQueryRow>> {
        let messages = self
            .client
            .simple_query(statement)
            .await
            .map_err(store_error)?;
        let rows = messages.into_iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(row),
            _ => None,
        });
        Ok(rows.collect())
    }

    /// Evaluates `columns` if the server session has our marker. On any other session it evaluates
    /// nothing, and fails.
    async fn select(&self, columns: &str) -> Result<SimpleQueryRow> {
        let marker = self.marker;
        let statement = format!(
            "SELECT {columns} WHERE current_setting('distlock.session', true) = '{marker}'"
        );
        self.query(&statement).await?.pop().ok_or_else(pooler_error)
    }
}

impl Connection for PostgresConnection {
    async fn run(&mut self, steps: &[Step]) -> Result<Vec<u64>> {
        let columns: Vec<_> = steps.iter().map(column).collect();
        let row = self.select(&columns.join(", ")).await?;
        Ok((0..steps.len())
            .map(|index| number_at(&row, index))
            .collect())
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
        let rows = self.query(&statement).await?;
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
        let statement = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
             WHERE pid = {id} AND {SESSION_START} = {nonce}"
        );
        self.query(&statement).await.map(drop)
    }

    async fn closed(&mut self) {
        let _ = (&mut self.socket).await;
    }
}

fn advisory_id(name: LockName) -> i64 {
    i64::from_be_bytes(std::array::from_fn(|index| name[index]))
}

/// The two halves of a lock's id, which `pg_locks` shows in separate columns.
fn id_halves(name: LockName) -> (u32, u32) {
    ((advisory_id(name) >> 32) as u32, advisory_id(name) as u32)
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
        let (high, low) = bit_keys(name, bit);
        format!(
            ", {function}('{}'::int4, '{}'::int4)",
            high as i32, low as i32
        )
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

/// Returns 0 for a column that is missing, `NULL` or not a number.
fn number_at(row: &SimpleQueryRow, index: usize) -> u64 {
    let text = row.try_get(index).ok().flatten();
    text.and_then(|text| text.parse().ok()).unwrap_or(0)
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

fn pooler_error() -> Error {
    Error::config(
        "the PostgreSQL session is not ours alone, as behind a pooler in transaction mode; \
         connect directly, or in session mode",
    )
}

/// Reports a driver's error as `Config` if a retry cannot help, and as `Unavailable` otherwise.
fn store_error(error: tokio_postgres::Error) -> Error {
    let is_config = match error.code() {
        // These SQLSTATE classes cover a failed login, an unknown database, a missing privilege and
        // a setting that this version of the server lacks.
        Some(state) => ["28", "3D", "42"]
            .iter()
            .any(|class| state.code().starts_with(class)),
        // The driver shows the kind of its own errors only in their text.
        None => {
            let text = error.to_string();
            ["TLS", "authentication", "configuration"]
                .iter()
                .any(|word| text.contains(word))
                && error.source().is_none_or(|cause| !is_network_error(cause))
        }
    };
    let kind = match is_config {
        true => ErrorKind::Config,
        false => ErrorKind::Unavailable,
    };
    // The driver's text is only a heading, such as "db error". The details are in its source.
    let message = format!("PostgreSQL: {error}");
    match error.into_source() {
        Some(cause) => Error::new(kind, message).with_source(std::io::Error::other(cause)),
        None => Error::new(kind, message),
    }
}

/// Whether `cause` is an I/O error other than `InvalidData`, with which rustls reports a failed
/// handshake.
fn is_network_error(cause: &(dyn std::error::Error + 'static)) -> bool {
    let kind = cause.downcast_ref().map(std::io::Error::kind);
    kind.is_some_and(|kind| kind != std::io::ErrorKind::InvalidData)
}
