//! Runs distlock's own futures for a caller that blocks.
//!
//! The future is polled on the caller's thread, so it sees the locks that the caller holds. Its
//! timers and connections belong to the background thread's runtime. So the caller needs no runtime,
//! and if it is inside one, the future does not depend on the runtime that it is blocking.

use tokio::task::unconstrained;

use super::thread;
use crate::types::error::Result;

/// Blocks the thread until `request` is done.
pub(crate) fn block_on<T>(request: impl Future<Output = Result<T>>) -> Result<T> {
    let _entered = thread::runtime()?.enter();
    // Inside a tokio task that has used up its budget, tokio would postpone a wake-up until that task
    // yields, which it cannot do while it is blocked here.
    pollster::block_on(unconstrained(request))
}
