//! Help for testing the code that uses a lock.

use super::Locker;

/// Takes a `memory://` store down, or brings it back with `false`.
///
/// While the store is down, every request to it fails with `Unavailable`.
///
/// - A waiter keeps trying, and gets the lock after the outage if its `wait` lasts that long.
/// - A release that fails has been carried out by the time that the store is back.
/// - A lease survives a short outage. It is lost just before the outage has lasted for its `ttl`.
///
/// The outage affects `locker` and its clones, and follows `tokio::time::pause`. On any other store
/// this changes nothing, and logs an error through `tracing`.
///
/// ```
/// use std::time::Duration;
/// use distlock::{ErrorKind, Locker};
///
/// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
/// let locker = Locker::connect("memory://").await?;
/// distlock::testing::set_down(&locker, true);
/// let error = locker.lock("report").wait(Duration::ZERO).await.unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Unavailable);
///
/// distlock::testing::set_down(&locker, false);
/// assert!(locker.lock("report").await?.is_held());
/// # Ok(()) }
/// ```
pub fn set_down(locker: &Locker, is_down: bool) {
    if !locker.0.backend.set_down(is_down) {
        tracing::error!("set_down has no effect, because this Locker's store is not memory://");
    }
}
