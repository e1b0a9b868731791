//! Runs distlock's own futures for a caller that blocks.
//!
//! The future is polled on the caller's thread, so it sees the locks that the caller holds. Its
//! timers and connections belong to the background thread's runtime. So the caller needs no runtime,
//! and if it is inside one, the future does not depend on the runtime that it is blocking.

use std::future::poll_fn;
use std::pin::pin;

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::unconstrained;

use super::thread;
use crate::types::error::{Error, Result};

/// Blocks the thread until `request` is done.
pub(crate) fn block_on<T>(request: impl Future<Output = Result<T>>) -> Result<T> {
    let blocked = match Handle::try_current() {
        // Entering a runtime would panic now, which aborts the process in a destructor.
        Err(error) if error.is_thread_local_destroyed() => {
            return Err(Error::unavailable(
                "this thread is ending, so it cannot wait",
            ));
        }
        current => current.ok().filter(has_other_workers),
    };
    let _entered = thread::runtime()?.enter();
    // Inside a tokio task that has used up its budget, tokio would postpone a wake-up until that task
    // yields, which it cannot do while it is blocked here.
    let mut request = pin!(unconstrained(request));
    pollster::block_on(poll_fn(|cx| {
        let poll = request.as_mut().poll(cx);
        blocked.iter().for_each(wake_another_worker);
        poll
    }))
}

/// Whether the caller may be on a worker thread of `runtime`, whose other workers can go on.
fn has_other_workers(runtime: &Handle) -> bool {
    runtime.runtime_flavor() == RuntimeFlavor::MultiThread && tokio::task::try_id().is_some()
}

/// Lets another worker run the tasks that this thread has woken, since they may be ahead of its call in
/// a wait queue.
///
/// tokio keeps the task that a worker woke last in a slot from which no other worker can take it. A
/// new task pushes the previous one out of that slot, and that wakes another worker. The second spawn
/// does so even if the slot was empty, so that some worker goes on polling the runtime's sockets.
fn wake_another_worker(runtime: &Handle) {
    for _ in 0..2 {
        runtime.spawn(async {});
    }
}
