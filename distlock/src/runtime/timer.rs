//! Timers that any thread can set and cancel, and whose callbacks run on the background thread.
//!
//! # Algorithm
//!
//! All timers are in one heap, and one task on the background thread sleeps until the earliest.
//! Setting a timer wakes that task only if the new timer is earlier than the time that the task
//! sleeps until. Cancelling one never wakes it.
//!
//! Nearly every timer is cancelled long before it is due, so a stream of short locks wakes the
//! thread only now and then. That is why this is not tokio-util's `DelayQueue`: only the task that
//! polls such a queue can change it, so each lock would have to send that task two messages.
//!
//! # Invariants
//!
//! - `next_wakeup` is never later than the earliest timer.
//! - A callback runs, and is dropped, outside the mutex. So it may set and cancel timers.
//! - A callback may still run just after its timer was cancelled, and must check its own state.

use std::sync::{Arc, Once};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::AbortHandle;

use super::clock::{Clock, CompactInstant};
use super::timer_heap::{TimerHeap, TimerId};

/// How many callbacks run before the background thread serves its connections again. With more,
/// renewals would be started faster than their replies are read.
const MAX_CALLBACKS_AT_ONCE: usize = 32;

static STATE: Mutex<TimerState> = Mutex::new(TimerState {
    heap: TimerHeap::new(),
    next_wakeup: None,
});
/// Tells the timer task that `next_wakeup` has moved earlier.
static WAKEUP_MOVED: Notify = Notify::const_new();

/// The mutex in [`STATE`] protects all of this.
struct TimerState {
    heap: TimerHeap<Arc<dyn TimerCallback>>,
    /// When the timer task will next look at the heap. With `None`, it sleeps until it is notified.
    next_wakeup: Option<CompactInstant>,
}

pub(crate) trait TimerCallback: Send + Sync {
    /// It must not block, because every other timer waits for it.
    fn fire(self: Arc<Self>);
}

/// A timer that has been set. Dropping this does not cancel it.
pub(crate) enum Timer {
    Background(TimerId),
    /// A task on the caller's runtime, for [`Clock::Tokio`], since that runtime's time may be paused.
    Task(AbortHandle),
}

impl Timer {
    /// Runs `callback` when `clock` reaches `at`. `background` is the background thread's runtime.
    pub(crate) fn set(
        clock: Clock,
        background: &Handle,
        at: CompactInstant,
        callback: Arc<dyn TimerCallback>,
    ) -> Self {
        let runtime = match clock {
            Clock::Tokio => Handle::try_current().ok(),
            Clock::Monotonic => None,
        };
        let Some(runtime) = runtime else {
            return Self::Background(set_in_background(background, at, callback));
        };
        let callback = Arc::downgrade(&callback);
        let task = runtime.spawn(async move {
            tokio::time::sleep_until(at.into()).await;
            callback.upgrade().into_iter().for_each(TimerCallback::fire);
        });
        Self::Task(task.abort_handle())
    }

    pub(crate) fn cancel(self) {
        match self {
            Self::Background(id) => {
                let callback = STATE.lock().heap.cancel(id);
                drop(callback);
            }
            Self::Task(task) => task.abort(),
        }
    }
}

fn set_in_background(
    background: &Handle,
    at: CompactInstant,
    callback: Arc<dyn TimerCallback>,
) -> TimerId {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| drop(background.spawn(run_timers())));

    let mut state = STATE.lock();
    let id = state.heap.insert(at, callback);
    if state.next_wakeup.is_none_or(|wakeup| at < wakeup) {
        state.next_wakeup = Some(at);
        // If the task is not waiting yet, this makes its next wait return at once.
        WAKEUP_MOVED.notify_one();
    }
    id
}

async fn run_timers() {
    loop {
        let next_wakeup = STATE.lock().next_wakeup;
        let Some(wakeup) = next_wakeup else {
            WAKEUP_MOVED.notified().await;
            continue;
        };
        if wakeup > Clock::Monotonic.now() {
            let _ = tokio::time::timeout_at(wakeup.into(), WAKEUP_MOVED.notified()).await;
            continue;
        }
        take_due().into_iter().for_each(TimerCallback::fire);
        tokio::task::yield_now().await;
    }
}

fn take_due() -> Vec<Arc<dyn TimerCallback>> {
    let now = Clock::Monotonic.now();
    let mut state = STATE.lock();
    let due = std::iter::from_fn(|| state.heap.take_due(now));
    let due: Vec<_> = due.take(MAX_CALLBACKS_AT_ONCE).collect();
    state.next_wakeup = state.heap.next_due();
    state.heap.shrink();
    due
}
