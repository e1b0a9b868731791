//! Chooses a `Locker`'s settings, and opens its store.

use std::fmt;
use std::pin::pin;
use std::time::Duration;

#[cfg(doc)]
use super::LockRequest;
use super::Locker;
use crate::backend;
use crate::process::{LockerSettings, LockerState};
use crate::runtime::thread;
use crate::runtime::wakers::isolated;
use crate::types::credentials::{Credentials, Provider};
use crate::types::error::Error;
use crate::types::options::{MIN_TTL, check_duration, check_wait};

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
#[must_use = "a builder does nothing until it connects"]
pub struct LockerBuilder {
    url: String,
    prefix: Option<String>,
    provider: Option<Provider>,
    settings: LockerSettings,
}

impl LockerBuilder {
    pub(super) fn new(url: &str) -> Self {
        Self {
            url: url.to_owned(),
            prefix: None,
            provider: None,
            settings: LockerSettings {
                ttl: Duration::from_secs(30),
                wait: Duration::from_secs(5),
                outage_wait: Duration::MAX,
                request_timeout: Duration::from_secs(2),
                local_handoff: Duration::from_micros(3500),
                await_release: true,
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

    /// A function that gives the user and the password for each new connection, for a password that
    /// changes. It overrides the URL's password and `password_file=`. A store without a login, such as
    /// `memory://`, never calls it.
    ///
    /// It runs on a thread of its own, inside a tokio runtime that is not yours. If it fails, panics or
    /// does not return within the [`request_timeout`](Self::request_timeout), the store counts as
    /// unavailable, and the connections that are open go on working. So cache a token that is slow to
    /// get. The text of its error is shown in distlock's errors, and must not contain a secret.
    ///
    /// ```
    /// use distlock::{Credentials, Locker};
    ///
    /// # async fn fetch_token() -> std::io::Result<String> { Ok(String::new()) }
    /// let builder = Locker::builder("redis://127.0.0.1:6379")
    ///     .credentials(|| async { Ok(Credentials::new("locks", fetch_token().await?)) });
    /// ```
    pub fn credentials<F>(mut self, provider: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, Box<dyn std::error::Error + Send + Sync>>>,
        F: Send + 'static,
    {
        self.provider = Some(Provider::new(provider));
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

    /// How long a call waits for a store that is down. The default is its whole
    /// [`wait`](LockRequest::wait). This does not shorten the wait for a lock that is busy.
    ///
    /// Once the store has been unavailable for this long, every call that waits for the key fails with
    /// `Unavailable`, even one that waits without limit. Zero gives up at the first failed request. A
    /// request that gets no answer fails only after the [`request_timeout`](Self::request_timeout).
    ///
    /// ```
    /// # use std::time::Duration;
    /// let builder = distlock::Locker::builder("memory://").outage_wait(Duration::from_millis(200));
    /// ```
    pub fn outage_wait(mut self, outage_wait: Duration) -> Self {
        self.settings.outage_wait = outage_wait;
        self
    }

    /// How long the store has to answer one request, including the time to connect. The default is
    /// 2 s. In an outage, a call fails within its `wait` plus this time. Connecting to PostgreSQL
    /// through a pooler may take up to three times as long, because the pooler's mode is checked.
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
    /// On Redis, a process also keeps its turn within this time for a caller that has been calling
    /// again as soon as it is done, if other processes are queued for the key. Should that caller not
    /// come back, the lock goes on after about a millisecond.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let builder = distlock::Locker::builder("memory://").local_handoff(Duration::ZERO);
    /// ```
    pub fn local_handoff(mut self, local_handoff: Duration) -> Self {
        self.settings.local_handoff = local_handoff;
        self
    }

    /// Whether a call waits for the store to answer its release. The default is true.
    ///
    /// With false, a call returns once its release is on its way, which saves it a round trip. The key
    /// may then still be taken for a moment after the call has returned, so another process that you
    /// tell about the result can find it busy. That moment is about 20 ms if the caller then blocks its
    /// runtime. This setting does not affect [`Guard::release`](crate::Guard::release).
    ///
    /// ```
    /// let builder = distlock::Locker::builder("memory://").await_release(false);
    /// ```
    pub fn await_release(mut self, await_release: bool) -> Self {
        self.settings.await_release = await_release;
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
        let locker = self.connect_lazy()?;
        isolated(pin!(thread::run(locker.0.clone().ping()))).await?;
        Ok(locker)
    }

    /// Checks the settings and the URL, and leaves connecting to the first lock. It makes no request
    /// and needs no runtime, so a service can start while its store is down.
    ///
    /// ```
    /// # fn main() -> Result<(), distlock::Error> {
    /// distlock::set_global(distlock::Locker::builder("memory://").connect_lazy()?)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `Config` for a malformed URL, and `Invalid` for a duration out of range. A wrong address or
    /// password is reported by each lock instead.
    pub fn connect_lazy(self) -> Result<Locker, Error> {
        let settings = self.settings;
        check_duration("ttl", settings.ttl, MIN_TTL)?;
        check_wait("wait", settings.wait)?;
        check_wait("outage_wait", settings.outage_wait)?;
        check_duration("request_timeout", settings.request_timeout, MIN_TTL)?;
        check_duration("local_handoff", settings.local_handoff, Duration::ZERO)?;
        let backend = backend::open(
            &self.url,
            self.prefix,
            self.provider,
            settings.request_timeout,
        )?;
        Ok(Locker(LockerState::new(backend, settings)?))
    }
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
