//! Finds the locks that the running chain of calls already holds.
//!
//! Each thread has a stack of leases, and a lease is on it only while its body is being polled, or
//! while a blocking body runs. So a call that the body makes finds the lease. A sibling of the body in
//! a `join!`, a spawned task or thread, and a later call in the same task do not, and must wait for
//! the lock like anyone else.
//!
//! The stack of a detached body begins with a weak reference to its [`Callers`]. If one of those is
//! detached too, the chain goes on through that one's reference. So a caller that is dropped takes its
//! leases from every detached body below it.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use super::Lease;
use super::key_hold::KeyHold;
use crate::process::LockerState;
use crate::runtime::clock::CompactInstant;
use crate::runtime::sync::thread_local;

/// A copy of the chain of calls that started a detached body, from the innermost outwards.
pub(super) struct Callers(Vec<Caller>);

#[derive(Clone)]
enum Caller {
    Body(Lease),
    OtherTask(Weak<Callers>),
}

struct Frame {
    caller: Caller,
    /// The task that runs the body. A body can poll other tasks on this thread, as with
    /// `LocalSet::run_until`, and those must not re-enter its lock.
    task: Option<tokio::task::Id>,
}

thread_local! {
    static STACK: RefCell<Vec<Frame>> = const { RefCell::new(Vec::new()) };
}

/// Runs one poll of a body, or a whole blocking body, during which `lease` can be re-entered.
pub(super) fn with_lease<T>(lease: &Lease, body: impl FnOnce() -> T) -> T {
    let _frame = FrameGuard::push(Caller::Body(lease.clone()));
    body()
}

/// Runs one poll of a detached body, which can re-enter the leases of `callers` while those exist.
pub(super) fn with_callers<T>(callers: &Weak<Callers>, body: impl FnOnce() -> T) -> T {
    let _frame = FrameGuard::push(Caller::OtherTask(callers.clone()));
    body()
}

/// Pops the frame when dropped, which also happens if the body panics.
struct FrameGuard;

impl FrameGuard {
    fn push(caller: Caller) -> Self {
        let task = tokio::task::try_id();
        // The stack is gone while the thread ends. Nothing can be re-entered then.
        let _ = STACK.try_with(|stack| stack.borrow_mut().push(Frame { caller, task }));
        Self
    }
}

impl Drop for FrameGuard {
    fn drop(&mut self) {
        let _ = STACK.try_with(|stack| stack.borrow_mut().pop());
    }
}

impl Caller {
    /// Returns the first value that `read` gives for a lease. A lease in [`Callers`] may have been
    /// released since it was copied, and is then left out.
    fn find_map<T>(&self, read: &impl Fn(&Lease) -> Option<T>) -> Option<T> {
        match self {
            Self::Body(lease) => lease.has_guard().then(|| read(lease))?,
            Self::OtherTask(callers) => {
                (callers.upgrade()?.0.iter()).find_map(|it| it.find_map(read))
            }
        }
    }
}

/// Gives `read` the running chain of calls, from the innermost outwards.
fn read_callers<T: Default>(read: impl FnOnce(&mut dyn Iterator<Item = &Caller>) -> T) -> T {
    let read_stack = |stack: &RefCell<Vec<Frame>>| {
        let stack = stack.borrow();
        let frames = stack.iter().rev();
        let frames = frames.take_while(|frame| frame.task == tokio::task::try_id());
        read(&mut frames.map(|frame| &frame.caller))
    };
    STACK.try_with(read_stack).unwrap_or_default()
}

fn find_map<T>(read: impl Fn(&Lease) -> Option<T>) -> Option<T> {
    read_callers(|callers| callers.filter_map(|it| it.find_map(&read)).next())
}

pub(super) fn callers() -> Arc<Callers> {
    Arc::new(Callers(read_callers(|callers| callers.cloned().collect())))
}

/// Whether the running code is inside a body that a drain of `locker` waits for.
pub(super) fn is_nested(locker: &Arc<LockerState>) -> bool {
    find_map(|lease| Arc::ptr_eq(lease.locker()?, locker).then_some(())).is_some()
}

/// The hold of the innermost caller that has `key` from `locker`, and the end of that caller's
/// `max_hold` if the caller has re-entered too.
pub(super) fn find(
    locker: &Arc<LockerState>,
    key: &str,
) -> Option<(Arc<KeyHold>, Option<CompactInstant>)> {
    find_map(|lease| Some((lease.hold(locker, key)?, lease.reentered_until())))
}
