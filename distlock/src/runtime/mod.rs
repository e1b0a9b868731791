//! The background thread and time. Nothing here knows about locks.

pub(crate) mod backoff;
pub(crate) mod clock;
pub(crate) mod collections;
pub(crate) mod exit;
pub(crate) mod logging;
pub(crate) mod side_thread;
pub(crate) mod sync;
pub(crate) mod thread;
pub(crate) mod timeout;
pub(crate) mod timer;
pub(crate) mod timer_heap;
pub(crate) mod wakers;
