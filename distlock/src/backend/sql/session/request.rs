//! The requests that a session's task receives, and the queue in which they wait.
//!
//! # Invariants
//!
//! - Requests enter the backlog in the order in which they were sent, except for fences.
//! - Pings do not enter it. They are renewals, and must not wait behind thousands of acquires.
//! - The backlog has at most one fence for each lock. Two readings of the clock in one statement
//!   can be equal, and on MySQL always are, so each fence of a lock needs a statement of its own.
//!   The later ones wait outside the backlog, where they do not delay the requests behind them.
//! - When the queue is dropped, the claim of every acquire that is still in it ends.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::claim::Claim;
use super::state::InUseGuard;
use crate::backend::sql::dialect::{LockInfo, LockName, SessionIdentity};
use crate::types::error::Result;

pub(super) type ReplySender<T> = oneshot::Sender<Result<T>>;

/// The methods of `Session` say what each request does.
pub(super) enum Request {
    /// Shares a statement with the requests around it. The reply is sent after that statement, and
    /// is the value of the operation's column, or 0 if it needed none.
    Batched(Operation, ReplySender<u64>),
    Ping(ReplySender<()>),
    Inspect(LockName, ReplySender<Option<LockInfo>>),
    Terminate(SessionIdentity, ReplySender<()>),
}

pub(super) enum Operation {
    Acquire(Arc<Claim>),
    Release {
        claim: Arc<Claim>,
        /// Keeps the session in use until the unlock has run.
        _in_use: InUseGuard,
    },
    Fence(LockName),
}

impl Request {
    /// Drops a request that will get no reply. If it is an acquire, its claim ends.
    pub(super) fn cancel(self) {
        if let Self::Batched(Operation::Acquire(claim), _) = self {
            claim.end();
        }
    }
}

/// Only the session's task uses this, so it needs no mutex.
pub(super) struct RequestQueue {
    pub(super) receiver: mpsc::UnboundedReceiver<Request>,
    /// The requests that have been received and have had no reply yet, including those that are
    /// running.
    pub(super) backlog: VecDeque<Request>,
    /// The pings that the next batch answers.
    pub(super) pings: Vec<ReplySender<()>>,
    /// For each lock that has a fence in the backlog, the fences that wait for that one.
    later_fences: HashMap<LockName, VecDeque<ReplySender<u64>>>,
}

impl RequestQueue {
    pub(super) fn new(receiver: mpsc::UnboundedReceiver<Request>) -> Self {
        Self {
            receiver,
            backlog: VecDeque::new(),
            pings: Vec::new(),
            later_fences: HashMap::new(),
        }
    }

    /// Adds a request to the backlog, unless it is a ping, or a fence that must wait for an earlier one.
    pub(super) fn push(&mut self, request: Request) {
        let (name, reply) = match request {
            Request::Batched(Operation::Fence(name), reply) => (name, reply),
            Request::Ping(reply) => return self.pings.push(reply),
            request => return self.backlog.push_back(request),
        };
        match self.later_fences.entry(name) {
            Entry::Occupied(later) => later.into_mut().push_back(reply),
            Entry::Vacant(_) => self.push_fence(name, reply, VecDeque::new()),
        }
    }

    /// Is called when a fence of this lock has had its reply. It moves the next one to the backlog,
    /// and skips those whose callers have stopped waiting.
    pub(super) fn push_next_fence(&mut self, name: LockName) {
        let mut later = self.later_fences.remove(&name).unwrap_or_default();
        let next = std::iter::from_fn(|| later.pop_front()).find(|reply| !reply.is_closed());
        if let Some(reply) = next {
            self.push_fence(name, reply, later);
        }
    }

    fn push_fence(
        &mut self,
        name: LockName,
        reply: ReplySender<u64>,
        later: VecDeque<ReplySender<u64>>,
    ) {
        self.later_fences.insert(name, later);
        let request = Request::Batched(Operation::Fence(name), reply);
        self.backlog.push_back(request);
    }
}

impl Drop for RequestQueue {
    fn drop(&mut self) {
        self.receiver.close();
        let unread = std::iter::from_fn(|| self.receiver.try_recv().ok());
        for request in self.backlog.drain(..).chain(unread) {
            request.cancel();
        }
    }
}
