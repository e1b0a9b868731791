//! What `Locker::status` and `Locker::list` report.

use std::fmt;
use std::sync::LazyLock;
use std::time::Duration;

/// A snapshot of a lock that is held.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
/// # let locker = distlock::Locker::connect("memory://").await?;
/// let _held = locker.lock("report").await?;
/// let status = locker.status("report").await?.expect("it is held");
/// assert_eq!((status.key.as_str(), status.waiters), ("report", 0));
/// assert_eq!((status.holders.len(), status.is_released), (1, false));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The key, without the prefix.
    pub key: String,
    /// The holder, or one of them if there are several. It is `None` if the store does not tell,
    /// such as for a lock that another library took.
    pub holder: Option<Holder>,
    /// Every reader or permit holder, or the one holder of an exclusive lock, in no particular
    /// order. It has one entry for each hold, so a process that has two permits appears twice. A
    /// hold that is kept only for `min_hold` still has its entry.
    ///
    /// It includes [`holder`](Self::holder) if that is `Some`, and leaves out a holder that the
    /// store cannot name. On PostgreSQL and `file://`, it may lack readers that use distlock 0.1.0.
    pub holders: Vec<Holder>,
    /// Whether the body has ended, and the key is kept only for `min_hold`. With several holders,
    /// it is true only if all of them have ended.
    ///
    /// Redis cannot tell that a holder was killed, so there it stays false until that key expires.
    pub is_released: bool,
    /// How long ago it was granted, if the store tells.
    pub held_for: Option<Duration>,
    /// How long until it expires unless it is renewed. `None` where locks do not expire.
    pub time_left: Option<Duration>,
    /// How many wait for it: each waiting task of this `Locker`, and each other process in the
    /// store's queue.
    pub waiters: usize,
}

/// The process that holds a lock.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
/// # let locker = distlock::Locker::connect("memory://").await?;
/// let _held = locker.lock("report").await?;
/// let holder = locker.status("report").await?.and_then(|status| status.holder);
/// assert_eq!(holder.map(|holder| holder.pid), Some(std::process::id()));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// The name of its host.
    pub host: String,
    /// Its process id on that host.
    pub pid: u32,
}

impl Holder {
    pub(crate) fn this_process() -> &'static Self {
        static THIS: LazyLock<Holder> = LazyLock::new(|| Holder {
            host: gethostname::gethostname().to_string_lossy().into_owned(),
            pid: std::process::id(),
        });
        &THIS
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.host.escape_debug(), self.pid)
    }
}
