//! Runs a future that nobody awaits.
//!
//! The caller polls it once, so that its first request is on its way. The rest runs on the caller's
//! runtime. Without a runtime, the future is dropped if it needs one.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::thread;

/// Starts `future`, and gives it a task of its own.
pub(crate) fn finish_in_task<F: Future + Unpin + Send + 'static>(mut future: F) {
    if (&mut future).now_or_never().is_none()
        && let Ok(runtime) = Handle::try_current()
    {
        runtime.spawn(future.map(drop));
    }
}

/// Starts a future that usually needs only one reply. The task that wakes it also polls it, and it gets
/// a task of its own only if it has not finished then.
///
/// A task would make tokio wake a second worker thread twice for each request. Doing without gains about
/// 35% in the benchmark's workload of one task with `await_release(false)`.
///
/// Whatever wakes `future` must hold no mutex that `future` takes. It must be woken in the end, since
/// it is kept alive by its own waker.
pub(crate) fn finish_in_waker<F: Future + Unpin + Send + 'static>(mut future: F) {
    let unawaited = Arc::new(Unawaited {
        runtime: Handle::try_current().ok(),
        state: Mutex::new(State::FirstPoll),
    });
    let waker = Waker::from(unawaited.clone());
    if future
        .poll_unpin(&mut Context::from_waker(&waker))
        .is_ready()
    {
        return;
    }
    let before = std::mem::replace(&mut *unawaited.state.lock(), State::Waiting(future));
    if matches!(before, State::Woken) {
        waker.wake();
    }
}

struct Unawaited<F> {
    runtime: Option<Handle>,
    state: Mutex<State<F>>,
}

enum State<F> {
    FirstPoll,
    Waiting(F),
    Woken,
}

impl<F: Future + Unpin + Send + 'static> Wake for Unawaited<F> {
    fn wake(self: Arc<Self>) {
        let before = std::mem::replace(&mut *self.state.lock(), State::Woken);
        let State::Waiting(mut future) = before else {
            return;
        };
        // The future may need a runtime, and may log, which the background thread must not do.
        let may_poll_here = tokio::task::try_id().is_some() && !thread::is_current();
        if may_poll_here && (&mut future).now_or_never().is_some() {
            return;
        }
        if let Some(runtime) = &self.runtime {
            runtime.spawn(future.map(drop));
        }
    }
}
