use std::fmt;
use std::future::ready;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use std::time::Duration;

use tokio::time::Instant;
use tracing::Instrument;

use crate::acquire::{LocalLines, acquire};
use crate::deadline::Patience;
use crate::error::{Error, ErrorKind, Result};
use crate::guard::{Guard, Seats};
use crate::key::Keys;
use crate::lease::Lease;
use crate::reentry;
use crate::seat::Seat;
use crate::store::Store;
use crate::supervise::supervise;
use crate::terms::{Mode, Terms, check_duration};

/// What the requests of one `Locker` share.
pub(crate) struct Context {
    pub(crate) store: Arc<Store>,
    pub(crate) lines: LocalLines,
    pub(crate) ttl: Duration,
    pub(crate) wait: Duration,
    pub(crate) is_shut_down: AtomicBool,
}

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
    /// The body runs to its end, unguarded, and its value is returned.
    Finish,
}

/// A lock to take. [`run`](Self::run) a body under it, or await it for a [`Guard`].
///
/// No duration may exceed 365 days. A value out of range fails the request with `Invalid`.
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
    context: Arc<Context>,
    keys: Result<Keys>,
    /// What the keys were rendered from, if by the attribute.
    pub(crate) template: &'static str,
    ttl: Duration,
    wait: Option<Duration>,
    max_hold: Option<Duration>,
    min_hold: Duration,
    shared: bool,
    permits: Option<usize>,
    on_lost: OnLost,
}

impl LockRequest {
    pub(crate) fn new(context: &Arc<Context>, keys: Result<Keys>) -> Self {
        Self {
            context: context.clone(),
            keys,
            template: "(none)",
            ttl: context.ttl,
            wait: Some(context.wait),
            max_hold: None,
            min_hold: Duration::ZERO,
            shared: false,
            permits: None,
            on_lost: OnLost::default(),
        }
    }

    /// How long the lock outlives a holder that died; at least 10 ms. A live holder renews it.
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

    /// How long to wait for the lock. Zero tries once.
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
        self.wait = Some(wait);
        self
    }

    /// Waits without limit, through outages too.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let leader = locker.lock("leader").wait_forever().await?;
    /// assert!(leader.is_held());
    /// # Ok(()) }
    /// ```
    pub fn wait_forever(mut self) -> Self {
        self.wait = None;
        self
    }

    /// Ends the lease this long after the grant, whatever the holder does; at least 10 ms.
    /// At or below `ttl`, it is a fixed lease that is never renewed.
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

    /// Takes a read lock: many at once, but none beside an exclusive holder of the same key.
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

    /// Takes one of `permits` places in a semaphore. A caller that names another number for the
    /// same key waits until the key is free.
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
        self.on_lost = on_lost;
        self
    }

    /// Takes the lock, runs `body`, drops it, and releases the lock.
    ///
    /// Whatever the body awaits re-enters this lock; a task that it spawns does not.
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
    /// Any [`ErrorKind`](crate::ErrorKind) if the body did not start, and `Lost` if it was cancelled. A body that
    /// finished always has its value returned; trouble at the release is then only logged.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the body, and then releases in the background.
    pub fn run<F, Fut>(self, body: F) -> impl Future<Output = Result<Fut::Output, Error>>
    where
        F: FnOnce(Lease) -> Fut,
        Fut: Future,
    {
        Self::run_if_ok(Ok(self), body)
    }

    pub(crate) fn run_if_ok<F, Fut>(
        request: Result<Self>,
        body: F,
    ) -> impl Future<Output = Result<Fut::Output>>
    where
        F: FnOnce(Lease) -> Fut,
        Fut: Future,
    {
        let cancel_on_loss = request
            .as_ref()
            .is_ok_and(|it| it.on_lost == OnLost::Cancel);
        let taking =
            request.map_or_else(|error| Box::pin(ready(Err(error))) as _, Self::into_future);
        supervise(taking, cancel_on_loss, body)
    }
    fn terms(&self) -> Result<Terms> {
        let mode = match (self.shared, self.permits) {
            (false, None) => Mode::Exclusive,
            (true, None) => Mode::Shared,
            (false, Some(permits)) => Mode::Permits(permits.try_into().unwrap_or(u32::MAX)),
            (true, Some(_)) => return Err(Error::invalid("shared and permits exclude each other")),
        };
        check_duration("wait", self.wait.unwrap_or_default(), Duration::ZERO)?;
        let terms = Terms {
            mode,
            ttl: self.ttl,
            max_hold: self.max_hold,
            min_hold: self.min_hold,
        };
        let terms = terms.checked()?;
        self.context.store.backend.supports(&terms)?;
        Ok(terms)
    }

    /// Takes the lock inside a span, and counts how that goes.
    async fn take_observed(&self) -> Result<Guard> {
        let span = tracing::info_span!(
            "distlock.wait",
            key = self.keys.as_ref().ok().map(|keys| &*keys[0]),
            template = self.template,
            outcome = tracing::field::Empty,
        );
        #[cfg(feature = "metrics")]
        let waiting = crate::meter::Waiting::begin(self.template);
        let taken = self.take().instrument(span.clone()).await;
        let failure = taken.as_ref().err().map(Error::kind);
        span.record("outcome", failure.map_or("acquired", ErrorKind::label));
        #[cfg(feature = "metrics")]
        let taken = match taken {
            Ok(guard) => Ok(guard.metered(waiting.succeed())),
            Err(error) => {
                waiting.fail(error.kind());
                Err(error)
            }
        };
        taken
    }

    async fn take(&self) -> Result<Guard> {
        let terms = self.terms();
        let keys = self.keys.as_ref().map_err(Error::clone)?;
        let terms = terms.map_err(|error| error.for_key(&keys[0]))?;
        let Context { store, lines, .. } = &*self.context;
        let began = Instant::now();
        let until = self.wait.map(|wait| began + wait);
        let is_shut_down = self.context.is_shut_down.load(Ordering::SeqCst);

        let mut seats = Seats::with_capacity(keys.len());
        let mut end = None;
        for key in keys {
            let now = if seats.is_empty() {
                began
            } else {
                Instant::now()
            };
            let patience = &Patience::new(now, until, store.request_timeout);
            let seat = match reentry::find(store, key) {
                Some((outer, outer_end)) => {
                    end = end.into_iter().chain(outer_end).min();
                    Box::pin(outer.enter(terms.mode, patience)).await
                }
                None if is_shut_down => Err(Error::unavailable("the Locker is shut down")),
                None => {
                    let hold = acquire(store, lines, key, &terms, patience).await;
                    hold.map(|hold| Seat::own(hold, terms.mode))
                }
            };
            match seat {
                Ok(seat) => seats.push(seat),
                Err(error) => {
                    // All or none, by the time we return; an outage is not waited out twice.
                    if !seats.is_empty() && !error.is_outage() {
                        let _ = Box::pin(Guard::new(seats, None).release()).await;
                    }
                    return Err(error.for_key(key));
                }
            }
        }

        // Both holds count from the last grant, and only once every key is ours.
        if let (Some(max_hold), Some(last)) = (terms.max_hold, seats.last()) {
            let own_end = last.began() + max_hold;
            for seat in &seats {
                match seat.is_nested() {
                    true => end = end.into_iter().chain([own_end]).min(),
                    false => seat.grant.end_at(own_end),
                }
            }
        }
        let kept: Vec<_> = match terms.min_hold.is_zero() {
            true => Vec::new(),
            false => seats
                .iter()
                .map(|s| (s.grant.clone(), s.is_nested()))
                .collect(),
        };
        let guard = Guard::new(seats, end);
        if let Err(error) = guard.check() {
            let _ = Box::pin(guard.release()).await;
            return Err(error);
        }
        for (grant, is_nested) in kept {
            // An earlier key may have been renewed, to a mere `ttl`, while a later one was awaited.
            grant.keep_for(terms.min_hold, is_nested || keys.len() > 1);
        }
        Ok(guard)
    }
}

impl IntoFuture for LockRequest {
    type Output = Result<Guard, Error>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.take_observed().await })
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
