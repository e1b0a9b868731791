//! What passes between a session's users and the task that drives it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::claim::Claim;
use crate::backend::sql::dialect::{Identity, Name, Sighting};
use crate::types::error::{Error, Result};

pub(crate) type ReplySender<T> = oneshot::Sender<Result<T>>;

pub(crate) enum Request {
    /// Answered after a statement, with the number of its step if it needed one.
    Batched(Task, ReplySender<u64>),
    Inspect(Name, ReplySender<Option<Sighting>>),
    End(Identity, ReplySender<()>),
}

pub(crate) enum Task {
    Take(Arc<Claim>),
    Free {
        claim: Arc<Claim>,
        _booking: Booking,
    },
    /// Reads the clock, as a fencing number for this lock.
    Clock(Name),
    Ping,
}

impl Request {
    pub(crate) fn abandon(self) {
        if let Self::Batched(Task::Take(claim), _) = self {
            claim.end();
        }
    }
}

#[derive(Default)]
pub(crate) struct Condition {
    /// Set before the first request runs.
    pub(crate) identity: OnceLock<Identity>,
    /// Why the session ended. Set before any caller hears that it has.
    pub(crate) failure: OnceLock<Error>,
    pub(crate) silent_since: Mutex<Option<Instant>>,
    bookings: AtomicUsize,
}

impl Condition {
    /// Whether the session has no lock, and is about to take none.
    pub(crate) fn is_vacant(&self) -> bool {
        self.bookings.load(SeqCst) == 0
    }

    pub(crate) fn book(self: &Arc<Self>) -> Booking {
        self.bookings.fetch_add(1, SeqCst);
        Booking(self.clone())
    }
}

/// Counts a claim, from before it is submitted until its lock is gone from the server.
pub(crate) struct Booking(Arc<Condition>);

impl Drop for Booking {
    fn drop(&mut self) {
        self.0.bookings.fetch_sub(1, SeqCst);
    }
}

pub(crate) struct Inbox {
    pub(crate) receiver: mpsc::UnboundedReceiver<Request>,
    /// Received, and not yet answered.
    pub(crate) backlog: VecDeque<Request>,
    /// For each lock that has a fence in the backlog, the fences that wait for that one. Two
    /// readings of the clock in one statement can be equal, and on MySQL always are. They wait
    /// here so that they do not hold up the renewals behind them.
    later_fences: HashMap<Name, VecDeque<ReplySender<u64>>>,
}

impl Inbox {
    pub(crate) fn new(receiver: mpsc::UnboundedReceiver<Request>) -> Self {
        Self {
            receiver,
            backlog: VecDeque::new(),
            later_fences: HashMap::new(),
        }
    }

    pub(crate) fn admit(&mut self, request: Request) {
        let Request::Batched(Task::Clock(name), answer) = request else {
            return self.backlog.push_back(request);
        };
        match self.later_fences.entry(name) {
            Entry::Occupied(later) => later.into_mut().push_back(answer),
            Entry::Vacant(none) => {
                none.insert(VecDeque::new());
                (self.backlog).push_back(Request::Batched(Task::Clock(name), answer));
            }
        }
    }

    /// A fence of this lock has been answered, so the next that is still awaited may run.
    pub(crate) fn admit_next_fence(&mut self, name: Name) {
        let mut later = self.later_fences.remove(&name).unwrap_or_default();
        let next = std::iter::from_fn(|| later.pop_front()).find(|answer| !answer.is_closed());
        if let Some(answer) = next {
            self.later_fences.insert(name, later);
            (self.backlog).push_back(Request::Batched(Task::Clock(name), answer));
        }
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.receiver.close();
        let rest = std::iter::from_fn(|| self.receiver.try_recv().ok());
        (self.backlog.drain(..).chain(rest)).for_each(Request::abandon);
    }
}
