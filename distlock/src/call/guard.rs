use std::fmt;
use std::ops::Deref;
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::join_all;

use super::key_hold::Seat;
use super::lease::Lease;
use crate::process::grant::{Grant, Hold};
use crate::runtime::clock::CompactInstant;
use crate::runtime::wakers::isolated;
use crate::types::error::Error;

pub(crate) type Seats = smallvec::SmallVec<[Arc<Seat>; 1]>;

/// A held lock, renewed until it is released or dropped. It derefs to its [`Lease`].
///
/// Dropping it releases in the background, from any thread, with or without a runtime.
///
/// A guard does not stop your code when the lease is lost, and calls made while you hold it do not
/// re-enter. [`LockRequest::run`](crate::LockRequest::run) and the attribute do both.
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
    seats: Seats,
    #[cfg(feature = "metrics")]
    meter: Option<crate::call::metrics::Holding>,
}

impl Guard {
    pub(crate) fn new(seats: Seats, end: Option<CompactInstant>) -> Self {
        let lease = Lease::new(&seats, end);
        Self {
            lease,
            seats,
            #[cfg(feature = "metrics")]
            meter: None,
        }
    }

    #[cfg(feature = "metrics")]
    pub(crate) fn metered(mut self, meter: crate::call::metrics::Holding) -> Self {
        self.meter = Some(meter);
        self
    }

    pub(crate) fn grants(&self) -> impl Iterator<Item = &Arc<Grant>> {
        self.seats.iter().map(|seat| seat.grant())
    }

    /// The grant, if the lease ends with it and no caller's body shares it.
    pub(crate) fn sole_grant(&self) -> Option<&Grant> {
        match &self.seats[..] {
            [seat] if !seat.is_nested() => Some(seat.grant()),
            _ => None,
        }
    }

    /// Ends the lease, before the store hears of that.
    fn close(&mut self) {
        #[cfg(feature = "metrics")]
        if let Some(meter) = self.meter.take() {
            meter.end(!self.lease.is_held());
        }
        self.lease.mark_released();
    }

    /// Releases the lock, and returns once it is free or with its next holder.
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
        self.close();
        let is_single = self.seats.len() == 1;
        let mut holds = std::mem::take(&mut self.seats)
            .into_iter()
            .filter_map(Seat::leave);
        if !is_single {
            let releases = Box::pin(join_all(holds.map(Hold::release))).await;
            return held.and(releases.into_iter().collect());
        }
        match holds.next() {
            Some(hold) => held.and(hold.release().await),
            None => held,
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.close();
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
