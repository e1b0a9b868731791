//! Cancels the acquisition of a caller that has stopped polling it, once the caller's wait is over.
//!
//! A future can outlive a `timeout` or a `select!` and never be polled again. Left alone, it would
//! keep its place at the head of the queue, a grant that was handed off to it, or some of its keys.
//! A release that nobody awaits is watched in the same way.
//!
//! # Algorithm
//!
//! The inner future is kept where a timer can reach it. Shortly before the end of the wait, the
//! timer wakes the caller. If no poll follows within the grace, the timer drops the inner future,
//! which releases everything as any cancellation does. If a poll does follow, the check is repeated
//! until the inner future has finished.
//!
//! # Invariants
//!
//! - The inner future is polled and dropped only under the mutex, so never both at once.
//! - The timer never waits for that mutex, so a slow poll cannot block the background thread.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use crate::process::LockerState;
use crate::runtime::clock::CompactInstant;
use crate::runtime::timer::{Timer, TimerCallback};

/// Resolves to the output of the inner future, or to `None` if that was cancelled.
pub(super) struct CancelIfUnpolled<T> {
    inner: Arc<Inner<T>>,
    first_check: CompactInstant,
    /// The timer for the first check. It is set by the first poll that returns `Pending`.
    timer: Option<Timer>,
}

/// The part that the caller and the timer share.
struct Inner<T> {
    locker: Arc<LockerState>,
    grace: Duration,
    state: Mutex<State<T>>,
}

/// The mutex in [`Inner`] protects all of this.
struct State<T> {
    /// `None` once it has been cancelled.
    future: Option<BoxFuture<'static, T>>,
    waker: Option<Waker>,
    /// Whether the timer has woken the caller, and no poll has followed yet.
    is_poll_due: bool,
}

impl<T> CancelIfUnpolled<T> {
    pub(super) fn new(
        locker: &Arc<LockerState>,
        wait: Duration,
        grace: Duration,
        future: BoxFuture<'static, T>,
    ) -> Self {
        let state = Mutex::new(State {
            future: Some(future),
            waker: None,
            is_poll_due: false,
        });
        Self {
            // It is at least `grace` away, or each call with a short wait would wake the
            // background thread.
            first_check: locker.now() + wait.saturating_sub(grace).max(grace),
            inner: Arc::new(Inner {
                locker: locker.clone(),
                grace,
                state,
            }),
            timer: None,
        }
    }
}

impl<T: 'static> Future for CancelIfUnpolled<T> {
    type Output = Option<T>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        let Self {
            inner,
            first_check,
            timer,
        } = self.get_mut();
        let mut state = inner.state.lock();
        state.is_poll_due = false;
        let Some(future) = &mut state.future else {
            return Poll::Ready(None);
        };
        let poll = future.poll_unpin(cx);
        if poll.is_pending() {
            match &mut state.waker {
                Some(waker) => waker.clone_from(cx.waker()),
                none => *none = Some(cx.waker().clone()),
            }
            timer.get_or_insert_with(|| inner.locker.set_timer(*first_check, inner.clone()));
        }
        poll.map(Some)
    }
}

impl<T> Drop for CancelIfUnpolled<T> {
    fn drop(&mut self) {
        self.timer.take().into_iter().for_each(Timer::cancel);
        // The timer of a later check may keep `inner` alive, and the cancellation must not wait.
        let mut state = self.inner.state.lock();
        (state.future, state.waker) = (None, None);
    }
}

impl<T: 'static> TimerCallback for Inner<T> {
    fn fire(self: Arc<Self>) {
        let mut caller = None;
        // If the mutex is taken, the caller is polling or dropping the future right now.
        if let Some(mut state) = self.state.try_lock() {
            if state.future.is_none() || state.is_poll_due {
                // It is dropped under the mutex, so a poll that comes now finds it all undone.
                state.future = None;
                return;
            }
            state.is_poll_due = true;
            caller = state.waker.take();
        }
        caller.into_iter().for_each(Waker::wake);
        let next_check = self.locker.now() + self.grace;
        self.locker.set_timer(next_check, self.clone());
    }
}
