//! One handle's entry, from its creation to its deletion.
//!
//! # Algorithm
//!
//! `acquire.rs` creates the entry and waits until it is a holder. `hold.rs` renews it and gives out
//! fencing numbers, and `release.rs` deletes it. Each has its own invariants.
//!
//! Entries that share a lease join it at different times, so a later one gets less than its full length. So a
//! lease is granted for `ttl`, and a holder counts on nine tenths of that. One lease then serves all who come
//! within a tenth of `ttl`, and no entry outlasts its `ttl` on account of another.
//!
//! # Invariants
//!
//! - A handle has at most one entry. A later handle may use the same name, so each request that changes an
//!   existing entry also names one of its revisions.
//! - An entry always has a lease, which nothing extends. So it goes by itself unless its handle moves it.
//! - Every request runs on the background thread, and goes on if its caller is dropped.
//! - Acquires and releases run one at a time, and no acquire starts after a release.

mod acquire;
mod hold;
mod release;

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prost::bytes::Bytes;

use self::acquire::Waiting;
use super::format::split;
use super::grpc::{Cause, Failure, Outcome};
use super::leases::{Lease, round_up};
use super::names::EntryName;
use super::proto::TxnRequest;
use super::store::Store;
use crate::backend::{AcquireResult, BackendFuture, LockHandle};
use crate::runtime::thread;
use crate::types::error::{Error, Result};
use crate::types::options::LockOptions;

/// A lease for a `min_hold` or for the end of a `max_hold` is requested at least this much longer than
/// it is needed, so that others can share it.
const MIN_SHARING_TIME: Duration = Duration::from_millis(250);

/// Each request on the background thread has a reference of its own to the inner part.
pub(super) struct EtcdHandle(Arc<Inner>);

struct Inner {
    store: Arc<Store>,
    name: Arc<EntryName>,
    options: LockOptions,
    /// Is held for the whole of an acquire or a release, so that neither overtakes the other.
    operation_lock: tokio::sync::Mutex<()>,
    state: Mutex<HandleState>,
}

/// The handle's mutex protects all of this, and is never held across an await.
struct HandleState {
    /// The longest lease that the layers above may count on. Only an acquire changes it.
    max_ttl: Duration,
    /// Whether `try_acquire` has been called. It is set before the acquire is spawned.
    has_tried: bool,
    /// The revision at which our entry was created, as the last acquire saw it, or 0 if it saw none.
    created: i64,
    /// If a request that creates the entry may still be on its way, the latest lease that one names.
    lease_in_doubt: Option<Lease>,
    /// Is set between two tries of a waiter that has a place in the queue.
    waiting: Option<Box<Waiting>>,
    /// Is set by the grant.
    held: Option<Held>,
    is_released: bool,
}

/// The entry of a handle that has been granted the lock.
struct Held {
    create_revision: i64,
    /// The time of the grant on the wall clock, for `status`.
    since: Duration,
    /// The latest lease that the entry is known to have had.
    lease: Lease,
    /// The later leases to which a renewal may have moved it.
    next_leases: Vec<Lease>,
}

impl EtcdHandle {
    pub(super) fn new(store: Arc<Store>, key: &str, options: &LockOptions) -> Self {
        Self(Arc::new(Inner {
            name: Arc::new(store.names.entry(key)),
            store,
            options: *options,
            operation_lock: Default::default(),
            state: Mutex::new(HandleState {
                max_ttl: options.ttl.min(counted_part(round_up(options.ttl))),
                has_tried: false,
                created: 0,
                lease_in_doubt: None,
                waiting: None,
                held: None,
                is_released: false,
            }),
        }))
    }
}

/// How much of a new lease a holder counts on.
fn counted_part(lease: Duration) -> Duration {
    lease - lease / 10
}

impl Inner {
    fn key(&self) -> &Bytes {
        &self.name.key
    }

    fn directory(&self) -> Bytes {
        split(self.key()).0
    }

    fn max_ttl(&self) -> Duration {
        self.state.lock().max_ttl
    }

    /// A lease that lasts for `expiry` after `from`, unless the server grants less.
    async fn lease_for(&self, from: Instant, expiry: Duration) -> Result<Lease> {
        let longest = match expiry == self.max_ttl() {
            true => round_up(self.options.ttl),
            false => round_up(expiry + MIN_SHARING_TIME),
        };
        self.store.leases.get(from, expiry, longest).await
    }

    /// Runs a transaction that puts a key on a lease. It returns `None`, and has had no effect, if that
    /// lease has been revoked or has expired. The caller can then try with another.
    async fn run_with_lease(
        &self,
        subject: Bytes,
        request: TxnRequest,
    ) -> Result<Option<Outcome>, Failure> {
        match self.store.batcher.run(subject, request).await {
            Ok(outcome) => Ok(Some(outcome)),
            Err(Failure {
                cause: Cause::LeaseNotFound,
                ..
            }) => {
                self.store.leases.forget_all();
                Ok(None)
            }
            Err(failure) => Err(failure),
        }
    }
}

/// How many transactions one call may run. It needs more than three only if others get in its way.
const MAX_STEPS: usize = 8;

fn too_many_steps() -> Error {
    Error::unavailable("the lock's entry or its lease keeps changing in etcd")
}

fn lease_too_short(needed: Duration) -> Error {
    Error::unavailable(format!("etcd granted a lease of less than {needed:?}"))
}

impl LockHandle for EtcdHandle {
    fn try_acquire(self: Arc<Self>, enqueue: bool) -> BackendFuture<'static, AcquireResult> {
        let inner = self.0.clone();
        inner.state.lock().has_tried = true;
        Box::pin(thread::run(async move { inner.acquire(enqueue).await }))
    }

    fn poll_notification(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.0.poll_turn(cx)
    }

    fn max_ttl(&self) -> Duration {
        self.0.max_ttl()
    }

    fn renew(&self, expiry: Duration) -> BackendFuture<'_, bool> {
        let inner = self.0.clone();
        Box::pin(thread::run(async move { inner.renew(expiry).await }))
    }

    fn fence(&self) -> BackendFuture<'_, Option<u64>> {
        let inner = self.0.clone();
        Box::pin(thread::run(async move { inner.fence().await }))
    }

    fn release(self: Arc<Self>, keep: Duration) -> BackendFuture<'static, bool> {
        let inner = self.0.clone();
        inner.state.lock().is_released = true;
        Box::pin(thread::run(async move { inner.release(keep).await }))
    }

    fn needs_release(&self) -> bool {
        self.0.state.lock().has_tried
    }
}
