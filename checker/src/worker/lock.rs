//! One interface to the lock under test, which is either distlock or a deliberately broken lock.

use std::time::Instant;

use anyhow::{Result, ensure};
use distlock::{Error, ErrorKind, Lease, Locker};

use super::broken::{BrokenGuard, BrokenLock, Flaw};
use crate::newer_api;
use crate::wait::{HARD_LIMIT, POLL_INTERVAL};

pub enum AnyLocker {
    Real(Locker),
    Broken(BrokenLock),
}

/// A body's view of its lock.
pub trait AnyLease {
    fn is_held(&self) -> bool;

    /// Returns `None` if the lock was lost or the store cannot be reached.
    async fn fence(&self, key: &str) -> Result<Option<u64>>;

    /// Fails if the lease has ended by a release, and not by a loss.
    async fn ensure_not_released(&self) -> Result<()> {
        Ok(())
    }
}

/// Returns whether contention or a fault can explain the error. Any other error ends the worker.
fn is_expected(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::Busy | ErrorKind::Lost | ErrorKind::Unavailable
    )
}

/// Turns an expected error into `None`.
pub fn ignore_expected<T>(result: Result<T, Error>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if is_expected(&error) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Connects to the store, and waits for one that is too slow to reply within the request timeout.
pub async fn connect(url: &str, await_release: bool) -> Result<Locker> {
    let start = Instant::now();
    loop {
        let builder = match await_release {
            true => Locker::builder(url),
            false => newer_api::without_awaiting_releases(Locker::builder(url)),
        };
        match builder.connect().await {
            Err(error) if is_expected(&error) && start.elapsed() < HARD_LIMIT => {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            result => return Ok(result?),
        }
    }
}

impl AnyLocker {
    pub async fn connect(url: &str, flaw: Option<Flaw>, await_release: bool) -> Result<Self> {
        Ok(match flaw {
            Some(flaw) => Self::Broken(BrokenLock::connect(url, flaw).await?),
            None => Self::Real(connect(url, await_release).await?),
        })
    }
}

impl AnyLease for Lease {
    fn is_held(&self) -> bool {
        Lease::is_held(self)
    }

    async fn fence(&self, key: &str) -> Result<Option<u64>> {
        ignore_expected(self.fence_key(key).await)
    }

    async fn ensure_not_released(&self) -> Result<()> {
        // The fence of a lease that has ended fails with the reason, and makes no request.
        if !Lease::is_held(self)
            && let Err(reason) = Lease::fence(self).await
        {
            let is_released = reason.to_string().contains("it was released");
            ensure!(!is_released, "a lock was released before its body ended");
        }
        Ok(())
    }
}

impl AnyLease for BrokenGuard {
    fn is_held(&self) -> bool {
        BrokenGuard::is_held(self)
    }

    async fn fence(&self, _key: &str) -> Result<Option<u64>> {
        BrokenGuard::fence(self).await.map(Some)
    }
}
