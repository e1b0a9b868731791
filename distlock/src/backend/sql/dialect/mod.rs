//! What differs between the SQL stores. Only digests and numbers go into a statement, never text.

#[cfg(feature = "mysql")]
pub(crate) mod mysql;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;

use std::time::Duration;

use crate::backend::url::StoreUrl;
use crate::types::error::Result;
use crate::types::status::Holder;

/// As much of a key's digest as the server can take, padded with zeros.
pub(crate) type Name = [u8; 32];

#[derive(Clone, Copy)]
pub(crate) struct Lock {
    pub(crate) name: Name,
    pub(crate) shared: bool,
}

/// One column of a `SELECT`. All but `Clock` answer 1 for success.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    Try(Lock),
    /// Blocks until the lock is granted.
    Wait(Lock),
    /// Asks whether nobody waits for a shared lock that this session has.
    Join(Lock),
    Unlock(Lock),
    /// The server's clock, in microseconds.
    Clock,
}

impl Step {
    /// What leaves the session without the step's lock, whether or not the step ran.
    pub(crate) fn undo(&self) -> Option<Self> {
        match *self {
            Self::Try(lock) | Self::Wait(lock) | Self::Unlock(lock) => Some(Self::Unlock(lock)),
            Self::Join(_) | Self::Clock => None,
        }
    }
}

/// A session on the server.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub(crate) id: u64,
    /// Tells it from a later session with the same `id`, as after a restart.
    pub(crate) proof: u64,
}

/// What the server shows of a lock that is held.
pub(crate) struct Sighting {
    pub(crate) holder: Option<Holder>,
    /// The ids of the sessions that wait.
    pub(crate) waiters: Vec<u64>,
}

pub(crate) trait Dialect: Sized + Send + Sync + 'static {
    type Connection: Connection;

    const STORE: &str;
    const HAS_SHARED: bool;
    /// The longest that a session with locks goes without a statement.
    const PULSE: Duration;

    /// Takes the options that it knows.
    fn of(store_url: &mut StoreUrl) -> Result<Self>;

    fn name(digest: [u8; 32]) -> Name;

    fn connect(&self) -> impl Future<Output = Result<(Self::Connection, Identity)>> + Send;
}

/// Dropping it closes the socket.
pub(crate) trait Connection: Send + 'static {
    /// Runs the steps in order, and answers with a number for each. With none it is a ping.
    fn run(&mut self, steps: &[Step]) -> impl Future<Output = Result<Vec<u64>>> + Send;

    /// Has the server end the session once it has been idle for this long.
    fn set_timeout(&mut self, seconds: u64) -> impl Future<Output = Result<()>> + Send;

    fn inspect(&mut self, name: Name) -> impl Future<Output = Result<Option<Sighting>>> + Send;

    /// Ends another session of ours, if it is still there.
    fn end(&mut self, other: Identity) -> impl Future<Output = Result<()>> + Send;

    /// Resolves when the server has closed an idle connection, if the driver can tell.
    fn closed(&mut self) -> impl Future<Output = ()> + Send;
}

pub(crate) fn new_proof() -> u64 {
    uuid::Uuid::new_v4().as_u64_pair().1
}
