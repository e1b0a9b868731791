//! The contract of a store, and the stores that meet it.
//!
//! A store implements [`Backend`] and [`LockHandle`], and gets its URL scheme in `open.rs`. It
//! decides only who holds a key. Waiting, the timing of renewals, the loss of a lease and re-entry
//! are written once, in the layers above.
//!
//! # What every store must guarantee
//!
//! - It never grants a key to a handle while another handle holds it in a conflicting mode.
//! - It keeps a granted key for at least the [`Validity`] that it reported, unless the handle is
//!   released first.
//! - A renewal, a fence or a release affects the key only while that same handle holds it.
//! - After [`LockHandle::release`] has succeeded, nothing of the handle stays in the store beyond
//!   `keep`. That includes a key taken by an acquire whose reply never arrived.

#[cfg(feature = "etcd")]
mod etcd;
#[cfg(unix)]
mod file;
mod login;
mod memory;
mod open;
mod option_file;
#[cfg(feature = "redis")]
mod redis;
#[cfg(any(feature = "mysql", feature = "postgres"))]
mod sql;
mod timeout;
#[cfg(any(
    feature = "tls",
    feature = "etcd",
    feature = "mysql",
    feature = "postgres"
))]
mod tls;
mod url;
#[cfg(feature = "zookeeper")]
mod zookeeper;

use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use sha2::{Digest, Sha256};

pub(crate) use self::open::open;
use crate::runtime::clock::Clock;
use crate::types::diagnostic::Diagnostic;
use crate::types::error::{Error, Result};
use crate::types::options::LockOptions;
use crate::types::status::{Holder, Status};

const DEFAULT_PREFIX: &str = "lock:";

/// A request to a store.
///
/// It may be dropped at any await. It may also be started on one runtime and finished on another,
/// so it must not hold a timer of the runtime that polls it; `runtime::timeout::sleep` is safe.
pub(crate) type BackendFuture<'a, T> = BoxFuture<'a, Result<T>>;

/// One store, as one `Locker` sees it. Keys are passed without the prefix.
pub(crate) trait Backend: Send + Sync {
    /// What the layers above need to know about the store. It is read once.
    fn capabilities(&self) -> Capabilities;

    /// The name of the store, for the error of an operation that it does not support.
    fn name(&self) -> &'static str {
        "this store"
    }

    /// Checks that the store answers and accepts our credentials. It must apply its own timeout.
    fn ping(&self) -> BackendFuture<'_, ()>;

    /// Fails with `Unsupported` if this store cannot honour one of the options.
    fn supports(&self, _options: &LockOptions) -> Result<()> {
        Ok(())
    }

    /// Makes a handle with a new identity. It sends nothing to the store.
    fn handle(&self, key: &Arc<str>, options: &LockOptions) -> Arc<dyn LockHandle>;

    /// Who holds `key`, or `None` if it is free.
    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>>;

    /// The held locks whose keys begin with `start`, in any order. This may take many requests, so
    /// it must apply its own timeout to each.
    fn list<'a>(&'a self, _start: &'a str) -> BackendFuture<'a, Vec<Status>> {
        Box::pin(async { Err(Error::unsupported("list", self.name())) })
    }

    /// Takes the key from whoever holds it, and returns its status from just before. It must never
    /// take the key from the next holder. So its request either names the holders that it removes, or is
    /// not sent again once it may have run.
    fn force_release<'a>(&'a self, _key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async { Err(Error::unsupported("force_release", self.name())) })
    }

    /// The store's settings that matter to locks, for `distlock doctor`.
    fn diagnose(&self) -> BackendFuture<'_, Vec<Diagnostic>> {
        Box::pin(async { Ok(Vec::new()) })
    }

    /// Begins or ends a simulated outage. It returns false if the store cannot simulate one.
    fn set_down(&self, _is_down: bool) -> bool {
        false
    }
}

/// One owner's handle on one key, from its first request to its release.
///
/// Any request may be repeated after a timeout, so each must be safe to run twice. Once `release`
/// has been called, `try_acquire` is not called again. An earlier acquire may still be in flight
/// then, and a renewal or a fence may run beside the release.
pub(crate) trait LockHandle: Send + Sync {
    /// Tries once to acquire the key. With `enqueue`, a handle that is refused also takes a place
    /// in the store's queue, or keeps the one that it has.
    fn try_acquire(self: Arc<Self>, enqueue: bool) -> BackendFuture<'static, AcquireResult>;

    /// Tries once for a caller that can wait, but not for this handle. The handle takes no place in the
    /// store's queue. Unlike a caller's only try, this must not take a free key ahead of a waiter that it
    /// could starve.
    fn try_acquire_early(self: Arc<Self>) -> BackendFuture<'static, AcquireResult> {
        self.try_acquire(false)
    }

    /// Is ready once for each notification that the store sends to this handle while it waits.
    ///
    /// A notification is only a reason to call `try_acquire` again. It never grants the key.
    fn poll_notification(&self, _cx: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }

    /// It is false while a store that [is fair](Capabilities::is_fair) cannot queue this process's
    /// waiters, which the store may only find out when it connects.
    fn can_enqueue(&self) -> bool {
        true
    }

    /// Whether other processes were queued for the key when the store granted it. When in doubt,
    /// this is false.
    fn has_waiters(&self) -> bool {
        false
    }

    /// The longest `ttl` that the store honours for this handle. It is read after the grant, also
    /// under mutexes of the layer above, so it must not wait for anything that calls that layer.
    fn max_ttl(&self) -> Duration {
        Duration::MAX
    }

    /// Is called once, after the grant. A store that can see a loss before the next renewal does,
    /// such as by a closed session, reports it to `listener`.
    fn on_loss(&self, _listener: Weak<dyn LossListener>) {}

    /// Makes the key last for at least `expiry` from now, and returns whether it is still ours.
    ///
    /// It must never shorten the key's life, because renewals can reach the store out of order.
    fn renew(&self, expiry: Duration) -> BackendFuture<'_, bool>;

    /// Makes the key stay taken for at least `min_hold` even if this process is killed, and returns
    /// whether it is still ours.
    fn set_min_hold(&self, min_hold: Duration) -> BackendFuture<'_, bool> {
        self.renew(min_hold)
    }

    /// The next fencing number, or `None` if the key is no longer ours.
    fn fence(&self) -> BackendFuture<'_, Option<u64>>;

    /// Leaves the store's queue, and frees the key once `keep` has passed. It returns whether the
    /// key was ours. It is also called for a handle that gave up waiting.
    fn release(self: Arc<Self>, keep: Duration) -> BackendFuture<'static, bool>;

    /// Whether a release that has failed could still succeed. It cannot if only one session may
    /// release the key, and that session has ended.
    fn can_retry_release(&self) -> bool {
        true
    }

    /// Whether the store may have anything of this handle: the key, a place in its queue, or an
    /// acquire that is still in flight. When in doubt, this is true.
    fn needs_release(&self) -> bool;
}

/// Is told when a store finds that a handle no longer holds its key.
pub(crate) trait LossListener: Send + Sync {
    /// May be called from any thread and more than once. It wakes tasks, so the store must not hold
    /// a mutex of its own. The exception is a call from within `release`, which does nothing.
    fn on_lost(self: Arc<Self>);
}

/// The ways in which stores differ for the layers above.
#[derive(Clone, Copy)]
pub(crate) struct Capabilities {
    /// Whether the store serves waiting processes in order. If it does not, a process pauses after
    /// a release before it acquires the key again, so that the others get a turn.
    pub(crate) is_fair: bool,
    /// Whether the store works without a server. Its grants then never expire, and a release is
    /// first tried on the thread that drops the lock.
    pub(crate) is_serverless: bool,
    /// Whether a request always wakes its caller within the request timeout, even if no reply has
    /// come. The caller can then leave its own timer unset until it is woken.
    pub(crate) wakes_before_timeout: bool,
    /// Whether a release may be polled from within its own waker. For that, the store and the libraries
    /// that it uses must call no waker while they hold a mutex.
    pub(crate) allows_poll_in_waker: bool,
    /// The clock on which the store's leases are measured.
    pub(crate) clock: Clock,
}

impl Capabilities {
    /// The capabilities of an ordinary store with a server.
    fn server(is_fair: bool) -> Self {
        Self {
            is_fair,
            is_serverless: false,
            wakes_before_timeout: false,
            allows_poll_in_waker: false,
            clock: Clock::Monotonic,
        }
    }
}

/// The result of one [`LockHandle::try_acquire`].
pub(crate) enum AcquireResult {
    Granted(Validity),
    Busy {
        /// One of the holders, if the store tells.
        holder: Option<Holder>,
        /// When to try again if no notification comes first. With `None`, the caller polls with
        /// its own backoff.
        retry: Option<Duration>,
    },
}

/// How long a grant can be relied on without a renewal.
#[derive(Clone, Copy)]
pub(crate) enum Validity {
    /// The store keeps the key for at least `lease` from `sent`.
    Until {
        /// A time before the store started the lease, such as when the request was sent. It must
        /// not be the time of the reply, which may have been delayed.
        sent: Instant,
        lease: Duration,
    },
    /// The store keeps the key until it is released.
    Unlimited,
}

impl Validity {
    /// Whether enough of the lease is left to start a body and still renew in time.
    pub(crate) fn is_usable(&self) -> bool {
        match *self {
            Self::Until { sent, lease } => sent.elapsed() < lease * 2 / 3,
            Self::Unlimited => true,
        }
    }
}

/// A name of fixed length for any key, so that a user's text never reaches a path or a statement.
#[cfg_attr(
    not(unix),
    allow(dead_code, reason = "the other stores that use it are optional")
)]
fn digest(prefix: &str, key: &str) -> [u8; 32] {
    let hasher = Sha256::new().chain_update(prefix).chain_update(key);
    hasher.finalize().into()
}
