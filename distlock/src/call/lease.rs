//! A call's view of its lock.
//!
//! A lease is valid while every one of its grants is valid and it still has a guard. The second
//! condition is separate because a grant can outlive the call: it may be handed off to another task,
//! or belong to an outer call that this one re-entered. A lease with no key is always valid.
//!
//! # Invariants
//!
//! - The count of guards never rises from zero, so a lease that has ended stays ended.
//! - A guard has its holds from before it is counted until after it no longer is. So the keys are
//!   held while the count is above zero.

use std::fmt;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::try_join;
use futures_util::stream::FuturesUnordered;

use super::guard::{Guard, KeyHolds};
use super::key_hold::KeyHold;
#[cfg(feature = "metrics")]
use super::metrics::HoldMetrics;
use crate::process::{Grant, LockerState, Loss, request_for_each};
use crate::runtime::clock::CompactInstant;
use crate::runtime::sync::AtomicU32;
use crate::runtime::timeout::timeout_at;
use crate::runtime::wakers::isolated;
use crate::types::error::{Error, Result};

/// A view of a held lock: whether it still holds, and its fencing numbers.
///
/// A clone is cheap, and does not keep the lock. [`keep`](Self::keep) does.
///
/// If the attribute's `when` or `each` leaves a call with no key, its lease is always held and never
/// lost, and has no fencing numbers.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
/// # let locker = distlock::Locker::connect("memory://").await?;
/// let lease = locker.lock("job").run(|lease| async move { lease }).await?;
/// assert!(!lease.is_held());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Lease(Arc<Inner>);

/// Each field is either constant or synchronizes itself.
struct Inner {
    /// Sorted by key.
    keys: smallvec::SmallVec<[LeasedKey; 1]>,
    /// The locker whose drain waits for a lease that has no key. Any other lease has it in its grants.
    keyless_locker: Option<Arc<LockerState>>,
    /// The end of `max_hold` for a call that re-entered. It is kept here, because it must not end
    /// the grant of the outer call.
    reentered_until: Option<CompactInstant>,
    /// The end of this call's own `min_hold`, once that has started.
    min_hold_until: OnceLock<CompactInstant>,
    /// How many guards the lease has. It falls to zero before the grants are released or handed off.
    guards: AtomicU32,
    /// Whether `lost` has been called. A release notifies only then, since that wakes everyone who
    /// listens on the grant.
    ///
    /// `lost` sets this and then reads `guards`, and a release does the reverse. `SeqCst` makes at
    /// least one of them see the other's write, so the wake-up cannot be missed.
    has_listeners: AtomicBool,
    /// The last guard takes it.
    #[cfg(feature = "metrics")]
    metrics: parking_lot::Mutex<Option<HoldMetrics>>,
}

struct LeasedKey {
    grant: Arc<Grant>,
    /// For re-entry and `keep`. It is weak, so that a clone of the lease does not keep the lock.
    hold: Weak<KeyHold>,
}

impl Lease {
    /// The key, without the prefix. If the lock has several keys, this is the first in byte order.
    /// If it has none, this is empty.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// assert_eq!(locker.lock("coupon:7").await?.key(), "coupon:7");
    /// # Ok(()) }
    /// ```
    pub fn key(&self) -> &str {
        self.first().map_or("", |first| first.key())
    }

    /// Whether the lease is within its local deadline, and neither lost nor released. Once false,
    /// it stays false. It makes no round trip.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// assert!(locker.lock("job").await?.is_held());
    /// # Ok(()) }
    /// ```
    pub fn is_held(&self) -> bool {
        self.check().is_ok()
    }

    /// How long the lease lasts if it is not renewed again. It is zero once the lease has ended, and
    /// `None` if it has no deadline, as on `memory://` and `file://` without `max_hold`. It makes no
    /// round trip.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let guard = locker.lock("job").max_hold(Duration::from_secs(60)).await?;
    /// assert!(guard.time_left() <= Some(Duration::from_secs(60)));
    /// # Ok(()) }
    /// ```
    pub fn time_left(&self) -> Option<Duration> {
        let now = self.first()?.locker.now();
        let of_grants = self.0.keys.iter().filter_map(|it| it.grant.time_left());
        let of_reentry = self.0.reentered_until.map(|until| until - now);
        let left = of_grants.chain(of_reentry).min();
        // This is checked last, so that `left` is not that of a later holder of the same grant.
        match self.is_held() {
            true => left,
            false => Some(Duration::ZERO),
        }
    }

    /// Returns a guard that keeps the lock held, and this lease valid, until that guard is dropped
    /// too. Give it to work that may outlive the body, such as a spawned task or `spawn_blocking`.
    ///
    /// It cannot bring back a lease that has ended. The guard then holds nothing, and its
    /// [`is_held`](Self::is_held) is false.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let kept = locker.lock("job").run(|lease| async move { lease.keep() }).await?;
    /// assert!(kept.is_held());
    /// kept.release().await?;
    /// assert_eq!(locker.status("job").await?, None);
    /// # Ok(()) }
    /// ```
    pub fn keep(&self) -> Guard {
        let holds = self.0.keys.iter().map(|it| it.hold.upgrade());
        let add_guard = |_: &KeyHolds| {
            let one_more = |guards: u32| guards.checked_add(1).filter(|_| guards > 0);
            let counted =
                (self.0.guards).fetch_update(Ordering::SeqCst, Ordering::SeqCst, one_more);
            counted.is_ok()
        };
        Guard::of(self.clone(), holds.collect::<Option<_>>().filter(add_guard))
    }

    /// Resolves when the lease is lost or released. If the server stops answering, that happens at
    /// the lease's local deadline.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let guard = locker.lock("leader").max_hold(Duration::from_millis(20)).await?;
    /// guard.lost().await;
    /// assert!(!guard.is_held());
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn lost(&self) {
        self.0.has_listeners.store(true, Ordering::SeqCst);
        isolated(pin!(self.until_ended())).await;
    }

    /// Checks on the server that the lock is still ours, and returns a number above every one
    /// that was returned for this key before. It fits an `i64`. If the lock has several keys, they
    /// are all checked, and the number is that of the first.
    ///
    /// Send it with each write, and have the resource refuse a number below the highest that it
    /// has seen. That stops a holder that was paused past its lease.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let first = locker.lock("ledger").await?.fence().await?;
    /// let second = locker.lock("ledger").await?.fence().await?;
    /// assert!(second > first);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `Lost` if the lock is no longer ours, `Unavailable` if the store does not answer, and
    /// `Invalid` if the lease has no key.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future at most skips a number.
    pub async fn fence(&self) -> Result<u64, Error> {
        self.fence_key(self.key()).await
    }

    /// [`fence`](Self::fence) for a chosen key of a lock that has several. All of them are checked.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let both = locker.lock_all(["acct:1", "acct:2"]).await?;
    /// assert!(both.fence_key("acct:2").await? < both.fence_key("acct:2").await?);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As for `fence`, and `Invalid` if `key` is not part of this lease.
    pub async fn fence_key(&self, key: &str) -> Result<u64, Error> {
        let Some(leased_key) = self.leased_key(key) else {
            return Err(Error::invalid(match self.first() {
                Some(_) => format!("{key:?} is not a key of this lease"),
                None => "there is no fencing number, because `when` or `each` left no key".into(),
            }));
        };
        self.check()?;
        let others = self.0.keys.iter().map(|it| &it.grant);
        let others = others.filter(|&other| !Arc::ptr_eq(other, &leased_key.grant));
        let fence = try_join(
            leased_key.grant.fence(),
            request_for_each(others, Grant::verify),
        );
        let (number, ()) = isolated(pin!(fence)).await?;
        // The grant may have been handed off to another task meanwhile. This number could then be
        // higher than that task's, so it must not be returned.
        self.check()?;
        Ok(number)
    }

    pub(super) fn new(holds: &[Arc<KeyHold>], reentered_until: Option<CompactInstant>) -> Self {
        let keys = holds.iter().map(|hold| LeasedKey {
            grant: hold.grant().clone(),
            hold: Arc::downgrade(hold),
        });
        Self::start(keys.collect(), None, reentered_until)
    }

    pub(super) fn without_key(locker: Option<Arc<LockerState>>) -> Self {
        Self::start(smallvec::SmallVec::new(), locker, None)
    }

    /// Makes a lease with one guard. A drain waits for it until it has none.
    fn start(
        keys: smallvec::SmallVec<[LeasedKey; 1]>,
        keyless_locker: Option<Arc<LockerState>>,
        reentered_until: Option<CompactInstant>,
    ) -> Self {
        let lease = Self(Arc::new(Inner {
            keys,
            keyless_locker,
            reentered_until,
            min_hold_until: OnceLock::new(),
            guards: AtomicU32::new(1),
            has_listeners: AtomicBool::new(false),
            #[cfg(feature = "metrics")]
            metrics: parking_lot::Mutex::new(None),
        }));
        lease.locker().inspect(|locker| locker.drain.calls.add());
        lease
    }

    /// Resolves when the lease is no longer held. A release wakes it only if `has_listeners` is
    /// set, which the task that will itself release has no need for.
    pub(super) async fn until_ended(&self) {
        if self.0.keys.is_empty() {
            return std::future::pending().await;
        }
        loop {
            // Listen before checking, or a loss between the two steps would be missed.
            let notified = self.0.keys.iter().map(|it| it.grant.notified());
            let mut notified: FuturesUnordered<_> = notified.collect();
            let reentered_until = self.0.reentered_until.map(Into::into);
            if !self.is_held() || timeout_at(reentered_until, notified.next()).await.is_none() {
                return;
            }
        }
    }

    fn first(&self) -> Option<&Arc<Grant>> {
        self.0.keys.first().map(|first| &first.grant)
    }

    pub(super) fn locker(&self) -> Option<&Arc<LockerState>> {
        let of_grant = self.first().map(|first| &first.locker);
        of_grant.or(self.0.keyless_locker.as_ref())
    }

    fn leased_key(&self, key: &str) -> Option<&LeasedKey> {
        let keys = &self.0.keys;
        let found = keys.binary_search_by(|it| (**it.grant.key()).cmp(key));
        found.ok().map(|index| &keys[index])
    }

    /// The call's hold on `key`, if the lease has that key from `locker`.
    pub(super) fn hold(&self, locker: &Arc<LockerState>, key: &str) -> Option<Arc<KeyHold>> {
        let leased_key = self.leased_key(key)?;
        Arc::ptr_eq(&leased_key.grant.locker, locker).then(|| leased_key.hold.upgrade())?
    }

    /// Makes the release keep every key for `min_hold` from now.
    pub(super) fn start_min_hold(&self, min_hold: Duration) {
        let Some(first) = self.first() else { return };
        let until = *(self.0.min_hold_until).get_or_init(|| first.locker.now() + min_hold);
        (self.0.keys.iter()).for_each(|it| it.grant.start_min_hold(until));
    }

    /// Undoes [`start_min_hold`](Self::start_min_hold). It may be called once.
    pub(crate) fn cancel_min_hold(&self) {
        if let Some(&until) = self.0.min_hold_until.get() {
            (self.0.keys.iter()).for_each(|it| it.grant.cancel_min_hold(until));
        }
    }

    pub(super) fn reentered_until(&self) -> Option<CompactInstant> {
        self.0.reentered_until
    }

    /// Fails with the reason if the lease no longer holds.
    pub(super) fn check(&self) -> Result<()> {
        for LeasedKey { grant, .. } in &self.0.keys {
            if let Some(loss) = grant.loss() {
                return Err(loss.error(grant.key()));
            }
        }
        let Some(first) = self.first() else {
            return Ok(());
        };
        if self
            .0
            .reentered_until
            .is_some_and(|until| first.locker.now() >= until)
        {
            return Err(Loss::MaxHold.error(first.key()));
        }
        if !self.has_guard() {
            return Err(Loss::Released.error(first.key()));
        }
        Ok(())
    }

    pub(super) fn has_guard(&self) -> bool {
        self.0.guards.load(Ordering::SeqCst) > 0
    }

    /// Counts one guard less, and ends the lease if that was the last.
    pub(super) fn remove_guard(&self) {
        #[cfg(feature = "metrics")]
        let was_lost = !self.is_held();
        if self.0.guards.fetch_sub(1, Ordering::SeqCst) > 1 {
            return;
        }
        if self.0.has_listeners.load(Ordering::SeqCst) {
            self.first().inspect(|first| first.notify_listeners());
        }
        self.locker().inspect(|locker| locker.drain.calls.done());
        #[cfg(feature = "metrics")]
        if let Some(metrics) = { self.0.metrics.lock().take() } {
            metrics.end(was_lost);
        }
    }
}

#[cfg(feature = "metrics")]
impl Lease {
    pub(super) fn set_metrics(&self, metrics: HoldMetrics) {
        *self.0.metrics.lock() = Some(metrics);
    }

    pub(super) fn count_cancelled_body(&self) {
        let template = self.0.metrics.lock().as_ref().map(|it| it.template);
        template
            .into_iter()
            .for_each(super::metrics::count_cancelled_body);
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease")
            .field("key", &self.key())
            .field("is_held", &self.is_held())
            .finish_non_exhaustive()
    }
}
