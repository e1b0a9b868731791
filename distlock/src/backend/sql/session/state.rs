//! What any thread can learn about a session without sending a request to its task.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;

use crate::backend::sql::dialect::SessionIdentity;
use crate::types::error::Error;

#[derive(Default)]
pub(super) struct SessionState {
    /// The task sets this once, after it has connected and before it runs the first request.
    pub(super) identity: OnceLock<SessionIdentity>,
    /// Why the session ended. The task sets this once, before it fails the remaining requests.
    pub(super) failure: OnceLock<Error>,
    /// Whether the session ended because the task gave up waiting for a reply. The task sets this
    /// before it fails the remaining requests.
    pub(super) has_timed_out: AtomicBool,
    /// When the running statement was sent, or `None` between statements. Only the task writes it.
    pub(super) statement_sent: Mutex<Option<Instant>>,
    /// The number of [`InUseGuard`]s. The atomic alone does not stop two waiters from both finding
    /// the session unused. The pool prevents that, by testing and raising it under one mutex.
    guards: AtomicUsize,
}

impl SessionState {
    /// Whether the session holds no lock, and has no claim that could get one.
    pub(super) fn is_unused(&self) -> bool {
        self.guards.load(SeqCst) == 0
    }

    pub(super) fn mark_in_use(self: &Arc<Self>) -> InUseGuard {
        self.guards.fetch_add(1, SeqCst);
        InUseGuard(self.clone())
    }
}

/// Keeps a session from being reserved for another waiter, and from being closed as idle.
///
/// A claim has one from before it is sent until its lock is gone from the server.
pub(crate) struct InUseGuard(Arc<SessionState>);

impl Drop for InUseGuard {
    fn drop(&mut self) {
        self.0.guards.fetch_sub(1, SeqCst);
    }
}
