//! MySQL and MariaDB: named locks. A name is `dl1:` and 60 hex digits of the key's digest, which
//! fits MySQL's 64 characters, and means the same whether or not the server minds case.

mod tls;

use std::time::Duration;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, DriverError, IoError, OptsBuilder, Row};

use super::{Connection, Dialect, Identity, Name, Sighting, Step, new_proof};
use crate::backend::url::{StoreUrl, decode, host};
use crate::types::error::{Error, ErrorKind, Result};
use crate::types::status::Holder;

/// MariaDB has no wait without end. A year is the longest that both accept.
const LONGEST_WAIT: u32 = 365 * 24 * 60 * 60;

pub(crate) struct MySql {
    options: OptsBuilder,
    tls: tls::Tls,
}

impl Dialect for MySql {
    type Connection = Session;

    const STORE: &str = "MySQL";
    const HAS_SHARED: bool = false;
    /// The driver does not watch an idle socket, so only a statement finds a session killed.
    const PULSE: Duration = Duration::from_millis(100);

    fn of(store_url: &mut StoreUrl) -> Result<Self> {
        if store_url.hosts.len() > 1 {
            return Err(Error::config("mysql:// takes one host"));
        }
        let (user, password) = store_url.login()?;
        let database = decode(store_url.url.path().trim_matches('/'))?;
        // Named locks belong to the whole server, and a statement here has only ASCII.
        store_url.take("charset");
        let options = OptsBuilder::default()
            .ip_or_hostname(host(&store_url.url)?)
            .tcp_port(store_url.url.port().unwrap_or(3306))
            .socket(store_url.take("socket"))
            .prefer_socket(false)
            .user(user)
            .pass(password)
            .db_name(Some(database).filter(|name| !name.is_empty()));
        let tls = tls::of(store_url)?;
        Ok(Self { options, tls })
    }

    fn name(mut digest: [u8; 32]) -> Name {
        digest[30..].fill(0);
        digest
    }

    async fn connect(&self) -> Result<(Session, Identity)> {
        let secured = self.options.clone().ssl_opts(self.tls.options.clone());
        let connected = match Conn::new(secured).await {
            Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer))
                if self.tls.is_optional =>
            {
                Conn::new(self.options.clone()).await
            }
            connected => connected,
        };
        let (proof, pid) = (new_proof(), std::process::id());
        let connection = connected.map_err(failed)?;
        let mut session = Session { connection, proof };
        // In local time, the clock would repeat an hour each year.
        session.query("SET time_zone = '+00:00'").await?;

        // Others can see nothing of a session but its locks, so it spells its process id in them.
        let bits = (0..u32::BITS).filter(|bit| pid >> bit & 1 == 1);
        let bits = bits.map(|bit| format!(", GET_LOCK({}, 0)", bit_name("CONNECTION_ID()", bit)));
        let setup = format!(
            "SELECT CONNECTION_ID(), GET_LOCK('dl1/{proof}', 0){}",
            bits.collect::<String>()
        );
        let id = number(&session.row(&setup).await?, 0);
        session.run(&[]).await?;
        Ok((session, Identity { id, proof }))
    }
}

pub(crate) struct Session {
    connection: Conn,
    /// Names a lock that it holds for all its life.
    proof: u64,
}

impl Session {
    async fn query(&mut self, statement: &str) -> Result<Vec<Row>> {
        self.connection.query(statement).await.map_err(failed)
    }

    async fn row(&mut self, statement: &str) -> Result<Row> {
        let no_row = || Error::unavailable("MySQL answered with no row");
        self.query(statement).await?.pop().ok_or_else(no_row)
    }

    /// The id of the session that has the named lock.
    async fn user_of(&mut self, name: &str) -> Result<Option<u64>> {
        let row = self.row(&format!("SELECT IS_USED_LOCK({name})")).await?;
        Ok(Some(number(&row, 0)).filter(|&id| id != 0))
    }
}

impl Connection for Session {
    async fn run(&mut self, steps: &[Step]) -> Result<Vec<u64>> {
        let columns = steps.iter().map(|step| column(step) + ", ");
        let statement = format!(
            "SELECT {}@@read_only, @@innodb_read_only, IS_USED_LOCK('dl1/{}') = CONNECTION_ID()",
            columns.collect::<String>(),
            self.proof
        );
        let row = self.row(&statement).await?;
        // A replica grants named locks of its own, and a primary can become one at any time.
        if !is_off(&row, steps.len()) || !is_off(&row, steps.len() + 1) {
            return Err(Error::unavailable(
                "this MySQL server is read-only, so it may be a replica; locks need the primary",
            ));
        }
        if number(&row, steps.len() + 2) != 1 {
            return Err(Error::config(
                "the MySQL session does not keep its named locks, \
                 as behind a proxy that shares sessions, or before MySQL 5.7",
            ));
        }
        Ok((0..steps.len()).map(|index| number(&row, index)).collect())
    }

    async fn set_timeout(&mut self, seconds: u64) -> Result<()> {
        let statement = format!("SET SESSION wait_timeout = {seconds}");
        self.query(&statement).await.map(drop)
    }

    async fn inspect(&mut self, name: Name) -> Result<Option<Sighting>> {
        let name = quoted(name);
        let Some(id) = self.user_of(&name).await? else {
            return Ok(None);
        };
        let bits = (0..u32::BITS).map(|bit| {
            let name = bit_name(&id.to_string(), bit);
            format!("(IS_USED_LOCK({name}) IS NOT NULL) << {bit}")
        });
        let statement = format!(
            "SELECT id, host, {} FROM information_schema.processlist \
             WHERE id = {id} OR (state = 'User lock' AND LOCATE({name}, info) > 0)",
            bits.collect::<Vec<_>>().join(" | ")
        );
        let rows = self.query(&statement).await?;
        let (held, waiting): (Vec<_>, Vec<_>) = rows.iter().partition(|row| number(row, 0) == id);
        Ok(Some(Sighting {
            holder: held.first().and_then(|row| holder(row)),
            waiters: waiting.iter().map(|row| number(row, 0)).collect(),
        }))
    }

    async fn end(&mut self, other: Identity) -> Result<()> {
        match self.user_of(&format!("'dl1/{}'", other.proof)).await? {
            Some(id) => self.query(&format!("KILL {id}")).await.map(drop),
            None => Ok(()),
        }
    }

    async fn closed(&mut self) {
        std::future::pending().await
    }
}

fn quoted(name: Name) -> String {
    format!("'dl1:{}'", hex::encode(&name[..30]))
}

fn bit_name(session: &str, bit: u32) -> String {
    format!("CONCAT('dl1/', {session}, '/{bit}')")
}

fn column(step: &Step) -> String {
    match *step {
        Step::Try(lock) => format!("GET_LOCK({}, 0)", quoted(lock.name)),
        Step::Wait(lock) => format!("GET_LOCK({}, {LONGEST_WAIT})", quoted(lock.name)),
        Step::Unlock(lock) => format!("RELEASE_LOCK({})", quoted(lock.name)),
        // There are no shared locks to join.
        Step::Join(_) => "0".to_owned(),
        Step::Clock => "CAST(UNIX_TIMESTAMP(NOW(6)) * 1000000 AS UNSIGNED)".to_owned(),
    }
}

fn number(row: &Row, index: usize) -> u64 {
    row.get_opt(index).and_then(Result::ok).unwrap_or(0)
}

/// From MariaDB 12, `read_only` is an enum, whose every name equals 0 in SQL. Elsewhere it is 0 or 1.
fn is_off(row: &Row, index: usize) -> bool {
    let value: Option<String> = row.get_opt(index).and_then(Result::ok);
    matches!(value.as_deref(), Some("0" | "OFF" | "FALSE"))
}

fn holder(row: &Row) -> Option<Holder> {
    let store_url: String = row.get_opt(1)?.ok()?;
    let host = store_url
        .rsplit_once(':')
        .map_or(&*store_url, |(host, _)| host);
    Some(Holder {
        host: host.to_owned(),
        pid: u32::try_from(number(row, 2)).ok().filter(|&pid| pid != 0)?,
    })
}

fn failed(error: mysql_async::Error) -> Error {
    use mysql_async::Error::{Driver, Io, Server};
    let is_config = match &error {
        // A login, a right, a database that is not there, or a server without named locks.
        Server(refusal) => {
            ["28", "42"].iter().any(|class| refusal.state.starts_with(class))
                && ![1203, 1226].contains(&refusal.code) // too many connections for this user
                || [1130, 3159].contains(&refusal.code) // this host, or no TLS, is not allowed
        }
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
