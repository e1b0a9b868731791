//! Finds the locks that the running chain of calls already holds.
//!
//! Each thread has a stack of leases, and a lease is on it only while its body is being polled. So
//! a call that the body awaits finds the lease. A sibling of the body in a `join!`, a spawned task,
//! and a later call in the same task do not, and must wait for the lock like anyone else.

use std::cell::RefCell;
use std::sync::Arc;

use super::Lease;
use super::key_hold::KeyHold;
use crate::process::LockerState;
use crate::runtime::clock::CompactInstant;

struct Frame {
    lease: Lease,
    /// The task that runs the body. A body can poll other tasks on this thread, as with
    /// `LocalSet::run_until`, and those must not re-enter its lock.
    task: Option<tokio::task::Id>,
}

thread_local! {
    static STACK: RefCell<Vec<Frame>> = const { RefCell::new(Vec::new()) };
}

/// Runs one poll of a body, during which `lease` can be re-entered.
pub(super) fn with_lease<T>(lease: &Lease, poll: impl FnOnce() -> T) -> T {
    let _frame = FrameGuard::push(lease);
    poll()
}

/// Pops the frame when dropped, which also happens if the body panics.
struct FrameGuard;

impl FrameGuard {
    fn push(lease: &Lease) -> Self {
        let frame = Frame {
            lease: lease.clone(),
            task: tokio::task::try_id(),
        };
        // The stack is gone while the thread ends. Nothing can be re-entered then.
        let _ = STACK.try_with(|stack| stack.borrow_mut().push(frame));
        Self
    }
}

impl Drop for FrameGuard {
    fn drop(&mut self) {
        let _ = STACK.try_with(|stack| stack.borrow_mut().pop());
    }
}

/// The hold of the innermost caller that has `key` from `locker`, and the end of that caller's
/// `max_hold` if the caller has re-entered too.
pub(super) fn find(
    locker: &Arc<LockerState>,
    key: &str,
) -> Option<(Arc<KeyHold>, Option<CompactInstant>)> {
    let search = |stack: &RefCell<Vec<Frame>>| {
        let stack = stack.borrow();
        let callers = stack.iter().rev();
        callers
            .take_while(|frame| frame.task == tokio::task::try_id())
            .find_map(|Frame { lease, .. }| {
                Some((lease.hold(locker, key)?, lease.reentered_until()))
            })
    };
    STACK.try_with(search).ok()?
}
