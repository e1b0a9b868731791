//! PostgreSQL: session advisory locks, on the first 64 bits of a key's digest.

mod tls;

use std::error::Error as _;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio_postgres::config::TargetSessionAttrs;
use tokio_postgres::{Client, Config, SimpleQueryMessage, SimpleQueryRow};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{Connection, Dialect, Identity, Lock, Name, Sighting, Step, new_proof};
use crate::backend::url::{StoreUrl, decode, host};
use crate::types::error::{Error, ErrorKind, Result};
use crate::types::status::Holder;

pub(crate) struct Postgres {
    config: Config,
    tls: MakeRustlsConnect,
}

impl Dialect for Postgres {
    type Connection = Session;

    const STORE: &str = "PostgreSQL";
    const HAS_SHARED: bool = true;
    const PULSE: Duration = Duration::from_secs(1);

    fn of(store_url: &mut StoreUrl) -> Result<Self> {
        let mut config = Config::new();
        // The option may name the directory of a Unix socket.
        match store_url.take("host") {
            Some(host) => drop(config.host(host).port(store_url.url.port().unwrap_or(5432))),
            None => {
                for url in &store_url.hosts {
                    config.host(host(url)?).port(url.port().unwrap_or(5432));
                }
            }
        }
        let (user, password) = store_url.login()?;
        if let Some(user) = store_url.take("user").or(user) {
            config.user(user);
        }
        if let Some(password) = store_url.take("password").or(password) {
            config.password(password);
        }
        let database = decode(store_url.url.path().trim_matches('/'))?;
        if !database.is_empty() {
            config.dbname(database);
        }
        // A standby grants advisory locks of its own, beside those of its primary.
        store_url.take("target_session_attrs");
        config.target_session_attrs(TargetSessionAttrs::ReadWrite);
        // It is how `status` learns who holds a lock.
        store_url.take("application_name");
        let Holder { host, pid } = Holder::this_process();
        config.application_name(format!("distlock {pid} {host}"));
        let (mode, tls) = tls::of(store_url)?;
        config.ssl_mode(mode);
        Ok(Self { config, tls })
    }

    fn name(mut digest: [u8; 32]) -> Name {
        digest[8..].fill(0);
        digest
    }

    async fn connect(&self) -> Result<(Session, Identity)> {
        let (client, socket) = self
            .config
            .connect(self.tls.clone())
            .await
            .map_err(failed)?;
        let session = Session {
            client,
            socket: tokio::spawn(socket),
            mark: new_proof(),
        };
        // A pooler in transaction mode shares a server session among clients, each of which could
        // then take the others' locks. So the session is marked as ours, unless it is marked already.
        let (mark, proof) = (session.mark, STARTED);
        let setup = format!(
            "SELECT pid, {proof}, set_config('distlock.session', '{mark}', false), \
             set_config('statement_timeout', '0', false), set_config('lock_timeout', '0', false) \
             FROM pg_stat_activity WHERE pid = pg_backend_pid() \
             AND coalesce(current_setting('distlock.session', true), '') = ''"
        );
        let rows = session.query(&setup).await?;
        let row = rows.first().ok_or_else(pooled)?;
        let identity = Identity {
            id: number(row, 0),
            proof: number(row, 1),
        };
        // Without it a waiter outlives its socket. Not every platform has it.
        let watchful = "set_config('client_connection_check_interval', '1s', false)";
        let _ = session.select(watchful).await;
        Ok((session, identity))
    }
}

const STARTED: &str = "(extract(epoch FROM backend_start) * 1000000)::int8";

pub(crate) struct Session {
    client: Client,
    socket: JoinHandle<Result<(), tokio_postgres::Error>>,
    mark: u64,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.socket.abort();
    }
}

impl Session {
    async fn query(&self, statement: &str) -> Result<Vec<SimpleQueryRow>> {
        let messages = self.client.simple_query(statement).await.map_err(failed)?;
        let rows = messages.into_iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(row),
            _ => None,
        });
        Ok(rows.collect())
    }

    /// Evaluates `columns` on our own server session, and on no other.
    async fn select(&self, columns: &str) -> Result<SimpleQueryRow> {
        let mark = self.mark;
        let statement =
            format!("SELECT {columns} WHERE current_setting('distlock.session', true) = '{mark}'");
        self.query(&statement).await?.pop().ok_or_else(pooled)
    }
}

impl Connection for Session {
    async fn run(&mut self, steps: &[Step]) -> Result<Vec<u64>> {
        let columns: Vec<_> = steps.iter().map(column).collect();
        let row = self.select(&columns.join(", ")).await?;
        Ok((0..steps.len()).map(|index| number(&row, index)).collect())
    }

    async fn set_timeout(&mut self, seconds: u64) -> Result<()> {
        let column = format!("set_config('idle_session_timeout', '{seconds}s', false)");
        self.select(&column).await.map(drop)
    }

    async fn inspect(&mut self, name: Name) -> Result<Option<Sighting>> {
        let statement = format!(
            "SELECT granted::int, pid, application_name \
             FROM pg_locks LEFT JOIN pg_stat_activity USING (pid) WHERE {}",
            is_lock(name)
        );
        let rows = self.query(&statement).await?;
        let (held, waiting): (Vec<_>, Vec<_>) = rows.iter().partition(|row| number(row, 0) == 1);
        Ok(held.first().map(|row| Sighting {
            holder: row.try_get(2).ok().flatten().and_then(holder),
            waiters: waiting.iter().map(|row| number(row, 1)).collect(),
        }))
    }

    async fn end(&mut self, Identity { id, proof }: Identity) -> Result<()> {
        let statement = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
             WHERE pid = {id} AND {STARTED} = {proof}"
        );
        self.query(&statement).await.map(drop)
    }

    async fn closed(&mut self) {
        let _ = (&mut self.socket).await;
    }
}

fn id(name: Name) -> i64 {
    i64::from_be_bytes(std::array::from_fn(|index| name[index]))
}

/// The condition on `pg_locks`, which shows the two halves of the number.
fn is_lock(name: Name) -> String {
    let (high, low) = ((id(name) >> 32) as u32, id(name) as u32);
    format!(
        "locktype = 'advisory' AND classid = {high} AND objid = {low} AND objsubid = 1 \
         AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    )
}

fn column(step: &Step) -> String {
    let call = |function, lock: &Lock| {
        let shared = if lock.shared { "_shared" } else { "" };
        format!("{function}{shared}('{}'::int8)", id(lock.name))
    };
    match step {
        Step::Try(lock) => format!("{}::int", call("pg_try_advisory_lock", lock)),
        Step::Wait(lock) => format!("({} IS NOT NULL)::int", call("pg_advisory_lock", lock)),
        Step::Unlock(lock) => format!("{}::int", call("pg_advisory_unlock", lock)),
        Step::Join(lock) => format!(
            "(NOT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND {}))::int",
            is_lock(lock.name)
        ),
        Step::Clock => "(extract(epoch FROM clock_timestamp()) * 1000000)::int8".to_owned(),
    }
}

fn number(row: &SimpleQueryRow, index: usize) -> u64 {
    let text = row.try_get(index).ok().flatten();
    text.and_then(|text| text.parse().ok()).unwrap_or(0)
}

fn holder(application_name: &str) -> Option<Holder> {
    let (pid, host) = application_name
        .strip_prefix("distlock ")?
        .split_once(' ')?;
    Some(Holder {
        host: host.to_owned(),
        pid: pid.parse().ok()?,
    })
}

fn pooled() -> Error {
    Error::config(
        "the PostgreSQL session is not ours alone, as behind a pooler in transaction mode; \
         connect directly, or in session mode",
    )
}

fn failed(error: tokio_postgres::Error) -> Error {
    // A login, a database that is not there, a right, or a setting that the version lacks.
    let is_config = match error.code() {
        Some(state) => ["28", "3D", "42"]
            .iter()
            .any(|class| state.code().starts_with(class)),
        None => {
            let text = error.to_string();
            ["TLS", "authentication", "configuration"]
                .iter()
                .any(|word| text.contains(word))
                && error.source().is_none_or(|cause| !is_broken_link(cause))
        }
    };
    let kind = match is_config {
        true => ErrorKind::Config,
        false => ErrorKind::Unavailable,
    };
    // Its own text is only a heading, such as "db error".
    let message = format!("PostgreSQL: {error}");
    match error.into_source() {
        Some(cause) => Error::new(kind, message).with_source(std::io::Error::other(cause)),
        None => Error::new(kind, message),
    }
}

fn is_broken_link(cause: &(dyn std::error::Error + 'static)) -> bool {
    let kind = cause.downcast_ref().map(std::io::Error::kind);
    kind.is_some_and(|kind| kind != std::io::ErrorKind::InvalidData)
}
