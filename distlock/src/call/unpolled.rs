//! Drops the work of a caller that no longer polls it, once the caller's wait is over.
//!
//! A future can be kept after a `timeout` or a `select!` and never be polled again. It would keep
//! its place at the head of the line, a lease that was passed to it, or the first of its keys.
//!
//! So the work is kept where an alarm can reach it. Shortly before the end of the wait, the alarm
//! wakes the caller. If no poll follows within the grace, it drops the work, which undoes all that
//! as any cancellation does. Otherwise it checks again, for as long as the work goes on.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use crate::process::lease_timer::Timer;
use crate::process::store::Store;
use crate::runtime::clock::CompactInstant;
use crate::runtime::timer::Sleeper;

/// Resolves to `None` if the work was dropped.
pub(crate) struct WhilePolled<T> {
    shared: Arc<Shared<T>>,
    first_check: CompactInstant,
    /// Set at the first poll that leaves the work unfinished.
    timer: Option<Timer>,
}

struct Shared<T> {
    store: Arc<Store>,
    grace: Duration,
    /// Held through each poll, so the alarm only ever tries to lock it.
    state: Mutex<State<T>>,
}

struct State<T> {
    work: Option<BoxFuture<'static, T>>,
    waker: Option<Waker>,
    /// Whether the alarm has woken the caller, and no poll has followed.
    is_poll_due: bool,
}

impl<T> WhilePolled<T> {
    pub(crate) fn new(
        store: &Arc<Store>,
        wait: Duration,
        grace: Duration,
        work: BoxFuture<'static, T>,
    ) -> Self {
        let state = Mutex::new(State {
            work: Some(work),
            waker: None,
            is_poll_due: false,
        });
        Self {
            // Never at once, or each call with a short wait would wake the library's thread.
            first_check: store.capabilities.clock.now() + wait.saturating_sub(grace).max(grace),
            shared: Arc::new(Shared {
                store: store.clone(),
                grace,
                state,
            }),
            timer: None,
        }
    }
}

impl<T: 'static> Future for WhilePolled<T> {
    type Output = Option<T>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        let Self {
            shared,
            first_check,
            timer,
        } = self.get_mut();
        let mut state = shared.state.lock();
        state.is_poll_due = false;
        let Some(work) = &mut state.work else {
            return Poll::Ready(None);
        };
        let poll = work.poll_unpin(cx);
        if poll.is_pending() {
            match &mut state.waker {
                Some(waker) => waker.clone_from(cx.waker()),
                none => *none = Some(cx.waker().clone()),
            }
            timer.get_or_insert_with(|| Timer::set(&shared.store, *first_check, shared.clone()));
        }
        poll.map(Some)
    }
}

impl<T> Drop for WhilePolled<T> {
    fn drop(&mut self) {
        self.timer.take().into_iter().for_each(Timer::cancel);
        // A later alarm may still refer to the state, so the work cannot be left to go with it.
        let mut state = self.shared.state.lock();
        (state.work, state.waker) = (None, None);
    }
}

impl<T: 'static> Sleeper for Shared<T> {
    fn wake(self: Arc<Self>) {
        let mut caller = None;
        if let Some(mut state) = self.state.try_lock() {
            if state.work.is_none() || state.is_poll_due {
                // Under the mutex, so that a poll that comes now finds everything undone.
                state.work = None;
                return;
            }
            state.is_poll_due = true;
            caller = state.waker.take();
        }
        caller.into_iter().for_each(Waker::wake);
        let next_check = self.store.capabilities.clock.now() + self.grace;
        Timer::set(&self.store, next_check, self.clone());
    }
}
