//! The owner of a held lock.

use std::fmt;
use std::ops::Deref;
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::join_all;

use super::Lease;
use super::key_hold::KeyHold;
#[cfg(feature = "metrics")]
use super::metrics::HoldMetrics;
use crate::process::{Grant, OwnedGrant};
use crate::runtime::clock::CompactInstant;
use crate::runtime::wakers::isolated;
use crate::types::error::Error;

/// One hold for each key of a request, in the order of the keys.
pub(super) type KeyHolds = smallvec::SmallVec<[Arc<KeyHold>; 1]>;

/// A held lock, renewed until it is released or dropped. It derefs to its [`Lease`].
///
/// Dropping it releases in the background, from any thread, with or without a runtime.
///
/// A guard does not stop your code when the lease is lost. Calls that you make while you hold it do
/// not re-enter the lock, but wait for it. Use [`LockRequest::run`](crate::LockRequest::run) or the
/// attribute if you need either.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
/// # let locker = distlock::Locker::connect("memory://").await?;
/// let guard = locker.lock("coupon:7").await?;
/// assert!(guard.is_held());
/// guard.release().await?;
/// # Ok(()) }
/// ```
#[must_use = "the lock is released when the guard is dropped"]
pub struct Guard {
    lease: Lease,
    holds: KeyHolds,
    #[cfg(feature = "metrics")]
    metrics: Option<HoldMetrics>,
}

impl Guard {
    pub(super) fn new(holds: KeyHolds, reentered_until: Option<CompactInstant>) -> Self {
        let lease = Lease::new(&holds, reentered_until);
        Self {
            lease,
            holds,
            #[cfg(feature = "metrics")]
            metrics: None,
        }
    }

    #[cfg(feature = "metrics")]
    pub(super) fn with_metrics(mut self, metrics: HoldMetrics) -> Self {
        self.metrics = Some(metrics);
        self
    }

    pub(super) fn grants(&self) -> impl Iterator<Item = &Arc<Grant>> {
        self.holds.iter().map(|hold| hold.grant())
    }

    /// The grant, if the lock has one key and did not re-enter it.
    pub(super) fn sole_grant(&self) -> Option<&Grant> {
        match &self.holds[..] {
            [hold] if !hold.is_reentered() => Some(hold.grant()),
            _ => None,
        }
    }

    /// Ends the lease. This comes before the keys are released or handed off, so no clone of the
    /// lease says that it is held while someone else has the lock.
    fn end_lease(&mut self) {
        #[cfg(feature = "metrics")]
        if let Some(metrics) = self.metrics.take() {
            metrics.end(!self.lease.is_held());
        }
        self.lease.mark_released();
    }

    /// Releases the lock, and returns once it is free or has its next holder.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// locker.lock("job").await?.release().await?;
    /// assert_eq!(locker.status("job").await?, None);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `Lost` if the lock was no longer ours. `Unavailable` if the store did not answer; the
    /// release is then retried in the background.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the release goes on in the background.
    pub async fn release(self) -> Result<(), Error> {
        isolated(pin!(self.release_all())).await
    }

    async fn release_all(mut self) -> Result<(), Error> {
        let held = self.lease.check();
        self.end_lease();
        let is_single = self.holds.len() == 1;
        let mut grants = std::mem::take(&mut self.holds)
            .into_iter()
            .filter_map(KeyHold::into_last_grant);
        if !is_single {
            let releases = Box::pin(join_all(grants.map(OwnedGrant::release))).await;
            return held.and(releases.into_iter().collect());
        }
        match grants.next() {
            Some(grant) => held.and(grant.release().await),
            None => held,
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.end_lease();
    }
}

impl Deref for Guard {
    type Target = Lease;

    fn deref(&self) -> &Lease {
        &self.lease
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.lease).finish()
    }
}
