//! The requests that a link has been given, and has not yet written.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use super::pipeline::Request;

#[derive(Default)]
pub(crate) struct Inbox {
    state: Mutex<State>,
    /// Set under the mutex.
    is_closed: AtomicBool,
}

#[derive(Default)]
struct State {
    requests: VecDeque<Request>,
    waker: Option<Waker>,
    /// No more will come.
    is_retired: bool,
}

impl Inbox {
    /// Gives the request back if the inbox is closed.
    pub(crate) fn push(&self, request: Request) -> Option<Request> {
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

    pub(crate) fn retire(&self) {
        let mut state = self.state.lock();
        state.is_retired = true;
        let waker = state.waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }

    /// Moves up to `limit` requests. False once it is retired and empty.
    pub(crate) fn poll_take(
        &self,
        cx: &mut Context<'_>,
        taken: &mut Vec<Request>,
        limit: usize,
    ) -> Poll<bool> {
        let mut state = self.state.lock();
        let count = state.requests.len().min(limit);
        if count == 0 && !state.is_retired {
            state.waker.get_or_insert_with(|| cx.waker().clone());
            return Poll::Pending;
        }
        taken.extend(state.requests.drain(..count));
        Poll::Ready(count > 0)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.state.lock().requests.is_empty()
    }

    /// Nudges every caller, outside the mutex.
    pub(crate) fn nudge(&self) {
        let mut older = std::mem::take(&mut self.state.lock().requests);
        older.iter_mut().for_each(|request| request.reply.nudge());
        // A burst leaves no memory behind.
        older.shrink_to_fit();
        let mut state = self.state.lock();
        older.append(&mut state.requests);
        state.requests = older;
    }

    /// Refuses more, and returns what is left.
    pub(crate) fn close(&self) -> VecDeque<Request> {
        let mut state = self.state.lock();
        self.is_closed.store(true, Ordering::SeqCst);
        state.waker = None;
        std::mem::take(&mut state.requests)
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
    }
}
