//! The host's monotonic clock. Unlike an `Instant`, a reading means the same in every process.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// A reading of the clock, as the time since an arbitrary origin.
pub type Time = Duration;

/// The next reading that is a multiple of `interval`. It is the same moment for every process.
pub fn next_multiple(interval: Duration) -> Time {
    let interval = interval.as_millis() as u64;
    Duration::from_millis((now().as_millis() as u64 / interval + 1) * interval)
}

pub fn now() -> Time {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).expect("the clock is not negative")
}
