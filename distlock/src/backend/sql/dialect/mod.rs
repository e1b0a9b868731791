//! What differs between the SQL servers: their URL options, their statements and their errors.
//!
//! This file has what session locks need from a server, and `table/` has what the lease table needs. A
//! statement for session locks contains only digests and numbers, so nothing is escaped.

#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
mod separators;
pub(super) mod table;

use std::time::{Duration, Instant};

#[cfg(feature = "mysql")]
pub(super) use self::mysql::MySql;
#[cfg(feature = "postgres")]
pub(super) use self::postgres::Postgres;
use crate::backend::url::StoreUrl;
use crate::runtime::timeout::sleep;
use crate::types::credentials::Provider;
use crate::types::diagnostic::Diagnostic;
use crate::types::error::{Error, Result};
use crate::types::status::Holder;

/// As much of a key's digest as the server can use, padded with zeros. Two keys therefore have
/// equal names here exactly when they are the same lock on the server.
pub(super) type LockName = [u8; 32];

/// A lock as the server sees it.
#[derive(Clone, Copy)]
pub(super) struct ServerLock {
    pub(super) name: LockName,
    pub(super) is_shared: bool,
}

/// A change to the number of extra readers that a session shows for a shared lock.
///
/// The server lists a session once, however many claims share its lock. So for `status`, the session
/// also holds one lock for each bit that is set in the Gray code of the number of claims beyond the
/// first. In that code, one claim more or less changes only one bit, so another session never sees a
/// number that is half changed.
#[derive(Clone, Copy)]
pub(super) struct ExtraReaders {
    /// The bits before the change.
    pub(super) from: u32,
    /// The bits after it.
    pub(super) to: u32,
}

impl ExtraReaders {
    /// How many bits there are. A higher number is shown as the highest that fits.
    pub(super) const BITS: u32 = 20;

    /// The change from the bits `from` to those of `count`.
    pub(super) fn new(from: u32, count: usize) -> Self {
        let count = count.min((1 << Self::BITS) - 1) as u32;
        Self {
            from,
            to: count ^ (count >> 1),
        }
    }

    /// The number that `bits` stand for.
    #[cfg(feature = "postgres")]
    pub(super) fn count(bits: usize) -> usize {
        (0..Self::BITS).fold(0, |count, shift| count ^ (bits >> shift))
    }

    /// The change that unlocks every bit that this one locks or unlocks.
    pub(super) fn cleanup(self) -> Self {
        Self {
            from: self.from | self.to,
            to: self.from & self.to,
        }
    }
}

/// One column of a `SELECT`. Each step except `ReadClock` gives 1 if it succeeds.
#[derive(Clone, Copy)]
pub(super) enum Step {
    /// Acquires the lock if that is possible at once.
    Try(ServerLock),
    /// Blocks until the lock is granted.
    Wait(ServerLock),
    /// Checks that one more claim may use a shared lock that this session already holds. It fails
    /// if any session waits for the lock, so that new shared holders cannot starve that waiter.
    /// It makes the change only if it succeeds.
    JoinShared(ServerLock, ExtraReaders),
    /// Makes the change for a claim that leaves a shared lock, which the session goes on holding.
    LeaveShared(ServerLock, ExtraReaders),
    Unlock(ServerLock),
    /// Gives the server's time, in microseconds since 1970.
    ReadClock,
}

impl Step {
    /// The step to run if this one's statement has failed. It leaves the session without the locks
    /// that this step acquires or frees, whether or not it ran.
    pub(super) fn cleanup(&self) -> Self {
        match *self {
            Self::Try(lock) | Self::Wait(lock) | Self::Unlock(lock) => Self::Unlock(lock),
            Self::JoinShared(lock, change) | Self::LeaveShared(lock, change) => {
                Self::LeaveShared(lock, change.cleanup())
            }
            Self::ReadClock => Self::ReadClock,
        }
    }
}

/// Identifies a session on the server.
#[derive(Clone, Copy)]
pub(super) struct SessionIdentity {
    /// The server's id for the session. The server may use it again, for example after a restart.
    pub(super) id: u64,
    /// Names a lock that the session holds for as long as it is ours, which tells it from a later one
    /// with the same `id`.
    nonce: u64,
}

/// What the server shows about a lock that is held.
pub(super) struct LockInfo {
    /// One entry for each hold whose process the server can name.
    pub(super) holders: Vec<Holder>,
    /// The ids of the sessions that wait for it.
    pub(super) waiters: Vec<u64>,
}

/// How many session locks may be held, and how many are.
#[derive(Clone, Copy)]
pub(super) struct LockUsage {
    pub(super) limit: usize,
    /// The locks that count against the limit, including those of the session that asks.
    pub(super) used: usize,
}

/// The remedy in the error for an acquire that finds no room for its lock.
const USE_A_TABLE_FOR_MORE: &str =
    "to hold more, keep the locks in a lease table, with the URL option table=name";

/// One kind of SQL server, with the settings that are needed to connect to it.
pub(super) trait Dialect: Sized + Send + Sync + 'static {
    type Connection: Connection;

    /// The server's name in error messages.
    const STORE: &str;

    const HAS_SHARED_LOCKS: bool;

    /// The longest pause between two statements of a session that holds locks.
    const KEEPALIVE: Duration;

    /// Reads the settings from the URL, and takes the options that it knows.
    fn from_url(
        store_url: &mut StoreUrl,
        provider: Option<Provider>,
        request_timeout: Duration,
    ) -> Result<Self>;

    fn lock_name(digest: [u8; 32]) -> LockName;

    /// The error for an acquire that would exceed the `limit` of a [`LockUsage`]. It is not transient.
    fn lock_limit_error(limit: usize) -> Error;

    /// Opens a session, and checks that it can hold locks safely.
    fn connect(&self) -> impl Future<Output = Result<(Self::Connection, SessionIdentity)>> + Send;

    /// The time until which connecting may go on, even if the request timeout has passed.
    fn extended_deadline(&self) -> Option<Instant> {
        None
    }

    /// Opens a connection of its own, and reports what matters to locks there. It also works on a server
    /// that `connect` refuses, such as a replica. It must apply its own timeout.
    fn diagnose(&self) -> impl Future<Output = Result<Vec<Diagnostic>>> + Send;
}

/// Applies the request timeout to `work`, which includes opening a connection.
pub(super) async fn with_connect_timeout<D: Dialect, T>(
    dialect: &D,
    request_timeout: Duration,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let time_is_up = async {
        sleep(request_timeout).await;
        if let Some(deadline) = dialect.extended_deadline() {
            sleep(deadline.saturating_duration_since(Instant::now())).await;
        }
    };
    tokio::select! {
        biased;
        result = work => result,
        () = time_is_up => Err(Error::timed_out(D::STORE, request_timeout)),
    }
}

/// The connection of one session. Dropping it closes the socket.
pub(super) trait Connection: Send + 'static {
    /// Runs the steps in order in one statement, and returns a number for each. With no steps it is
    /// a ping. It fails if the statement reached another server session, as it can behind a proxy.
    fn run(&mut self, steps: &[Step]) -> impl Future<Output = Result<Vec<u64>>> + Send;

    /// The usage for a session that has `held` locks for its claims. If the server does not tell, only
    /// those are counted.
    fn lock_usage(&mut self, held: usize) -> impl Future<Output = LockUsage> + Send;

    /// Makes the server end this session once it has been idle for this long.
    fn set_idle_timeout(&mut self, seconds: u64) -> impl Future<Output = Result<()>> + Send;

    /// Who holds the lock and who waits for it, or `None` if it is free.
    fn inspect(&mut self, name: LockName) -> impl Future<Output = Result<Option<LockInfo>>> + Send;

    /// Ends another session of ours. If that is no longer ours, it ends nothing, and may fail.
    fn terminate(&mut self, other: SessionIdentity) -> impl Future<Output = Result<()>> + Send;

    /// Resolves when the server closes the connection between statements. If the driver cannot
    /// detect that, it never resolves.
    fn closed(&mut self) -> impl Future<Output = ()> + Send;
}

/// A random number with which a session marks itself on the server.
fn new_nonce() -> u64 {
    uuid::Uuid::new_v4().as_u64_pair().1
}
