//! A request for a lock, and its options.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use crate::call::{Guard, Lease, acquire, run_blocking, run_locked};
use crate::process::LockerState;
use crate::runtime::blocking::block_on;
use crate::types::error::{Error, Result};
use crate::types::key::Keys;
use crate::types::options::{LockOptions, Mode, check_wait};

/// What happens to a running body whose lease is lost.
///
/// ```
/// # use std::time::Duration;
/// use distlock::OnLost;
/// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
/// # let locker = distlock::Locker::connect("memory://").await?;
/// let request = locker.lock("job").max_hold(Duration::from_millis(20));
/// let tidy = request.on_lost(OnLost::Finish).run(|lease| async move {
///     lease.lost().await;
///     "stopped by itself"
/// });
/// assert_eq!(tidy.await?, "stopped by itself");
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnLost {
    /// The body is dropped at its next await, and the call fails with `Lost`.
    #[default]
    Cancel,
    /// The body runs to its end without the lock, and its value is returned.
    Finish,
}

/// A request for a lock. Either [`run`](Self::run) a body under the lock, or await the request to
/// get a [`Guard`].
///
/// Code that is not async uses [`run_blocking`](Self::run_blocking) or [`blocking`](Self::blocking).
///
/// No duration may exceed 365 days, except a `wait` of `Duration::MAX`. A value out of range fails the
/// request with `Invalid`.
///
/// ```
/// # use std::time::Duration;
/// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
/// # let locker = distlock::Locker::connect("memory://").await?;
/// let request = locker.lock("coupon:7").wait(Duration::from_secs(1));
/// assert_eq!(request.run(|_lease| async { 1 + 1 }).await?, 2);
/// # Ok(()) }
/// ```
///
/// # Cancel safety
///
/// Its future may be dropped at any point. It then leaves the queue, and a grant that was on its
/// way is released.
#[must_use = "a request does nothing until it is awaited or run"]
pub struct LockRequest {
    locker: Arc<LockerState>,
    keys: Result<Keys>,
    /// The attribute's key template or the request's name, which labels the span and the metrics.
    template: &'static str,
    ttl: Duration,
    /// `Duration::MAX` means no limit.
    wait: Duration,
    max_hold: Option<Duration>,
    min_hold: Duration,
    shared: bool,
    permits: Option<usize>,
    on_lost: Option<OnLost>,
}

impl LockRequest {
    pub(super) fn new(locker: &Arc<LockerState>, keys: Result<Keys>) -> Self {
        Self {
            locker: locker.clone(),
            keys,
            template: "(none)",
            ttl: locker.settings.ttl,
            wait: locker.settings.wait,
            max_hold: None,
            min_hold: Duration::ZERO,
            shared: false,
            permits: None,
            on_lost: None,
        }
    }

    /// How long the lock stays taken after its holder has died. It must be at least 10 ms. A holder
    /// that is alive renews the lock, so this does not limit how long a body may run.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let guard = locker.lock("job").ttl(Duration::from_millis(10)).await?;
    /// tokio::time::sleep(Duration::from_millis(30)).await;
    /// assert!(guard.is_held());
    /// # Ok(()) }
    /// ```
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.ttl = ttl;
        self
    }

    /// How long to wait for the lock. Zero tries once, and `Duration::MAX` waits without a limit.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let _held = locker.lock("job").await?;
    /// assert!(locker.lock("job").wait(Duration::ZERO).await.is_err());
    /// # Ok(()) }
    /// ```
    pub fn wait(mut self, wait: Duration) -> Self {
        self.wait = wait;
        self
    }

    /// Waits for the lock without a limit, even while the store is down, unless the `Locker` has an
    /// [`outage_wait`](crate::LockerBuilder::outage_wait). It logs a warning after 30 s.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let leader = locker.lock("leader").wait_forever().await?;
    /// assert!(leader.is_held());
    /// # Ok(()) }
    /// ```
    pub fn wait_forever(self) -> Self {
        self.wait(Duration::MAX)
    }

    /// Ends the lease this long after the grant, whatever the holder does. It must be at least
    /// 10 ms. If it is no longer than `ttl`, the lease is never renewed.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let request = locker.lock("job").max_hold(Duration::from_millis(20));
    /// let error = request.run(|_| std::future::pending::<()>()).await.unwrap_err();
    /// assert_eq!(error.kind(), distlock::ErrorKind::Lost);
    /// # Ok(()) }
    /// ```
    pub fn max_hold(mut self, max_hold: Duration) -> Self {
        self.max_hold = Some(max_hold);
        self
    }

    /// Keeps the key taken at least this long from the grant, even if the process exits. The call
    /// itself returns as soon as the body does.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let job = || locker.lock("nightly").min_hold(Duration::from_secs(50)).wait(Duration::ZERO);
    /// job().run(|_| async {}).await?;
    /// assert!(job().run(|_| async {}).await.is_err());
    /// # Ok(()) }
    /// ```
    pub fn min_hold(mut self, min_hold: Duration) -> Self {
        self.min_hold = min_hold;
        self
    }

    /// Requests a read lock. Any number of readers can hold a key at once, but not together with an
    /// exclusive holder.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let first = locker.lock("prices").shared().await?;
    /// let second = locker.lock("prices").shared().await?;
    /// assert!(first.is_held() && second.is_held());
    /// # Ok(()) }
    /// ```
    pub fn shared(mut self) -> Self {
        self.shared = true;
        self
    }

    /// Requests one permit of a semaphore that has `permits` of them. A caller that gives a different
    /// number for the same key waits until the key has no holder.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let call = || locker.lock("api").permits(2).wait(Duration::ZERO);
    /// let _both = (call().await?, call().await?);
    /// assert!(call().await.is_err());
    /// # Ok(()) }
    /// ```
    pub fn permits(mut self, permits: usize) -> Self {
        self.permits = Some(permits);
        self
    }

    /// What [`run`](Self::run) does with its body when the lease is lost.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let request = locker.lock("payout").on_lost(distlock::OnLost::Finish);
    /// assert_eq!(request.run(|_| async { "paid" }).await?, "paid");
    /// # Ok(()) }
    /// ```
    pub fn on_lost(mut self, on_lost: OnLost) -> Self {
        self.on_lost = Some(on_lost);
        self
    }

    /// The label `template` of this request's metrics and its span. The default is `(none)`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let _both = locker.lock_all(["sku:1", "sku:2"]).name("checkout").await?;
    /// # Ok(()) }
    /// ```
    pub fn name(mut self, name: &'static str) -> Self {
        self.template = name;
        self
    }

    /// Acquires the lock, runs `body`, drops it, and releases the lock.
    ///
    /// A call that the body awaits can re-enter this lock. A task that the body spawns cannot.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let inner = || locker.lock("order:1").run(|_| async { "re-entered" });
    /// assert_eq!(locker.lock("order:1").run(|_| inner()).await??, "re-entered");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Any [`ErrorKind`](crate::ErrorKind) if the body did not start, and `Lost` if it was cancelled.
    /// The value of a body that finished is always returned. If the release then fails, that is
    /// only logged.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the body, and then releases in the background.
    pub fn run<F, Fut>(self, body: F) -> impl Future<Output = Result<Fut::Output, Error>>
    where
        F: FnOnce(Lease) -> Fut,
        Fut: Future,
    {
        let cancel_on_loss = self.cancels_on_loss();
        run_locked(self.into_future(), cancel_on_loss, body)
    }

    /// [`run`](Self::run) for code that is not async. It blocks the thread, and needs no runtime.
    ///
    /// The lock is renewed while the body blocks. A call that the body makes on this thread can
    /// re-enter it. Nothing can stop the body if the lease is lost, so a long one should check
    /// [`Lease::is_held`] as it goes. The lock ends when `body` returns, so `body` must do the work
    /// itself and not return a future that does it.
    ///
    /// It also works inside a runtime, but like any blocking call it stops the other tasks of its
    /// thread. If one of those holds the key or is ahead in the queue, this call waits in vain. Use
    /// `spawn_blocking` there.
    ///
    /// ```
    /// # fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::builder("memory://").connect_lazy()?;
    /// assert!(locker.lock("import").run_blocking(|lease| lease.is_held())?);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Any [`ErrorKind`](crate::ErrorKind) if the body did not start, and `Invalid` if the request asks
    /// for [`OnLost::Cancel`]. The value of a body that ran is always returned.
    pub fn run_blocking<T>(self, body: impl FnOnce(Lease) -> T) -> Result<T, Error> {
        if self.on_lost == Some(OnLost::Cancel) {
            return Err(Error::invalid(
                "nothing can cancel a blocking body; remove on_lost, and check Lease::is_held",
            ));
        }
        run_blocking(self.into_future(), body)
    }

    /// Blocks the thread until it has the lock, and returns the guard. It needs no runtime, and behaves
    /// inside one as [`run_blocking`](Self::run_blocking) does.
    ///
    /// ```
    /// # fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::builder("memory://").connect_lazy()?;
    /// assert!(locker.lock("import").blocking()?.is_held());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The same as when the request is awaited.
    pub fn blocking(self) -> Result<Guard, Error> {
        block_on(self.into_future())
    }

    pub(super) fn cancels_on_loss(&self) -> bool {
        self.on_lost.unwrap_or_default() == OnLost::Cancel
    }

    /// Checks the options against their limits, and against what the store supports.
    fn options(&self) -> Result<LockOptions> {
        let mode = match (self.shared, self.permits) {
            (false, None) => Mode::Exclusive,
            (true, None) => Mode::Shared,
            (false, Some(permits)) => Mode::Permits(permits.try_into().unwrap_or(u32::MAX)),
            (true, Some(_)) => return Err(Error::invalid("shared and permits exclude each other")),
        };
        check_wait("wait", self.wait)?;
        let options = LockOptions {
            mode,
            ttl: self.ttl,
            max_hold: self.max_hold,
            min_hold: self.min_hold,
        };
        let options = options.checked()?;
        self.locker.backend.supports(&options)?;
        Ok(options)
    }
}

impl IntoFuture for LockRequest {
    type Output = Result<Guard, Error>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        let options = self.options();
        Box::pin(acquire(
            self.locker,
            self.keys,
            options,
            Some(self.wait).filter(|&wait| wait != Duration::MAX),
            self.template,
        ))
    }
}

impl fmt::Debug for LockRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockRequest")
            .field("keys", &self.keys)
            .field("ttl", &self.ttl)
            .field("wait", &self.wait)
            .finish_non_exhaustive()
    }
}
