//! The requests that were submitted to a connection and are not yet written.
//!
//! Any thread may push, and only the connection's task takes. This is not a tokio `mpsc` channel,
//! because the task must reach the requests that are still queued to wake their callers.
//!
//! # Invariants
//!
//! - Requests are taken in the order in which they were pushed.
//! - No request is lost. It is taken, or returned by `close`, or given back by `push`.
//! - No waker is called while the mutex is held.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use super::request::Request;

#[derive(Default)]
pub(super) struct RequestQueue {
    state: Mutex<State>,
    /// Whether the task has ended. It is set while `state` is locked, and `push` checks it under
    /// the same lock, so no request can enter after `close` has emptied the queue. It is atomic so
    /// that other readers need no lock.
    is_closed: AtomicBool,
}

/// The mutex in [`RequestQueue`] protects all of this.
#[derive(Default)]
struct State {
    requests: VecDeque<Request>,
    /// Wakes the connection's task, if that is waiting for a request.
    waker: Option<Waker>,
    /// Whether the `Connection` has been dropped, so that no more requests will come.
    is_finished: bool,
}

impl RequestQueue {
    /// Adds a request, or gives it back if the queue is closed.
    pub(super) fn push(&self, request: Request) -> Option<Request> {
        let mut state = self.state.lock();
        if self.is_closed() {
            return Some(request);
        }
        state.requests.push_back(request);
        let waker = state.waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
        None
    }

    /// Tells the task that no more requests will come. Those in the queue are still sent.
    pub(super) fn finish(&self) {
        let mut state = self.state.lock();
        state.is_finished = true;
        let waker = state.waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }

    /// Moves up to `limit` requests to `taken`. It returns false once the queue is finished and
    /// empty.
    pub(super) fn poll_take(
        &self,
        cx: &mut Context<'_>,
        taken: &mut Vec<Request>,
        limit: usize,
    ) -> Poll<bool> {
        let mut state = self.state.lock();
        let count = state.requests.len().min(limit);
        if count == 0 && !state.is_finished {
            state.waker.get_or_insert_with(|| cx.waker().clone());
            return Poll::Pending;
        }
        taken.extend(state.requests.drain(..count));
        Poll::Ready(count > 0)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.state.lock().requests.is_empty()
    }

    /// Wakes the caller of every queued request, so that it starts its own timer.
    ///
    /// The requests are taken out meanwhile, to wake them outside the mutex. Only the connection's
    /// task calls this, so nobody can take a newer request first.
    pub(super) fn wake_to_start_timers(&self) {
        let mut older = std::mem::take(&mut self.state.lock().requests);
        older
            .iter_mut()
            .for_each(|request| request.reply.wake_to_start_timer());
        // This frees the memory that a burst of requests left behind.
        older.shrink_to_fit();
        let mut state = self.state.lock();
        older.append(&mut state.requests);
        state.requests = older;
    }

    /// Rejects all later requests, and returns those that are still queued.
    pub(super) fn close(&self) -> VecDeque<Request> {
        let mut state = self.state.lock();
        self.is_closed.store(true, Ordering::SeqCst);
        state.waker = None;
        std::mem::take(&mut state.requests)
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
    }
}
