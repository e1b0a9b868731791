//! Finds the locks that the running chain of calls already holds.
//!
//! Each thread has a stack of leases, and a lease is on it only while its body is being polled, or
//! while a blocking body runs. So a call that the body makes finds the lease. A sibling of the body in
//! a `join!`, a spawned task or thread, and a later call in the same task do not, and must wait for
//! the lock like anyone else.

use std::cell::RefCell;
use std::sync::Arc;

use super::Lease;
use super::key_hold::KeyHold;
use crate::process::LockerState;
use crate::runtime::clock::CompactInstant;
use crate::runtime::sync::thread_local;

struct Frame {
    lease: Lease,
    /// The task that runs the body. A body can poll other tasks on this thread, as with
    /// `LocalSet::run_until`, and those must not re-enter its lock.
    task: Option<tokio::task::Id>,
}

thread_local! {
    static STACK: RefCell<Vec<Frame>> = const { RefCell::new(Vec::new()) };
}

/// Runs one poll of a body, or a whole blocking body, during which `lease` can be re-entered.
pub(super) fn with_lease<T>(lease: &Lease, body: impl FnOnce() -> T) -> T {
    with_leases(std::slice::from_ref(lease), body)
}

/// [`with_lease`] for several leases, of which the first is the innermost.
pub(super) fn with_leases<T>(leases: &[Lease], body: impl FnOnce() -> T) -> T {
    let _frames = FrameGuard::push(leases);
    body()
}

/// Pops this many frames when dropped, which also happens if the body panics.
struct FrameGuard(usize);

impl FrameGuard {
    fn push(leases: &[Lease]) -> Self {
        let task = tokio::task::try_id();
        let frames = leases.iter().rev().cloned();
        let frames = frames.map(|lease| Frame { lease, task });
        // The stack is gone while the thread ends. Nothing can be re-entered then.
        let _ = STACK.try_with(|stack| stack.borrow_mut().extend(frames));
        Self(leases.len())
    }
}

impl Drop for FrameGuard {
    fn drop(&mut self) {
        for _ in 0..self.0 {
            let _ = STACK.try_with(|stack| stack.borrow_mut().pop());
        }
    }
}

/// Gives `read` the leases of the running chain of calls, from the innermost outwards.
///
/// A detached body has copies of its callers' leases. One of those may have been released since, and
/// is then left out.
fn read_callers<T: Default>(read: impl FnOnce(&mut dyn Iterator<Item = &Lease>) -> T) -> T {
    let read_stack = |stack: &RefCell<Vec<Frame>>| {
        let stack = stack.borrow();
        let frames = stack.iter().rev();
        let frames = frames.take_while(|frame| frame.task == tokio::task::try_id());
        read(&mut frames.map(|frame| &frame.lease).filter(|it| it.has_guard()))
    };
    STACK.try_with(read_stack).unwrap_or_default()
}

/// The leases of the running chain of calls, from the innermost outwards.
pub(super) fn callers() -> Arc<[Lease]> {
    read_callers(|leases| leases.cloned().collect::<Vec<_>>()).into()
}

/// Whether the running code is inside a body that a drain of `locker` waits for.
pub(super) fn is_nested(locker: &Arc<LockerState>) -> bool {
    let is_of_locker = |lease: &&Lease| lease.locker().is_some_and(|it| Arc::ptr_eq(it, locker));
    read_callers(|leases| leases.filter(is_of_locker).count() > 0)
}

/// The hold of the innermost caller that has `key` from `locker`, and the end of that caller's
/// `max_hold` if the caller has re-entered too.
pub(super) fn find(
    locker: &Arc<LockerState>,
    key: &str,
) -> Option<(Arc<KeyHold>, Option<CompactInstant>)> {
    let hold_of = |lease: &Lease| Some((lease.hold(locker, key)?, lease.reentered_until()));
    read_callers(|leases| leases.filter_map(hold_of).next())
}
