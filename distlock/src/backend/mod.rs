//! What a store must do. Waiting, renewal, loss and re-entry are written once, above this.

mod file;
mod memory;
pub(crate) mod open;
#[cfg(feature = "redis")]
mod redis;
#[cfg(any(feature = "mysql", feature = "postgres"))]
mod sql;
#[cfg(any(feature = "tls", feature = "postgres"))]
mod tls;
mod url;
#[cfg(feature = "zookeeper")]
mod zookeeper;

use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use sha2::{Digest, Sha256};

use crate::runtime::clock::Clock;
use crate::types::diagnostic::Diagnostic;
use crate::types::error::Result;
use crate::types::options::LockOptions;
use crate::types::status::{Holder, Status};

const DEFAULT_PREFIX: &str = "lock:";

/// May be dropped at any await, or polled on from another runtime, so it holds no timer.
pub(crate) type BackendFuture<'a, T> = BoxFuture<'a, Result<T>>;

pub(crate) trait Backend: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// Checks, in bounded time, that the store answers and accepts us.
    fn ping(&self) -> BackendFuture<'_, ()>;

    /// Refuses terms that this store cannot honour.
    fn supports(&self, _terms: &LockOptions) -> Result<()> {
        Ok(())
    }

    fn handle(&self, key: &Arc<str>, options: &LockOptions) -> Arc<dyn LockHandle>;

    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>>;

    /// The held locks whose keys begin with `start`, in any order. It may
    /// take many requests, each in bounded time.
    fn list<'a>(&'a self, start: &'a str) -> BackendFuture<'a, Vec<Status>>;

    /// Takes the key from whoever holds it, and tells who that was.
    fn force_release<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>>;

    /// What the store shows of its setup, beyond answering.
    fn diagnose(&self) -> BackendFuture<'_, Vec<Diagnostic>> {
        Box::pin(async { Ok(Vec::new()) })
    }
}

/// A lease, for a store that can see a loss before the next renewal does.
pub(crate) trait LossListener: Send + Sync {
    fn on_lost(self: Arc<Self>);
}

/// One attempt at one key, under an identity of its own, from the first ask to the release.
/// Every method is safe to call twice, and none but `release` is called after `release`.
pub(crate) trait LockHandle: Send + Sync {
    /// Tries to take the key. With `join`, also takes or keeps a place in the store's queue.
    fn try_acquire(self: Arc<Self>, join: bool) -> BackendFuture<'static, AcquireResult>;

    /// Ready once for each time that the store calls a waiting ticket. A call is only a reason to
    /// ask again, since only the answer to an ask grants a key.
    fn poll_notification(&self, _cx: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }

    /// Once it is granted, the longest `ttl` that the store honours.
    fn max_ttl(&self) -> Duration {
        Duration::MAX
    }

    /// Called once, after the grant.
    fn on_loss(&self, _lease: Weak<dyn LossListener>) {}

    /// Makes the key last for at least `expiry`. It never brings the expiry forward, because a
    /// renewal can reach the store after a later one. False if the key is not ours.
    fn renew(&self, expiry: Duration) -> BackendFuture<'_, bool>;

    /// Makes the key stay taken for at least `min_hold`, even if this process is killed. False if
    /// the key is not ours.
    fn set_min_hold(&self, min_hold: Duration) -> BackendFuture<'_, bool> {
        self.renew(min_hold)
    }

    /// The next fencing number. `None` if the key is not ours.
    fn fence(&self) -> BackendFuture<'_, Option<u64>>;

    /// Leaves the queue, and frees the key after `keep`. False if it was not ours.
    fn release(&self, keep: Duration) -> BackendFuture<'_, bool>;

    /// Whether the store certainly has nothing of this ticket, so that it needs no release.
    fn needs_release(&self) -> bool;
}

#[derive(Clone, Copy)]
pub(crate) struct Capabilities {
    /// Whether the store serves processes in order.
    pub(crate) is_fair: bool,
    /// Whether there is no server: grants never expire, and a release ends at its first poll.
    pub(crate) is_serverless: bool,
    /// Whether a request wakes its caller within the request timeout, with an answer or without.
    pub(crate) nudges: bool,
    pub(crate) clock: Clock,
}

impl Capabilities {
    fn server(is_fair: bool) -> Self {
        Self {
            is_fair,
            is_serverless: false,
            nudges: false,
            clock: Clock::Monotonic,
        }
    }
}

pub(crate) enum AcquireResult {
    Granted(Validity),
    Busy {
        holder: Option<Holder>,
        /// When to ask again if no call comes; `None` to spin.
        retry: Option<Duration>,
    },
}

#[derive(Clone, Copy)]
pub(crate) enum Validity {
    /// The store keeps the key for at least `lease` from `sent`.
    Until {
        sent: Instant,
        lease: Duration,
    },
    Unlimited,
}

impl Validity {
    /// Whether enough is left to start a body and renew in time.
    pub(crate) fn is_usable(&self) -> bool {
        match *self {
            Self::Until { sent, lease } => sent.elapsed() < lease * 2 / 3,
            Self::Unlimited => true,
        }
    }
}

/// A name of one length for any key, so that no text reaches a path or a statement.
fn digest(prefix: &str, key: &str) -> [u8; 32] {
    let hasher = Sha256::new().chain_update(prefix).chain_update(key);
    hasher.finalize().into()
}
