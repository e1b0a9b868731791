//! Chooses a `Locker`'s settings, and opens its store.

use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

#[cfg(doc)]
use super::LockRequest;
use super::Locker;
use crate::backend;
use crate::process::{LockerSettings, LockerState};
use crate::runtime::thread;
use crate::runtime::wakers::isolated;
use crate::types::error::{Error, Result};
use crate::types::options::{MIN_TTL, check_duration};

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
    settings: LockerSettings,
}

impl LockerBuilder {
    pub(super) fn new(url: &str) -> Self {
        Self {
            url: url.to_owned(),
            prefix: None,
            settings: LockerSettings {
                ttl: Duration::from_secs(30),
                wait: Duration::from_secs(5),
                request_timeout: Duration::from_secs(2),
                local_handoff: Duration::from_micros(3500),
            },
        }
    }

    /// The text that is put before every key in the store. It overrides the URL's `prefix=` and the
    /// default, `lock:`.
    ///
    /// ```
    /// let builder = distlock::Locker::builder("memory://").prefix("shop:");
    /// ```
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = Some(prefix.into());
        self
    }

    /// The [`ttl`](LockRequest::ttl) of locks that do not set one. The default is 30 s.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let builder = distlock::Locker::builder("memory://").ttl(Duration::from_secs(10));
    /// ```
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.settings.ttl = ttl;
        self
    }

    /// The [`wait`](LockRequest::wait) of locks that do not set one. The default is 5 s.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let builder = distlock::Locker::builder("memory://").wait(Duration::from_secs(1));
    /// ```
    pub fn wait(mut self, wait: Duration) -> Self {
        self.settings.wait = wait;
        self
    }

    /// How long the store has to answer one request, including the time to connect. The default is
    /// 2 s. In an outage, a call fails within its `wait` plus this time.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let builder = distlock::Locker::builder("memory://").request_timeout(Duration::from_secs(5));
    /// ```
    pub fn request_timeout(mut self, request_timeout: Duration) -> Self {
        self.settings.request_timeout = request_timeout;
        self
    }

    /// For how long after a grant the lock may be handed off between this process's tasks without
    /// a request to the store. After that, other processes get their turn. The default is 3.5 ms,
    /// and zero turns it off.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let builder = distlock::Locker::builder("memory://").local_handoff(Duration::ZERO);
    /// ```
    pub fn local_handoff(mut self, local_handoff: Duration) -> Self {
        self.settings.local_handoff = local_handoff;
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
        isolated(pin!(thread::run(ping(locker.0.clone())))).await?;
        Ok(locker)
    }

    /// Starts connecting without waiting for it, for a caller that cannot await. If the store does
    /// not answer, the first lock reports that.
    pub(super) fn connect_lazily(self) -> Result<Locker> {
        let locker = self.build()?;
        locker.0.background.spawn(ping(locker.0.clone()));
        Ok(locker)
    }

    /// Checks the settings and the URL. It makes no request.
    pub(crate) fn build(self) -> Result<Locker> {
        let settings = self.settings;
        check_duration("ttl", settings.ttl, MIN_TTL)?;
        check_duration("wait", settings.wait, Duration::ZERO)?;
        check_duration("request_timeout", settings.request_timeout, MIN_TTL)?;
        check_duration("local_handoff", settings.local_handoff, Duration::ZERO)?;
        let backend = backend::open(&self.url, self.prefix, settings.request_timeout)?;
        Ok(Locker(LockerState::new(backend, settings)?))
    }
}

/// This runs on the background thread, so it also opens the connection that renewals will use.
async fn ping(state: Arc<LockerState>) -> Result<()> {
    state.backend.ping().await
}

impl fmt::Debug for LockerBuilder {
    // The URL is left out, because it may contain a password.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockerBuilder")
            .field("prefix", &self.prefix)
            .field("ttl", &self.settings.ttl)
            .field("wait", &self.settings.wait)
            .finish_non_exhaustive()
    }
}
