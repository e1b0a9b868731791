//! Runs a future that nobody awaits, and that usually needs only one reply.
//!
//! The future is polled once by its caller, and once more by the task that wakes it. It gets a task of
//! its own only if it has not finished by then. Spawning it at once would make tokio wake a second
//! worker thread twice for each request. Not doing so gains about 35% in the benchmark's workload of
//! one task with `await_release(false)`.
//!
//! This relies on a rule that holds throughout the library: no waker is called while a mutex is held.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::thread;

/// Starts `future`. It must be woken in the end, since it is kept alive by its own waker.
pub(crate) fn start<F: Future + Unpin + Send + 'static>(mut future: F) {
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
    /// Without a runtime, the future is dropped if it would need a task.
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
