//! The statements for named locks (`GET_LOCK`). A session uses three kinds of name.
//!
//! - `dl1:<60 hex digits of the digest>` is the lock on a key. It fits MySQL's limit of 64
//!   characters, and it means the same whether or not the server compares names by case.
//! - `dl1/<nonce>` is held for the session's whole life. Every batch checks that its session holds
//!   this lock, and `terminate` finds the session by it.
//! - `dl1/<connection id>/<bit>` is held for each bit that is set in the client's process id. Other
//!   sessions can test these locks, which is how `status` learns the holder's process id.

use super::protocol::{Client, Row};
use super::variables::check_writable;
use crate::backend::sql::dialect::{
    Connection, LockInfo, LockName, LockUsage, SessionIdentity, Step, new_nonce,
};
use crate::types::error::{Error, Result};
use crate::types::status::Holder;

/// The timeout of a blocking `GET_LOCK`. MariaDB cannot wait without a limit, and a year is the
/// longest that both servers accept.
const MAX_WAIT_SECS: u32 = 365 * 24 * 60 * 60;

/// How many bytes of a key's digest go into its lock's name.
pub(super) const NAME_BYTES: usize = 30;

/// The most locks of one session. MariaDB takes longer over each `GET_LOCK` the more locks its session
/// has, and at about 20,000 a burst of acquires times out. Other sessions are not slowed.
const MAX_LOCKS: usize = 16_000;

pub(crate) struct MySqlConnection {
    client: Client,
    /// The session holds the lock `dl1/<nonce>` for its whole life.
    nonce: u64,
}

impl MySqlConnection {
    /// Sets up the session of `client`, and checks that it can hold locks safely.
    pub(super) async fn start(client: Client) -> Result<(Self, SessionIdentity)> {
        let (nonce, pid) = (new_nonce(), std::process::id());
        let mut session = Self { client, nonce };
        // Fencing numbers come from the clock, which in local time can repeat an hour each year.
        session.client.query("SET time_zone = '+00:00'").await?;

        // Acquire the locks that identify this session and its process.
        let bits = (0..u32::BITS).filter(|bit| pid >> bit & 1 == 1);
        let bits =
            bits.map(|bit| format!(", GET_LOCK({}, 0)", pid_bit_name("CONNECTION_ID()", bit)));
        let setup = format!(
            "SELECT CONNECTION_ID(), GET_LOCK('dl1/{nonce}', 0){}",
            bits.collect::<String>()
        );
        let id = session.client.query_row(&setup).await?.number(0);
        // An empty batch checks that the server is writable and has kept those locks.
        session.run(&[]).await?;
        Ok((session, SessionIdentity { id, nonce }))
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
        let row = self.client.query_row(&statement).await?;
        // A replica grants named locks independently of its primary, and a primary can become a
        // replica at any time.
        check_writable(row.text(steps.len()), row.text(steps.len() + 1))?;
        if row.number(steps.len() + 2) != 1 {
            return Err(Error::config(
                "the MySQL session does not keep its named locks, \
                 as behind a proxy that shares sessions, or before MySQL 5.7",
            ));
        }
        Ok((0..steps.len()).map(|index| row.number(index)).collect())
    }

    async fn lock_usage(&mut self, held: usize) -> LockUsage {
        LockUsage {
            limit: MAX_LOCKS,
            used: held,
        }
    }

    async fn set_idle_timeout(&mut self, seconds: u64) -> Result<()> {
        let statement = format!("SET SESSION wait_timeout = {seconds}");
        self.client.query(&statement).await.map(drop)
    }

    async fn inspect(&mut self, name: LockName) -> Result<Option<LockInfo>> {
        let name = quoted_name(name);
        let holder = format!("SELECT IS_USED_LOCK({name})");
        let id = self.client.query_row(&holder).await?.number(0);
        if id == 0 {
            return Ok(None);
        }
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
        let rows = self.client.query(&statement).await?.rows;
        let (held, waiting): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.number(0) == id);
        Ok(Some(LockInfo {
            holders: Vec::from_iter(held.first().and_then(|row| parse_holder(row))),
            waiters: waiting.iter().map(|row| row.number(0)).collect(),
        }))
    }

    async fn terminate(&mut self, other: SessionIdentity) -> Result<()> {
        // An id that was looked up first could be another client's by the time a `KILL` arrives, if a
        // proxy reuses sessions.
        let statement = format!("KILL IS_USED_LOCK('dl1/{}')", other.nonce);
        self.client.query(&statement).await.map(drop)
    }

    async fn closed(&mut self) {
        self.client.closed().await;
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

/// Reads the holder from a row of `inspect`: the session's id, its `host:port` and its process id.
fn parse_holder(row: &Row) -> Option<Holder> {
    let address = row.text(1)?;
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
    Some(Holder {
        host: host.to_owned(),
        pid: u32::try_from(row.number(2)).ok().filter(|&pid| pid != 0)?,
    })
}
