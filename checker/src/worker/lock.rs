//! One interface to the lock under test, which is either distlock or a deliberately broken lock.

use std::time::Instant;

use anyhow::Result;
use distlock::{Error, ErrorKind, Guard, Locker};

use super::broken::{BrokenGuard, BrokenLock, Flaw};
use crate::wait::{HARD_LIMIT, POLL_INTERVAL};
use crate::workload::Kind;

pub enum AnyLocker {
    Real(Locker),
    Broken(BrokenLock),
}

pub enum AnyGuard {
    Real(Guard),
    Broken(BrokenGuard),
}

/// Returns whether contention or a fault can explain the error. Any other error ends the worker.
fn is_expected(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::Busy | ErrorKind::Lost | ErrorKind::Unavailable
    )
}

/// Turns an expected error into `None`.
fn ignore_expected<T>(result: Result<T, Error>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if is_expected(&error) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Connects to the store, and waits for one that is too slow to reply within the request timeout.
pub async fn connect(url: &str) -> Result<Locker> {
    let start = Instant::now();
    loop {
        match Locker::connect(url).await {
            Err(error) if is_expected(&error) && start.elapsed() < HARD_LIMIT => {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            result => return Ok(result?),
        }
    }
}

impl AnyLocker {
    pub async fn connect(url: &str, flaw: Option<Flaw>) -> Result<Self> {
        Ok(match flaw {
            Some(flaw) => Self::Broken(BrokenLock::connect(url, flaw).await?),
            None => Self::Real(connect(url).await?),
        })
    }

    /// Returns `None` if contention or a fault prevented it.
    pub async fn acquire(&self, kind: Kind, keys: &[String]) -> Result<Option<AnyGuard>> {
        Ok(match self {
            Self::Real(locker) => {
                ignore_expected(kind.request(locker, keys).await)?.map(AnyGuard::Real)
            }
            Self::Broken(lock) => lock
                .acquire(&keys[0], kind.wait())
                .await?
                .map(AnyGuard::Broken),
        })
    }
}

impl AnyGuard {
    pub fn is_held(&self) -> bool {
        match self {
            Self::Real(guard) => guard.is_held(),
            Self::Broken(guard) => guard.is_held(),
        }
    }

    /// Returns `None` if the lock was lost or the store cannot be reached.
    pub async fn fence(&self, key: &str) -> Result<Option<u64>> {
        match self {
            Self::Real(guard) => ignore_expected(guard.fence_key(key).await),
            Self::Broken(guard) => guard.fence().await.map(Some),
        }
    }

    pub async fn release(self) -> Result<()> {
        match self {
            Self::Real(guard) => ignore_expected(guard.release().await).map(drop),
            Self::Broken(guard) => guard.release().await,
        }
    }

    /// Releases by dropping the guard. The broken lock has no `Drop`, so it releases explicitly.
    pub async fn release_by_drop(self) -> Result<()> {
        match self {
            Self::Real(_) => Ok(()),
            Self::Broken(guard) => guard.release().await,
        }
    }
}
