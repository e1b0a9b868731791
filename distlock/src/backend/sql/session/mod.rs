//! A handle on one connection. A request is on its way once it is made, awaited or not.

pub(crate) mod claim;
pub(crate) mod held_locks;
pub(crate) mod request;
pub(crate) mod task;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

use self::claim::Claim;
use self::request::{Booking, Condition, Inbox, ReplySender, Request, Task};
use super::dialect::{Dialect, Identity, Name, Sighting};
use crate::backend::BackendFuture;
use crate::types::error::Error;

pub(crate) struct Session {
    requests: mpsc::UnboundedSender<Request>,
    pub(crate) condition: Arc<Condition>,
}

impl Session {
    pub(crate) fn open<D: Dialect>(runtime: &Handle, dialect: Arc<D>, patience: Duration) -> Self {
        let (requests, receiver) = mpsc::unbounded_channel();
        let condition = Arc::<Condition>::default();
        let inbox = Inbox::new(receiver);
        runtime.spawn(task::run(dialect, condition.clone(), inbox, patience));
        Self {
            requests,
            condition,
        }
    }

    pub(crate) fn identity(&self) -> Option<Identity> {
        self.condition.identity.get().copied()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.condition.failure.get().is_some() || self.requests.is_closed()
    }

    pub(crate) fn is_silent_for(&self, patience: Duration) -> bool {
        let since = *self.condition.silent_since.lock();
        since.is_some_and(|since| since.elapsed() > patience)
    }

    fn submit<T: Send + 'static>(
        &self,
        request: impl FnOnce(ReplySender<T>) -> Request,
    ) -> BackendFuture<'static, T> {
        let (answer, reply) = oneshot::channel();
        if let Err(unsent) = self.requests.send(request(answer)) {
            unsent.0.abandon();
        }
        let condition = self.condition.clone();
        let failure = move || {
            let unexplained = || Error::unavailable("the connection's task has failed");
            condition.failure.get().cloned().unwrap_or_else(unexplained)
        };
        Box::pin(reply.map(move |reply| reply.unwrap_or_else(|_| Err(failure()))))
    }

    fn batch(&self, task: Task) -> BackendFuture<'static, ()> {
        let reply = self.submit(|answer| Request::Batched(task, answer));
        Box::pin(reply.map(|reply| reply.map(drop)))
    }

    /// The outcome is the claim's standing.
    pub(crate) fn take(&self, claim: Arc<Claim>) -> BackendFuture<'static, ()> {
        self.batch(Task::Take(claim))
    }

    pub(crate) fn free(&self, claim: Arc<Claim>, _booking: Booking) -> BackendFuture<'static, ()> {
        self.batch(Task::Free { claim, _booking })
    }

    pub(crate) fn ping(&self) -> BackendFuture<'static, ()> {
        self.batch(Task::Ping)
    }

    pub(crate) fn clock(&self, name: Name) -> BackendFuture<'static, u64> {
        self.submit(|answer| Request::Batched(Task::Clock(name), answer))
    }

    pub(crate) fn inspect(&self, name: Name) -> BackendFuture<'static, Option<Sighting>> {
        self.submit(|answer| Request::Inspect(name, answer))
    }

    pub(crate) fn end(&self, other: Identity) -> BackendFuture<'static, ()> {
        self.submit(|answer| Request::End(other, answer))
    }
}
