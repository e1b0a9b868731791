//! A call's view of its lock.
//!
//! A lease is valid while every one of its grants is valid and its guard has not been released. The
//! second condition is separate because a grant can outlive the call: it may be handed off to
//! another task, or belong to an outer call that this one re-entered.

use std::fmt;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use futures_util::StreamExt;
use futures_util::future::try_join;
use futures_util::stream::FuturesUnordered;

use super::key_hold::KeyHold;
use crate::process::{Grant, LockerState, Loss, request_for_each};
use crate::runtime::clock::CompactInstant;
use crate::runtime::timeout::timeout_at;
use crate::runtime::wakers::isolated;
use crate::types::error::{Error, Result};

/// A view of a held lock: whether it still holds, and its fencing numbers.
///
/// A clone is cheap, and does not keep the lock.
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

/// The two flags are atomic, and the rest is constant.
struct Inner {
    /// Sorted by key, and never empty.
    keys: smallvec::SmallVec<[LeasedKey; 1]>,
    /// The end of `max_hold` for a call that re-entered. It is kept here, because it must not end
    /// the grant of the outer call.
    reentered_until: Option<CompactInstant>,
    /// Is set before the grants are released or handed off.
    is_released: AtomicBool,
    /// Whether `lost` has been called. A release notifies only then, since that wakes everyone who
    /// listens on the grant.
    ///
    /// `lost` sets this and then reads `is_released`, and a release does the reverse. `SeqCst` makes
    /// at least one of them see the other's write, so the wake-up cannot be missed.
    has_listeners: AtomicBool,
}

struct LeasedKey {
    grant: Arc<Grant>,
    /// For re-entry. It is weak, so that a clone of the lease does not keep the lock.
    hold: Weak<KeyHold>,
}

impl Lease {
    /// The key, without the prefix. If the lock has several keys, this is the first in byte order.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// assert_eq!(locker.lock("coupon:7").await?.key(), "coupon:7");
    /// # Ok(()) }
    /// ```
    pub fn key(&self) -> &str {
        self.first().key()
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
    /// `Lost` if the lock is no longer ours, and `Unavailable` if the store does not answer.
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
            return Err(Error::invalid(format!(
                "{key:?} is not a key of this lease"
            )));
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
        Self(Arc::new(Inner {
            keys: keys.collect(),
            reentered_until,
            is_released: AtomicBool::new(false),
            has_listeners: AtomicBool::new(false),
        }))
    }

    /// Resolves when the lease is no longer held. A release wakes it only if `has_listeners` is
    /// set, which the task that will itself release has no need for.
    pub(super) async fn until_ended(&self) {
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

    fn first(&self) -> &Arc<Grant> {
        &self.0.keys[0].grant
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

    /// The time until the earliest deadline of its grants, if any has one.
    pub(crate) fn time_left(&self) -> Option<std::time::Duration> {
        let keys = self.0.keys.iter();
        keys.filter_map(|it| it.grant.time_left()).min()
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
        let first = self.first();
        if self
            .0
            .reentered_until
            .is_some_and(|until| first.locker.now() >= until)
        {
            return Err(Loss::MaxHold.error(first.key()));
        }
        if self.0.is_released.load(Ordering::SeqCst) {
            return Err(Loss::Released.error(first.key()));
        }
        Ok(())
    }

    pub(super) fn mark_released(&self) {
        let is_first = !self.0.is_released.swap(true, Ordering::SeqCst);
        if is_first && self.0.has_listeners.load(Ordering::SeqCst) {
            self.first().notify_listeners();
        }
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
