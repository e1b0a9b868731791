//! The owner of a held lock.
//!
//! A call has one guard, and [`Lease::keep`] makes more. All of them share the lease and the holds.
//! The last one to go ends the lease, and then releases the keys.

use std::fmt;
use std::ops::Deref;
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::join_all;

use super::Lease;
use super::key_hold::KeyHold;
use crate::process::{Grant, LockerState, OwnedGrant};
use crate::runtime::blocking::block_on;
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
    /// Whether the lease counts this guard. It does so until the guard is released or dropped.
    is_counted: bool,
    pub(super) body: BodyState,
}

/// The state of the body that runs under a guard. It is kept here because it fits in the guard's
/// padding, which makes the future of each locked function smaller.
#[derive(Default)]
pub(super) struct BodyState {
    /// Whether the body is at an await, so that dropping the guard now cuts it short.
    #[cfg_attr(not(feature = "metrics"), allow(dead_code))]
    pub(super) is_suspended: bool,
    pub(super) has_started: bool,
    pub(super) cancel_on_loss: bool,
}

impl Guard {
    pub(super) fn new(holds: KeyHolds, reentered_until: Option<CompactInstant>) -> Self {
        Self::of(Lease::new(&holds, reentered_until), Some(holds))
    }

    /// The guard of a call that has no key. A drain of `locker` waits for it.
    pub(super) fn without_key(locker: Option<Arc<LockerState>>) -> Self {
        Self::of(Lease::without_key(locker), Some(KeyHolds::new()))
    }

    /// With `holds`, the lease must have counted this guard. Without them, the guard holds nothing.
    pub(super) fn of(lease: Lease, holds: Option<KeyHolds>) -> Self {
        Self {
            lease,
            is_counted: holds.is_some(),
            holds: holds.unwrap_or_default(),
            body: BodyState::default(),
        }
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

    /// Ends the lease if this is its last guard. This comes before the keys are released or handed
    /// off, so no clone of the lease says that it is held while someone else has the lock.
    fn leave_lease(&mut self) {
        if std::mem::take(&mut self.is_counted) {
            #[cfg(feature = "metrics")]
            if self.body.is_suspended {
                self.lease.count_cancelled_body();
            }
            self.lease.remove_guard();
        }
    }

    /// Releases the lock, and returns once it is free or has its next holder. If another guard from
    /// [`Lease::keep`] still exists, the lock stays held and this returns at once. So it does
    /// if this process [keeps its turn](crate::LockerBuilder::local_handoff) for your next call.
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
    /// `Lost` if the lock was no longer ours, or if the SQL connection that held it broke.
    /// `Unavailable` if the store did not answer; the release then goes on in the background for as
    /// long as it can still succeed.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the release goes on in the background.
    pub async fn release(self) -> Result<(), Error> {
        isolated(pin!(self.release_all())).await
    }

    /// [`release`](Self::release) for code that is not async. It blocks the thread, and needs no
    /// runtime.
    ///
    /// ```
    /// # fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::builder("memory://").connect_lazy()?;
    /// let guard = locker.lock("job").blocking()?;
    /// guard.release_blocking()?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As for `release`.
    pub fn release_blocking(self) -> Result<(), Error> {
        block_on(self.release())
    }

    async fn release_all(mut self) -> Result<(), Error> {
        let held = self.lease.check();
        self.leave_lease();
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
        self.leave_lease();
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
