//! One connection to the server, and the locks that it holds.
//!
//! A task on the background thread owns the connection (`task.rs`). [`Session`] is the other end of
//! a channel to that task. Each of its methods queues a request as soon as it is called, and the
//! requests run whether or not their futures are awaited. They run in the order of the calls,
//! except that a fence may be put off, and a ping goes with the next statement (`request.rs`).
//!
//! Dropping the `Session` ends the task once it has run the queued requests, and that closes the
//! connection.

mod claim;
mod held_locks;
mod lock_limit;
mod request;
mod state;
mod task;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

pub(super) use self::claim::{Claim, ClaimKind, ClaimState};
use self::request::{Operation, ReplySender, Request, RequestQueue};
pub(super) use self::state::InUseGuard;
use self::state::SessionState;
use super::dialect::{Dialect, LockInfo, LockName, SessionIdentity};
use crate::backend::BackendFuture;
use crate::types::error::Error;

pub(super) struct Session {
    requests: mpsc::UnboundedSender<Request>,
    state: Arc<SessionState>,
}

impl Session {
    /// Starts the session's task, and returns before it has connected.
    pub(super) fn open<D: Dialect>(
        runtime: &Handle,
        dialect: Arc<D>,
        request_timeout: Duration,
    ) -> Self {
        let (requests, receiver) = mpsc::unbounded_channel();
        let state = Arc::<SessionState>::default();
        let queue = RequestQueue::new(receiver);
        runtime.spawn(task::run(dialect, state.clone(), queue, request_timeout));
        Self { requests, state }
    }

    /// Returns `None` until the session has connected.
    pub(super) fn identity(&self) -> Option<SessionIdentity> {
        self.state.identity.get().copied()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.state.failure.get().is_some() || self.requests.is_closed()
    }

    /// Whether the running statement has had no reply for longer than `limit`.
    pub(super) fn is_stalled_for(&self, limit: Duration) -> bool {
        let sent = *self.state.statement_sent.lock();
        sent.is_some_and(|sent| sent.elapsed() > limit)
    }

    pub(super) fn is_unused(&self) -> bool {
        self.state.is_unused()
    }

    pub(super) fn mark_in_use(&self) -> InUseGuard {
        self.state.mark_in_use()
    }

    /// Requests the claim's lock. After the reply, the claim's state tells whether it was granted.
    /// It fails with `Config` if the limit on locks is reached.
    pub(super) fn acquire(&self, claim: Arc<Claim>) -> BackendFuture<'static, ()> {
        self.send_operation(Operation::Acquire(claim))
    }

    /// Gives up the claim's lock, if it has one, and then drops the guard. It returns whether the
    /// session was still alive, and fails if the task gave up waiting for the server's reply.
    ///
    /// A connection that breaks gives `false`. It looks the same as a session that was killed some
    /// time ago, whose lock may have had another holder since.
    pub(super) fn release(
        &self,
        claim: Arc<Claim>,
        _in_use: InUseGuard,
    ) -> BackendFuture<'static, bool> {
        let reply = self.send_operation(Operation::Release { claim, _in_use });
        let state = self.state.clone();
        Box::pin(reply.map(move |reply| match reply {
            Err(error) if state.has_timed_out.load(SeqCst) => Err(error),
            reply => Ok(reply.is_ok()),
        }))
    }

    /// Succeeds once the server has replied to a statement that was sent after this call.
    pub(super) fn ping(&self) -> BackendFuture<'static, ()> {
        self.send(Request::Ping)
    }

    /// Reads the server's clock, in microseconds, as a fencing number for the lock `name`.
    pub(super) fn fence(&self, name: LockName) -> BackendFuture<'static, u64> {
        self.send(|reply| Request::Batched(Operation::Fence(name), reply))
    }

    /// Who holds the lock and who waits for it, or `None` if it is free.
    pub(super) fn inspect(&self, name: LockName) -> BackendFuture<'static, Option<LockInfo>> {
        self.send(|reply| Request::Inspect(name, reply))
    }

    /// Makes the server end another session of ours.
    pub(super) fn terminate(&self, other: SessionIdentity) -> BackendFuture<'static, ()> {
        self.send(|reply| Request::Terminate(other, reply))
    }

    /// Sends an operation whose reply carries no value.
    fn send_operation(&self, operation: Operation) -> BackendFuture<'static, ()> {
        let reply = self.send(|reply| Request::Batched(operation, reply));
        Box::pin(reply.map(|reply| reply.map(drop)))
    }

    /// Queues a request. If the session ends first, the future fails with the reason for that.
    fn send<T: Send + 'static>(
        &self,
        request: impl FnOnce(ReplySender<T>) -> Request,
    ) -> BackendFuture<'static, T> {
        let (sender, reply) = oneshot::channel();
        if let Err(unsent) = self.requests.send(request(sender)) {
            unsent.0.cancel();
        }
        let state = self.state.clone();
        let failure = move || {
            let unexplained = || Error::unavailable("the connection's task has failed");
            state.failure.get().cloned().unwrap_or_else(unexplained)
        };
        Box::pin(reply.map(move |reply| reply.unwrap_or_else(|_| Err(failure()))))
    }
}
