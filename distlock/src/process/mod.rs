//! What all the tasks of one `Locker` share: their wait queues, their grants and their releases.
//!
//! This layer acquires and releases one key at a time, through the contract in `backend`.
//!
//! 1. [`acquire_key`] puts a task in the key's wait queue (`queue`).
//! 2. When the task reaches the head of that queue, it tries the store until it is granted the key
//!    or its wait ends (`attempt`). A reader or a caller of a semaphore may acquire for the waiters
//!    behind it too (`batch`).
//! 3. The grant is renewed in the background, and knows when it can no longer be trusted (`grant`).
//! 4. When the holder is done, the grant is handed off to the next task here, kept for a caller
//!    that comes straight back (`repeat_callers`), or released at the store (`release`).
//!
//! `drain` waits for all of this to end.

mod attempt;
mod batch;
mod drain;
mod grant;
mod locker_state;
mod long_wait;
#[cfg(test)]
mod model_check;
mod queue;
mod release;
mod repeat_callers;
mod wait_deadline;
mod waiter;

pub(crate) use self::grant::{Grant, Loss, OwnedGrant, request_for_each};
pub(crate) use self::locker_state::{LockerSettings, LockerState};
pub(crate) use self::long_wait::warn_after_long_wait;
pub(crate) use self::queue::next_batch_size;
pub(crate) use self::wait_deadline::WaitDeadline;
pub(crate) use self::waiter::acquire_key;

/// The wait queue of one key. `queue` itself is generic, so that it depends on neither type.
type KeyQueue = queue::WaitQueue<OwnedGrant, attempt::AcquireAttempt>;
