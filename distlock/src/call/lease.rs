use std::fmt;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use futures_util::StreamExt;
use futures_util::future::try_join;
use futures_util::stream::FuturesUnordered;

use super::key_hold::Seat;
use crate::process::grant::{Grant, Loss, on_each};
use crate::process::store::Store;
use crate::runtime::clock::CompactInstant;
use crate::runtime::timeout::before;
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

struct Inner {
    /// In the order of their keys; never empty.
    parts: smallvec::SmallVec<[Part; 1]>,
    /// A re-entered call's own `max_hold`, which must not end its caller's grant.
    end: Option<CompactInstant>,
    /// Set before the grants are released or passed on, since they may live on for someone else.
    released: AtomicBool,
    /// Whether anyone has waited for that. Telling them wakes all who share the grant.
    is_listened_to: AtomicBool,
}

struct Part {
    grant: Arc<Grant>,
    seat: Weak<Seat>,
}

impl Lease {
    /// The key, without the prefix. Of several keys, the first in byte order.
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

    /// Resolves when the lease is lost or released: by the local deadline at the latest, even if
    /// the server never answers.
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
        self.0.is_listened_to.store(true, Ordering::SeqCst);
        isolated(pin!(self.lost_to_its_holder())).await;
    }

    /// Checks on the server that the lock is still ours, and returns a number above every one
    /// that was returned for this key before. It fits an `i64`. Of several keys, it checks them
    /// all, and the number is that of the first.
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

    /// [`fence`](Self::fence) for one of several keys. It too checks them all.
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
        let Some(part) = self.part(key) else {
            return Err(Error::invalid(format!(
                "{key:?} is not a key of this lease"
            )));
        };
        self.check()?;
        let others = self.0.parts.iter().map(|part| &part.grant);
        let others = others.filter(|&other| !Arc::ptr_eq(other, &part.grant));
        let fence = try_join(part.grant.fence(), on_each(others, Grant::verify));
        let (number, ()) = isolated(pin!(fence)).await?;
        // The grant may have passed to another task meanwhile, whose number this one could top.
        self.check()?;
        Ok(number)
    }

    pub(crate) fn new(seats: &[Arc<Seat>], end: Option<CompactInstant>) -> Self {
        let parts = seats.iter().map(|seat| Part {
            grant: seat.grant().clone(),
            seat: Arc::downgrade(seat),
        });
        Self(Arc::new(Inner {
            parts: parts.collect(),
            end,
            released: AtomicBool::new(false),
            is_listened_to: AtomicBool::new(false),
        }))
    }

    /// `lost`, for the one who will do the release, and need not be told of it.
    pub(crate) async fn lost_to_its_holder(&self) {
        loop {
            // Listen before looking, or the end could fall between the two.
            let news = self.0.parts.iter().map(|part| part.grant.next_news());
            let mut news: FuturesUnordered<_> = news.collect();
            let end = self.0.end.map(Into::into);
            if !self.is_held() || before(end, news.next()).await.is_none() {
                return;
            }
        }
    }

    fn first(&self) -> &Arc<Grant> {
        &self.0.parts[0].grant
    }

    fn part(&self, key: &str) -> Option<&Part> {
        let parts = &self.0.parts;
        let found = parts.binary_search_by(|part| (**part.grant.key()).cmp(key));
        found.ok().map(|index| &parts[index])
    }

    /// The seat on `key`, if this lease has one in `store`.
    pub(crate) fn seat(&self, store: &Arc<Store>, key: &str) -> Option<Arc<Seat>> {
        let part = self.part(key)?;
        Arc::ptr_eq(&part.grant.store, store).then(|| part.seat.upgrade())?
    }

    pub(crate) fn time_left(&self) -> Option<std::time::Duration> {
        let parts = self.0.parts.iter();
        parts.filter_map(|part| part.grant.time_left()).min()
    }

    pub(crate) fn end(&self) -> Option<CompactInstant> {
        self.0.end
    }

    /// Fails with the reason if the lease no longer holds.
    pub(crate) fn check(&self) -> Result<()> {
        for Part { grant, .. } in &self.0.parts {
            if let Some(loss) = grant.loss() {
                return Err(loss.error(grant.key()));
            }
        }
        let first = self.first();
        if self
            .0
            .end
            .is_some_and(|end| first.store.capabilities.clock.now() >= end)
        {
            return Err(Loss::MaxHold.error(first.key()));
        }
        if self.0.released.load(Ordering::SeqCst) {
            return Err(Loss::Released.error(first.key()));
        }
        Ok(())
    }

    pub(crate) fn mark_released(&self) {
        let is_news = !self.0.released.swap(true, Ordering::SeqCst);
        if is_news && self.0.is_listened_to.load(Ordering::SeqCst) {
            self.first().stir();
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
