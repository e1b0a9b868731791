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
use crate::types::diagnostic::Finding;
use crate::types::error::Result;
use crate::types::options::Terms;
use crate::types::status::{Holder, Status};

const DEFAULT_PREFIX: &str = "lock:";

/// May be dropped at any await, or polled on from another runtime, so it holds no timer.
pub(crate) type Reply<'a, T> = BoxFuture<'a, Result<T>>;

pub(crate) trait Backend: Send + Sync {
    fn profile(&self) -> Profile;

    /// Checks, in bounded time, that the store answers and accepts us.
    fn probe(&self) -> Reply<'_, ()>;

    /// Refuses terms that this store cannot honour.
    fn supports(&self, _terms: &Terms) -> Result<()> {
        Ok(())
    }

    fn ticket(&self, key: &Arc<str>, terms: &Terms) -> Arc<dyn Ticket>;

    fn status<'a>(&'a self, key: &'a str) -> Reply<'a, Option<Status>>;

    /// The held locks whose keys begin with `start`, in any order. It may
    /// take many requests, each in bounded time.
    fn list<'a>(&'a self, start: &'a str) -> Reply<'a, Vec<Status>>;

    /// Takes the key from whoever holds it, and tells who that was.
    fn evict<'a>(&'a self, key: &'a str) -> Reply<'a, Option<Status>>;

    /// What the store shows of its setup, beyond answering.
    fn examine(&self) -> Reply<'_, Vec<Finding>> {
        Box::pin(async { Ok(Vec::new()) })
    }
}

/// A lease, for a store that can see a loss before the next renewal does.
pub(crate) trait Revocable: Send + Sync {
    fn revoke(self: Arc<Self>);
}

/// One attempt at one key, under an identity of its own, from the first ask to the release.
/// Every method is safe to call twice, and none but `release` is called after `release`.
pub(crate) trait Ticket: Send + Sync {
    /// Tries to take the key. With `join`, also takes or keeps a place in the store's queue.
    fn ask(self: Arc<Self>, join: bool) -> Reply<'static, Answer>;

    /// Ready once for each time that the store calls a waiting ticket. A call is only a reason to
    /// ask again, since only the answer to an ask grants a key.
    fn poll_call(&self, _cx: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }

    /// Once it is granted, the longest `ttl` that the store honours.
    fn longest_lease(&self) -> Duration {
        Duration::MAX
    }

    /// Called once, after the grant.
    fn watch(&self, _lease: Weak<dyn Revocable>) {}

    /// Makes the key last for at least `expiry`. It never brings the expiry forward, because a
    /// renewal can reach the store after a later one. False if the key is not ours.
    fn renew(&self, expiry: Duration) -> Reply<'_, bool>;

    /// Makes the key stay taken for at least `min_hold`, even if this process is killed. False if
    /// the key is not ours.
    fn keep_for(&self, min_hold: Duration) -> Reply<'_, bool> {
        self.renew(min_hold)
    }

    /// The next fencing number. `None` if the key is not ours.
    fn fence(&self) -> Reply<'_, Option<u64>>;

    /// Leaves the queue, and frees the key after `keep`. False if it was not ours.
    fn release(&self, keep: Duration) -> Reply<'_, bool>;

    /// Whether the store certainly has nothing of this ticket, so that it needs no release.
    fn left_nothing(&self) -> bool;
}

#[derive(Clone, Copy)]
pub(crate) struct Profile {
    /// Whether the store serves processes in order.
    pub(crate) queues: bool,
    /// Whether there is no server: grants never expire, and a release ends at its first poll.
    pub(crate) in_process: bool,
    /// Whether a request wakes its caller within the request timeout, with an answer or without.
    pub(crate) nudges: bool,
    pub(crate) clock: Clock,
}

impl Profile {
    fn server(queues: bool) -> Self {
        Self {
            queues,
            in_process: false,
            nudges: false,
            clock: Clock::Monotonic,
        }
    }
}

pub(crate) enum Answer {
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
