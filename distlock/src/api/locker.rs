//! The entry point of the library.

use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use super::{LockRequest, LockerBuilder};
use crate::process::LockerState;
use crate::runtime::wakers::isolated;
use crate::types::diagnostic::Diagnostic;
use crate::types::error::{Error, Result};
use crate::types::key;
use crate::types::status::Status;

/// A connection to the store that holds the locks. Clones are cheap, and share everything.
///
/// | URL | store |
/// | --- | --- |
/// | `redis://host:6379/0`, `valkey://…`, `redis+unix:///path` | one Redis or Valkey server |
/// | `redis+sentinel://h1,h2/name`, `redis+cluster://h1,h2` | with the features `sentinel`, `cluster` |
/// | `redlock://h1,h2,h3` | a majority of independent servers |
/// | `rediss://…`, `rediss+cluster://…` and so on | the same over TLS, with the feature `tls` |
/// | `mysql://user:password@host` | MySQL or MariaDB, with the feature `mysql` |
/// | `postgres://user:password@host/db` | PostgreSQL, with the feature `postgres` |
/// | `mysql://…/db?table=locks`, `postgres://…?table=locks` | the same, with leases in a table in place of session locks |
/// | `zookeeper://h1,h2/root` | ZooKeeper, with the feature `zookeeper` |
/// | `etcd://h1,h2`, `etcds://h1,h2` | etcd, with the feature `etcd` |
/// | `file:///dir` | the processes of one host |
/// | `memory://` | this `Locker` and its clones, for tests; follows `tokio::time::pause` |
///
/// Every URL takes `?prefix=`, which is put before every key. The default is `lock:`.
///
/// A `Locker` works from any tokio runtime that has I/O and time enabled. It goes on working after
/// the runtime that created it has shut down. Its blocking calls need no runtime.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
/// let locker = distlock::Locker::connect("memory://").await?;
/// let sold = locker.lock("coupon:7").run(|_lease| async { true }).await?;
/// assert!(sold);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Locker(pub(super) Arc<LockerState>);

impl Locker {
    /// Connects with the default settings.
    ///
    /// ```
    /// # #[tokio::main] async fn main() {
    /// let error = distlock::Locker::connect("memory://?prefx=app:").await.unwrap_err();
    /// assert!(error.to_string().contains("prefx"));
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// `Config` for a wrong URL or wrong credentials, `Unavailable` if the store does not answer.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, Error> {
        Self::builder(url).connect().await
    }

    /// Returns a builder, with which the default settings can be changed.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// let locker = distlock::Locker::builder("memory://").prefix("shop:").connect().await?;
    /// # assert!(locker.lock("a").await?.is_held());
    /// # Ok(()) }
    /// ```
    pub fn builder(url: impl AsRef<str>) -> LockerBuilder {
        LockerBuilder::new(url.as_ref())
    }

    /// A request for the lock on `key`, which is any text of 1 to 4,096 bytes.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let guard = locker.lock(format!("order:{}", 7)).await?;
    /// assert_eq!(guard.key(), "order:7");
    /// # Ok(()) }
    /// ```
    pub fn lock(&self, key: impl AsRef<str>) -> LockRequest {
        LockRequest::new(&self.0, key::parse(key.as_ref()).map(|key| [key].into()))
    }

    /// A request for the locks on up to 10,000 keys. It gets all of them within one `wait`, or none.
    /// Two such requests cannot deadlock, whatever the order of their keys. A repeated key counts
    /// once. If one key is lost, the whole lease is lost.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let _both = locker.lock_all(["acct:2", "acct:1"]).await?;
    /// assert!(locker.status("acct:1").await?.is_some());
    /// # Ok(()) }
    /// ```
    pub fn lock_all(&self, keys: impl IntoIterator<Item: AsRef<str>>) -> LockRequest {
        LockRequest::new(&self.0, key::parse_all(keys))
    }

    /// Who holds `key` now, or `None` if it is free.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// assert_eq!(locker.status("coupon:7").await?, None);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `Invalid` for an empty or oversized key, `Unavailable` if the store does not answer.
    pub async fn status(&self, key: impl AsRef<str>) -> Result<Option<Status>, Error> {
        let key = key::parse(key.as_ref())?;
        isolated(pin!(self.0.end_kept_turn(&key))).await;
        let status = isolated(self.0.with_timeout(self.0.backend.status(&key))).await;
        let status = status.map_err(|error| error.for_key(&key))?;
        Ok(status.map(|status| self.with_local_waiters(status)))
    }

    /// The held locks whose keys begin with `start`, in the order of their keys. `start` is plain
    /// text, not a pattern. On Redis this scans every key of every shard, so it is for operators.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let _held = locker.lock_all(["coupon:7", "coupon:8", "report"]).await?;
    /// assert_eq!(locker.list("coupon:").await?.len(), 2);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `Unsupported` on MySQL and PostgreSQL without `table=`, `Unavailable` if the store does not answer.
    pub async fn list(&self, start: impl AsRef<str>) -> Result<Vec<Status>, Error> {
        let start = start.as_ref();
        if !start.is_empty() {
            key::parse(start)?;
        }
        let mut held = isolated(self.0.backend.list(start)).await?;
        held.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        let held = held.into_iter();
        Ok(held.map(|status| self.with_local_waiters(status)).collect())
    }

    /// Takes `key` from its holders, so that the next waiter gets it. It returns the status from just
    /// before, or `None` if the key was free.
    ///
    /// A holder that is still alive gets `Lost` at its next renewal, within a third of its
    /// `ttl`. **Until then there are two holders.**
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let stuck = locker.lock("report").await?;
    /// assert!(locker.force_release("report").await?.is_some());
    /// stuck.lost().await;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`list`](Self::list), and `Invalid` for a Redis key that may be data and not a lock.
    /// After `Unavailable`, the key may or may not have been released. Check its `status` before you
    /// call this again, or you may take the key from its next holder.
    pub async fn force_release(&self, key: impl AsRef<str>) -> Result<Option<Status>, Error> {
        let key = key::parse(key.as_ref())?;
        isolated(pin!(self.0.end_kept_turn(&key))).await;
        let previous = isolated(self.0.with_timeout(self.0.backend.force_release(&key))).await;
        let previous = previous.map_err(|error| error.for_key(&key))?;
        Ok(previous.map(|status| self.with_local_waiters(status)))
    }

    pub(super) async fn diagnose(&self) -> Result<Vec<Diagnostic>> {
        isolated(self.0.backend.diagnose()).await
    }

    #[cfg(test)]
    pub(crate) fn is_idle(&self) -> bool {
        self.0.is_idle()
    }

    fn with_local_waiters(&self, mut status: Status) -> Status {
        status.waiters += self.0.waiter_count(&status.key);
        status
    }

    /// Stops a service without leaving a key behind. It refuses new calls, lets the running bodies
    /// finish, and waits for their releases. It returns how many keys are still held, or still being
    /// released, after `limit`.
    ///
    /// New calls, and those that are still waiting, fail with `Unavailable`. A call inside a running
    /// body is not refused, so that the body can finish. Detached and blocking bodies count as
    /// running, and so does a [`Guard`](crate::Guard) until it is dropped. No body is cancelled.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let guard = locker.lock("job").await?;
    /// assert_eq!(locker.drain(Duration::from_millis(10)).await, 1);
    /// drop(guard);
    /// assert_eq!(locker.drain(Duration::from_secs(25)).await, 0);
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped after its first poll, the `Locker` goes on refusing new calls.
    pub async fn drain(&self, limit: Duration) -> usize {
        isolated(pin!(self.0.drain(limit))).await
    }

    /// Refuses new locks, and waits for the releases that are under way. Calls that already hold
    /// a lock or wait for one are not affected. [`drain`](Self::drain) also waits for their bodies.
    ///
    /// It waits for as long as releases keep succeeding, and gives up when none has for twice the
    /// request timeout. A process that exits normally waits for its releases in the same
    /// way, whether or not it calls this.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// locker.shutdown().await;
    /// assert!(locker.lock("job").await.is_err());
    /// # Ok(()) }
    /// ```
    pub async fn shutdown(&self) {
        if !isolated(pin!(self.0.shut_down())).await {
            tracing::warn!("shut down with releases unfinished; those locks are left to expire");
        }
    }
}

impl fmt::Debug for Locker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Locker")
            .field("ttl", &self.0.settings.ttl)
            .field("wait", &self.0.settings.wait)
            .finish_non_exhaustive()
    }
}
