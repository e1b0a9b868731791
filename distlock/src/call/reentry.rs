//! Which locks the running call chain holds.
//!
//! A lease is on this thread's stack only while its body is being polled. So whatever that body
//! awaits sees it, and nothing else does: not a sibling in a `join!`, not a later call of the task.

use std::cell::RefCell;
use std::sync::Arc;

use super::key_hold::Seat;
use super::lease::Lease;
use crate::process::store::Store;
use crate::runtime::clock::CompactInstant;

struct Frame {
    lease: Lease,
    /// A body may poll other tasks, as with `LocalSet::run_until`; those inherit nothing.
    task: Option<tokio::task::Id>,
}

thread_local! {
    static CHAIN: RefCell<Vec<Frame>> = const { RefCell::new(Vec::new()) };
}

/// Runs one poll of a body that holds `lease`.
pub(crate) fn within<T>(lease: &Lease, poll: impl FnOnce() -> T) -> T {
    let _entered = Entered::new(lease);
    poll()
}

struct Entered;

impl Entered {
    fn new(lease: &Lease) -> Self {
        let frame = Frame {
            lease: lease.clone(),
            task: tokio::task::try_id(),
        };
        let _ = CHAIN.try_with(|chain| chain.borrow_mut().push(frame));
        Self
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        let _ = CHAIN.try_with(|chain| chain.borrow_mut().pop());
    }
}

/// The innermost caller's seat on `key`, and when that caller's own `max_hold` ends.
pub(crate) fn find(store: &Arc<Store>, key: &str) -> Option<(Arc<Seat>, Option<CompactInstant>)> {
    let search = |chain: &RefCell<Vec<Frame>>| {
        let chain = chain.borrow();
        let callers = chain.iter().rev();
        callers
            .take_while(|frame| frame.task == tokio::task::try_id())
            .find_map(|frame| Some((frame.lease.seat(store, key)?, frame.lease.end())))
    };
    CHAIN.try_with(search).ok()?
}
