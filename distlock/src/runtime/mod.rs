//! The background thread, timers and clocks. Nothing here knows about keys or leases.

pub(crate) mod backoff;
pub(crate) mod blocking;
pub(crate) mod clock;
pub(crate) mod collections;
pub(crate) mod exit;
pub(crate) mod logging;
pub(crate) mod sync;
pub(crate) mod thread;
pub(crate) mod timeout;
pub(crate) mod timer;
mod timer_heap;
pub(crate) mod unawaited;
pub(crate) mod user_task;
pub(crate) mod wait_group;
pub(crate) mod wakers;
mod worker_thread;
