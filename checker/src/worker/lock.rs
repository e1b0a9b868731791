//! The lock under test: distlock, or a broken one that shows that the checker can fail.

use anyhow::Result;
use distlock::{ErrorKind, Guard, Locker};

use super::broken::{BrokenGuard, BrokenLock, Flaw};
use crate::workload::Kind;

const CONNECT_ATTEMPTS: usize = 5;

pub enum Locks {
    Real(Locker),
    Broken(BrokenLock),
}

pub enum Held {
    Real(Guard),
    Broken(BrokenGuard),
}

/// `None` for an error that contention or a fault explains. Any other ends the worker.
fn tolerate<T>(result: Result<T, distlock::Error>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) => match error.kind() {
            ErrorKind::Busy | ErrorKind::Lost | ErrorKind::Unavailable => Ok(None),
            _ => Err(error.into()),
        },
    }
}

impl Locks {
    pub async fn connect(url: &str, flaw: Option<Flaw>) -> Result<Self> {
        if let Some(flaw) = flaw {
            return Ok(Self::Broken(BrokenLock::connect(url, flaw).await?));
        }
        for _ in 1..CONNECT_ATTEMPTS {
            if let Some(locker) = tolerate(Locker::connect(url).await)? {
                return Ok(Self::Real(locker));
            }
        }
        Ok(Self::Real(Locker::connect(url).await?))
    }

    pub async fn take(&self, kind: Kind, keys: &[String]) -> Result<Option<Held>> {
        Ok(match self {
            Self::Real(locker) => tolerate(kind.request(locker, keys).await)?.map(Held::Real),
            Self::Broken(lock) => lock.take(&keys[0], kind.wait()).await?.map(Held::Broken),
        })
    }
}

impl Held {
    pub fn is_held(&self) -> bool {
        match self {
            Self::Real(guard) => guard.is_held(),
            Self::Broken(guard) => guard.is_held(),
        }
    }

    pub async fn fence(&self, key: &str) -> Result<Option<u64>> {
        match self {
            Self::Real(guard) => tolerate(guard.fence_key(key).await),
            Self::Broken(guard) => guard.fence().await.map(Some),
        }
    }

    pub async fn release(self) -> Result<()> {
        match self {
            Self::Real(guard) => tolerate(guard.release().await).map(drop),
            Self::Broken(guard) => guard.release().await,
        }
    }

    /// Leaves the release to `Drop`, where the lock has one.
    pub async fn abandon(self) -> Result<()> {
        match self {
            Self::Real(_) => Ok(()),
            Self::Broken(guard) => guard.release().await,
        }
    }
}
