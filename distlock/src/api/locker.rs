use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::Semaphore;

use super::request::LockRequest;
use crate::backend;
use crate::call::acquire::Context;
use crate::process::queue::Lines;
use crate::process::store::{BACKGROUND_RELEASES, Store};
use crate::runtime::thread;
use crate::runtime::wakers::isolated;
use crate::types::diagnostic::Diagnostic;
use crate::types::error::{Error, Result};
use crate::types::key;
use crate::types::options::{MIN_TTL, check_duration};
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
/// | `zookeeper://h1,h2/root` | ZooKeeper, with the feature `zookeeper` |
/// | `file:///dir` | the processes of one host |
/// | `memory://` | this `Locker` and its clones, for tests; follows `tokio::time::pause` |
///
/// Each takes `?prefix=`, which is put before every key (`lock:` by default).
///
/// It works from any tokio runtime with I/O and time enabled, and outlives the one that made it.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
/// let locker = distlock::Locker::connect("memory://").await?;
/// let sold = locker.lock("coupon:7").run(|_lease| async { true }).await?;
/// assert!(sold);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Locker(Arc<Context>);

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

    /// Starts from the default settings, to change some.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// let locker = distlock::Locker::builder("memory://").prefix("shop:").connect().await?;
    /// # assert!(locker.lock("a").await?.is_held());
    /// # Ok(()) }
    /// ```
    pub fn builder(url: impl AsRef<str>) -> LockerBuilder {
        LockerBuilder {
            url: url.as_ref().to_owned(),
            prefix: None,
            ttl: Duration::from_secs(30),
            wait: Duration::from_secs(5),
            request_timeout: Duration::from_secs(2),
            local_handoff: Duration::from_micros(3500),
        }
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

    /// A request for up to 10,000 keys: all or none, under one `wait`, with no deadlock in any
    /// order. Equal keys count once, and the loss of one is the loss of the lease.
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
        let store = &self.0.store;
        let status = isolated(store.in_time(store.backend.status(&key))).await;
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
    /// `Unsupported` on MySQL and PostgreSQL, `Unavailable` if the store does not answer.
    pub async fn list(&self, start: impl AsRef<str>) -> Result<Vec<Status>, Error> {
        let start = start.as_ref();
        if !start.is_empty() {
            key::parse(start)?;
        }
        let mut held = isolated(self.0.store.backend.list(start)).await?;
        held.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        let held = held.into_iter();
        Ok(held.map(|status| self.with_local_waiters(status)).collect())
    }

    /// Takes `key` from its holders, and returns its status until then, or `None` if it was free.
    /// The next waiter gets the lock.
    ///
    /// A holder that is still alive is told `Lost` at its next renewal, within a third of its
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
    pub async fn force_release(&self, key: impl AsRef<str>) -> Result<Option<Status>, Error> {
        let key = key::parse(key.as_ref())?;
        let store = &self.0.store;
        let evicted = isolated(store.in_time(store.backend.force_release(&key))).await;
        let evicted = evicted.map_err(|error| error.for_key(&key))?;
        Ok(evicted.map(|status| self.with_local_waiters(status)))
    }

    pub(crate) async fn diagnose(&self) -> Result<Vec<Diagnostic>> {
        isolated(self.0.store.backend.diagnose()).await
    }

    #[cfg(test)]
    pub(crate) fn is_idle(&self) -> bool {
        use futures_util::FutureExt;
        self.0.lines.is_empty() && self.0.store.releases.finished().now_or_never().is_some()
    }

    fn with_local_waiters(&self, mut status: Status) -> Status {
        status.waiters += self.0.lines.waiting(&status.key);
        status
    }

    /// Refuses new locks, and waits for the releases that are under way. Calls that already hold
    /// or wait go on.
    ///
    /// It waits for as long as releases are answered, and gives up once twice the request timeout
    /// has passed without one. A process that exits normally waits for its releases in the same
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
        self.0.is_shut_down.store(true, Ordering::SeqCst);
        let store = &self.0.store;
        if !isolated(pin!(store.releases.drain(store.release_patience()))).await {
            tracing::warn!("shut down with releases unfinished; those locks are left to expire");
        }
    }
}

impl fmt::Debug for Locker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Locker")
            .field("ttl", &self.0.ttl)
            .field("wait", &self.0.wait)
            .finish_non_exhaustive()
    }
}

/// The settings of a [`Locker`], from [`Locker::builder`].
///
/// ```
/// # use std::time::Duration;
/// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
/// let locker = distlock::Locker::builder("memory://")
///     .prefix("shop:")
///     .ttl(Duration::from_secs(10))
///     .wait(Duration::ZERO)
///     .request_timeout(Duration::from_secs(1))
///     .local_handoff(Duration::ZERO)
///     .connect()
///     .await?;
/// let _held = locker.lock("job").await?;
/// assert!(locker.lock("job").await.is_err());
/// # Ok(()) }
/// ```
#[must_use = "a builder does nothing until `connect` is awaited"]
pub struct LockerBuilder {
    url: String,
    prefix: Option<String>,
    ttl: Duration,
    wait: Duration,
    request_timeout: Duration,
    local_handoff: Duration,
}

impl LockerBuilder {
    /// What is put before every key in the store, in place of the URL's `prefix=` or `lock:`.
    ///
    /// ```
    /// let builder = distlock::Locker::builder("memory://").prefix("shop:");
    /// ```
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = Some(prefix.into());
        self
    }

    /// The [`ttl`](LockRequest::ttl) of locks that name none; 30 s by default.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let builder = distlock::Locker::builder("memory://").ttl(Duration::from_secs(10));
    /// ```
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.ttl = ttl;
        self
    }

    /// The [`wait`](LockRequest::wait) of locks that name none; 5 s by default.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let builder = distlock::Locker::builder("memory://").wait(Duration::from_secs(1));
    /// ```
    pub fn wait(mut self, wait: Duration) -> Self {
        self.wait = wait;
        self
    }

    /// How long the store has to answer one request, connecting included; 2 s by default. In an
    /// outage a call fails within its `wait` plus this.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let builder = distlock::Locker::builder("memory://").request_timeout(Duration::from_secs(5));
    /// ```
    pub fn request_timeout(mut self, request_timeout: Duration) -> Self {
        self.request_timeout = request_timeout;
        self
    }

    /// For how long after a grant the lease passes between this process's tasks with no round
    /// trip, before other processes get their turn; 3.5 ms by default. Zero turns it off.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let builder = distlock::Locker::builder("memory://").local_handoff(Duration::ZERO);
    /// ```
    pub fn local_handoff(mut self, local_handoff: Duration) -> Self {
        self.local_handoff = local_handoff;
        self
    }

    /// Connects, and checks that the store answers.
    ///
    /// ```
    /// # #[tokio::main] async fn main() {
    /// let builder = distlock::Locker::builder("memory://").ttl(std::time::Duration::ZERO);
    /// assert_eq!(builder.connect().await.unwrap_err().kind(), distlock::ErrorKind::Invalid);
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Locker::connect`], and `Invalid` for a duration out of range.
    pub async fn connect(self) -> Result<Locker, Error> {
        let locker = self.build()?;
        isolated(pin!(thread::run(ping(locker.0.store.clone())))).await?;
        Ok(locker)
    }

    /// For a caller that cannot await: the first lock finds out whether the store answers.
    pub(crate) fn connect_lazily(self) -> Result<Locker> {
        let locker = self.build()?;
        let store = &locker.0.store;
        store.background.spawn(ping(store.clone()));
        Ok(locker)
    }

    pub(crate) fn build(self) -> Result<Locker> {
        check_duration("ttl", self.ttl, MIN_TTL)?;
        check_duration("wait", self.wait, Duration::ZERO)?;
        check_duration("request_timeout", self.request_timeout, MIN_TTL)?;
        check_duration("local_handoff", self.local_handoff, Duration::ZERO)?;
        let backend = backend::open(&self.url, self.prefix, self.request_timeout)?;
        let store = Store {
            capabilities: backend.capabilities(),
            backend,
            request_timeout: self.request_timeout,
            local_handoff: self.local_handoff,
            background: thread::runtime()?,
            releases: Default::default(),
            first_releases: Semaphore::new(BACKGROUND_RELEASES),
            repeated_releases: Semaphore::new(BACKGROUND_RELEASES),
            renewals: Default::default(),
        };
        Ok(Locker(Arc::new(Context {
            store: Arc::new(store),
            lines: Lines::new(),
            ttl: self.ttl,
            wait: self.wait,
            is_shut_down: AtomicBool::new(false),
        })))
    }
}

/// Run on the library's thread, this also opens the connection that renewals will use.
async fn ping(store: Arc<Store>) -> Result<()> {
    store.backend.ping().await
}

impl fmt::Debug for LockerBuilder {
    // Not the URL, which may hold a password.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockerBuilder")
            .field("prefix", &self.prefix)
            .field("ttl", &self.ttl)
            .field("wait", &self.wait)
            .finish_non_exhaustive()
    }
}
