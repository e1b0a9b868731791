//! MySQL and MariaDB, through named locks (`GET_LOCK`). A session uses three kinds of name.
//!
//! - `dl1:<60 hex digits of the digest>` is the lock on a key. It fits MySQL's limit of 64
//!   characters, and it means the same whether or not the server compares names by case.
//! - `dl1/<nonce>` is held for the session's whole life. Every batch checks that its session holds
//!   this lock, and `terminate` finds the session by it.
//! - `dl1/<connection id>/<bit>` is held for each bit that is set in the client's process id. Other
//!   sessions can test these locks, which is how `status` learns the holder's process id.

mod tls;

use std::time::Duration;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, DriverError, IoError, OptsBuilder, Row};

use super::{Connection, Dialect, LockInfo, LockName, SessionIdentity, Step, new_nonce};
use crate::backend::login::Login;
use crate::backend::url::{StoreUrl, host};
use crate::types::credentials::{Credentials, Provider};
use crate::types::error::{Error, ErrorKind, Result};
use crate::types::status::Holder;

/// The timeout of a blocking `GET_LOCK`. MariaDB cannot wait without a limit, and a year is the
/// longest that both servers accept.
const MAX_WAIT_SECS: u32 = 365 * 24 * 60 * 60;

/// How many bytes of a key's digest go into its lock's name.
const NAME_BYTES: usize = 30;

pub(crate) struct MySql {
    options: OptsBuilder,
    login: Login,
    tls: tls::Tls,
}

impl Dialect for MySql {
    type Connection = MySqlConnection;

    const STORE: &str = "MySQL";

    const HAS_SHARED_LOCKS: bool = false;

    /// This is short because the driver does not watch an idle socket. Only a statement can find
    /// out that the session has been killed.
    const KEEPALIVE: Duration = Duration::from_millis(100);

    fn from_url(
        store_url: &mut StoreUrl,
        provider: Option<Provider>,
        request_timeout: Duration,
    ) -> Result<Self> {
        if store_url.hosts.len() > 1 {
            return Err(Error::config("mysql:// takes one host"));
        }
        let credentials = store_url.credentials()?;
        let login = Login::new(store_url, credentials, provider, request_timeout)?;
        // The database does not affect the locks, which belong to the whole server.
        let database = store_url.trimmed_path()?;
        // This option is accepted and ignored, because every statement here is ASCII.
        store_url.take("charset");
        let options = OptsBuilder::default()
            .ip_or_hostname(host(&store_url.url)?)
            .tcp_port(store_url.url.port().unwrap_or(3306))
            .socket(store_url.take("socket"))
            .prefer_socket(false)
            .db_name(Some(database).filter(|name| !name.is_empty()));
        let tls = tls::from_url(store_url)?;
        Ok(Self {
            options,
            login,
            tls,
        })
    }

    fn lock_name(mut digest: [u8; 32]) -> LockName {
        digest[NAME_BYTES..].fill(0);
        digest
    }

    async fn connect(&self) -> Result<(MySqlConnection, SessionIdentity)> {
        let Credentials { user, password } = self.login.credentials().await?;
        let options = self.options.clone().user(user).pass(password);
        let with_tls = options.clone().ssl_opts(self.tls.options.clone());
        let connected = match Conn::new(with_tls).await {
            Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer))
                if self.tls.is_optional =>
            {
                Conn::new(options).await
            }
            connected => connected,
        };
        let (nonce, pid) = (new_nonce(), std::process::id());
        let connection = connected.map_err(store_error)?;
        let mut session = MySqlConnection { connection, nonce };
        // Fencing numbers come from the clock, which in local time can repeat an hour each year.
        session.query("SET time_zone = '+00:00'").await?;

        // Acquire the locks that identify this session and its process.
        let bits = (0..u32::BITS).filter(|bit| pid >> bit & 1 == 1);
        let bits =
            bits.map(|bit| format!(", GET_LOCK({}, 0)", pid_bit_name("CONNECTION_ID()", bit)));
        let setup = format!(
            "SELECT CONNECTION_ID(), GET_LOCK('dl1/{nonce}', 0){}",
            bits.collect::<String>()
        );
        let id = number_at(&session.query_row(&setup).await?, 0);
        // An empty batch checks that the server is writable and has kept those locks.
        session.run(&[]).await?;
        Ok((session, SessionIdentity { id, nonce }))
    }
}

pub(crate) struct MySqlConnection {
    connection: Conn,
    /// The session holds the lock `dl1/<nonce>` for its whole life.
    nonce: u64,
}

impl MySqlConnection {
    async fn query(&mut self, statement: &str) -> Result<Vec<Row>> {
        self.connection.query(statement).await.map_err(store_error)
    }

    async fn query_row(&mut self, statement: &str) -> Result<Row> {
        let no_row = || Error::unavailable("MySQL answered with no row");
        self.query(statement).await?.pop().ok_or_else(no_row)
    }

    /// The id of the session that holds a lock. `name` must already be quoted.
    async fn holder_id(&mut self, name: &str) -> Result<Option<u64>> {
        let row = self
            .query_row(&format!("SELECT IS_USED_LOCK({name})"))
            .await?;
        Ok(Some(number_at(&row, 0)).filter(|&id| id != 0))
    }
}

impl Connection for MySqlConnection {
    async fn run(&mut self, steps: &[Step]) -> Result<Vec<u64>> {
        // The three columns after the steps are the checks below.
        let columns = steps.iter().map(|step| column(step) + ", ");
        let statement = format!(
            "SELECT {}@@read_only, @@innodb_read_only, IS_USED_LOCK('dl1/{}') = CONNECTION_ID()",
            columns.collect::<String>(),
            self.nonce
        );
        let row = self.query_row(&statement).await?;
        // A replica grants named locks independently of its primary, and a primary can become a
        // replica at any time.
        if !is_off(&row, steps.len()) || !is_off(&row, steps.len() + 1) {
            return Err(Error::unavailable(
                "this MySQL server is read-only, so it may be a replica; locks need the primary",
            ));
        }
        if number_at(&row, steps.len() + 2) != 1 {
            return Err(Error::config(
                "the MySQL session does not keep its named locks, \
                 as behind a proxy that shares sessions, or before MySQL 5.7",
            ));
        }
        Ok((0..steps.len())
            .map(|index| number_at(&row, index))
            .collect())
    }

    async fn set_idle_timeout(&mut self, seconds: u64) -> Result<()> {
        let statement = format!("SET SESSION wait_timeout = {seconds}");
        self.query(&statement).await.map(drop)
    }

    async fn inspect(&mut self, name: LockName) -> Result<Option<LockInfo>> {
        let name = quoted_name(name);
        let Some(id) = self.holder_id(&name).await? else {
            return Ok(None);
        };
        // The third column puts the holder's process id together from the locks for its bits.
        let bits = (0..u32::BITS).map(|bit| {
            let name = pid_bit_name(&id.to_string(), bit);
            format!("(IS_USED_LOCK({name}) IS NOT NULL) << {bit}")
        });
        let statement = format!(
            "SELECT id, host, {} FROM information_schema.processlist \
             WHERE id = {id} OR (state = 'User lock' AND LOCATE({name}, info) > 0)",
            bits.collect::<Vec<_>>().join(" | ")
        );
        let rows = self.query(&statement).await?;
        let (held, waiting): (Vec<_>, Vec<_>) =
            rows.iter().partition(|row| number_at(row, 0) == id);
        Ok(Some(LockInfo {
            holders: Vec::from_iter(held.first().and_then(|row| parse_holder(row))),
            waiters: waiting.iter().map(|row| number_at(row, 0)).collect(),
        }))
    }

    async fn terminate(&mut self, other: SessionIdentity) -> Result<()> {
        match self.holder_id(&format!("'dl1/{}'", other.nonce)).await? {
            Some(id) => self.query(&format!("KILL {id}")).await.map(drop),
            None => Ok(()),
        }
    }

    async fn closed(&mut self) {
        std::future::pending().await
    }
}

fn quoted_name(name: LockName) -> String {
    format!("'dl1:{}'", hex::encode(&name[..NAME_BYTES]))
}

/// The SQL expression for the name of the lock that stands for one bit of a session's process id.
fn pid_bit_name(session_id: &str, bit: u32) -> String {
    format!("CONCAT('dl1/', {session_id}, '/{bit}')")
}

/// The SQL expression that performs `step`.
fn column(step: &Step) -> String {
    match *step {
        Step::Try(lock) => format!("GET_LOCK({}, 0)", quoted_name(lock.name)),
        Step::Wait(lock) => format!("GET_LOCK({}, {MAX_WAIT_SECS})", quoted_name(lock.name)),
        Step::Unlock(lock) => format!("RELEASE_LOCK({})", quoted_name(lock.name)),
        // MySQL has no shared locks, so these steps are never planned.
        Step::JoinShared(..) | Step::LeaveShared(..) => "0".to_owned(),
        Step::ReadClock => "CAST(UNIX_TIMESTAMP(NOW(6)) * 1000000 AS UNSIGNED)".to_owned(),
    }
}

/// Returns 0 for a column that is missing, `NULL` or not a number.
fn number_at(row: &Row, index: usize) -> u64 {
    row.get_opt(index).and_then(Result::ok).unwrap_or(0)
}

/// Whether a server variable such as `read_only` is off. It is usually 0 or 1. From MariaDB 12,
/// `read_only` is an enum whose names all equal 0 in SQL, so the text is compared here instead.
fn is_off(row: &Row, index: usize) -> bool {
    let value: Option<String> = row.get_opt(index).and_then(Result::ok);
    matches!(value.as_deref(), Some("0" | "OFF" | "FALSE"))
}

/// Reads the holder from a row of `inspect`: the session's id, its `host:port` and its process id.
fn parse_holder(row: &Row) -> Option<Holder> {
    let address: String = row.get_opt(1)?.ok()?;
    let host = address.rsplit_once(':').map_or(&*address, |(host, _)| host);
    Some(Holder {
        host: host.to_owned(),
        pid: u32::try_from(number_at(row, 2))
            .ok()
            .filter(|&pid| pid != 0)?,
    })
}

/// Reports a driver's error as `Config` if a retry cannot help, and as `Unavailable` otherwise.
fn store_error(error: mysql_async::Error) -> Error {
    use mysql_async::Error::{Driver, Io, Server};
    let is_config = match &error {
        // SQLSTATE classes 28 and 42 cover a failed login, a missing privilege, an unknown database
        // and a server without named locks.
        Server(server_error) => {
            ["28", "42"].iter().any(|class| server_error.state.starts_with(class))
                && ![1203, 1226].contains(&server_error.code) // too many connections for this user
                || [1130, 3159].contains(&server_error.code) // host refused, or TLS required
        }
        // rustls reports a failed handshake as `InvalidData`.
        Io(IoError::Io(cause)) => cause.kind() == std::io::ErrorKind::InvalidData,
        Io(_) | Driver(DriverError::NoClientSslFlagFromServer) => true,
        _ => false,
    };
    let kind = match is_config {
        true => ErrorKind::Config,
        false => ErrorKind::Unavailable,
    };
    Error::new(kind, "MySQL").with_source(error)
}
