//! The host's monotonic clock. Unlike an `Instant`, a reading means the same in every process.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// A reading of the clock, as the time since an arbitrary origin.
pub type Time = Duration;

pub fn now() -> Time {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).expect("the clock is not negative")
}
