//! A claim: one handle's request for one lock on one session.
//!
//! The handle and the session's task share the claim. The task records the server's reply in it,
//! and the handle reads it to learn whether it holds the lock. Either of them can end it.
//!
//! ```text
//! Pending --granted--> Held --released, lost or unused--> Ended
//!    |                                                      ^
//!    +------------refused, released or failed---------------+
//! ```
//!
//! # Invariants
//!
//! - The state only moves forwards. A grant that arrives after the claim has ended does not revive
//!   it.
//! - A loss listener is called when the claim ends, or at once if it has already ended.
//! - The waker and the listener are called only after the claim's mutex has been unlocked.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::backend::LossListener;
use crate::backend::sql::dialect::ServerLock;

pub(crate) struct Claim {
    pub(super) lock: ServerLock,
    /// The `ttl`, rounded up to whole seconds. The session's idle timeout must be at least this.
    pub(super) ttl_secs: u64,
    pub(crate) kind: ClaimKind,
    inner: Mutex<Inner>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ClaimKind {
    /// The server grants or refuses the lock at once.
    Try,
    /// The statement blocks until the server grants the lock.
    Wait,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum ClaimState {
    #[default]
    Pending,
    Held,
    Ended,
}

/// The claim's mutex protects every field.
#[derive(Default)]
struct Inner {
    state: ClaimState,
    /// Whether there is a grant that `poll_granted` has not reported yet.
    has_notification: bool,
    /// When the claim was granted, or when its handle last sent a request as the holder.
    last_used: Option<Instant>,
    /// The task that waits in `poll_granted`.
    waker: Option<Waker>,
    /// Is set once the layers above have started a lease on this claim.
    listener: Option<Weak<dyn LossListener>>,
}

impl Claim {
    pub(crate) fn new(lock: ServerLock, ttl: Duration, kind: ClaimKind) -> Arc<Self> {
        Arc::new(Self {
            lock,
            ttl_secs: ttl.as_nanos().div_ceil(1_000_000_000) as u64,
            kind,
            inner: Mutex::default(),
        })
    }

    pub(crate) fn state(&self) -> ClaimState {
        self.inner.lock().state
    }

    /// Records that the server has granted the lock, and wakes the waiter.
    pub(super) fn grant(&self) {
        let mut inner = self.inner.lock();
        if inner.state == ClaimState::Pending {
            inner.state = ClaimState::Held;
            inner.has_notification = true;
            inner.last_used = Some(Instant::now());
        }
        let waker = inner.waker.take();
        drop(inner);
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Ends the claim, calls its loss listener, and returns its previous state. It sends nothing to
    /// the server.
    pub(crate) fn end(&self) -> ClaimState {
        let mut inner = self.inner.lock();
        let previous = std::mem::replace(&mut inner.state, ClaimState::Ended);
        let listener = inner.listener.take();
        drop(inner);
        if let Some(listener) = listener.and_then(|listener| listener.upgrade()) {
            listener.on_lost();
        }
        previous
    }

    /// Restarts the time that [`Self::end_if_unused`] measures. The handle calls this before each
    /// request that can start a lease, so that the claim is not ended during that lease.
    pub(crate) fn mark_used(&self) {
        self.inner.lock().last_used = Some(Instant::now());
    }

    /// Ends a claim that has been held for a whole `ttl` with no use and no lease, and returns
    /// whether it did. The caller must then unlock it.
    ///
    /// This happens when the waiter's future is no longer polled. Nothing else would free the lock,
    /// because the session's keep-alive statements prevent the idle timeout.
    pub(super) fn end_if_unused(&self) -> bool {
        let mut inner = self.inner.lock();
        let is_unused = inner.state == ClaimState::Held
            && inner.listener.is_none()
            && (inner.last_used).is_some_and(|at| at.elapsed().as_secs() >= self.ttl_secs);
        if is_unused {
            inner.state = ClaimState::Ended;
        }
        is_unused
    }

    /// Is ready once, after the grant.
    pub(crate) fn poll_granted(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut inner = self.inner.lock();
        inner.waker = Some(cx.waker().clone());
        match std::mem::take(&mut inner.has_notification) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    }

    pub(crate) fn on_loss(&self, listener: Weak<dyn LossListener>) {
        self.inner.lock().listener = Some(listener);
        // If the claim ended before the listener was stored, nothing has called it yet.
        if self.state() == ClaimState::Ended {
            self.end();
        }
    }
}
