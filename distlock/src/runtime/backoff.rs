//! Pauses between retries.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

pub(crate) type Backoff = backon::ExponentialBackoff;

/// An endless series of pauses that double from 1 ms up to `max_pause`. Random jitter makes each
/// one up to twice as long.
pub(crate) fn backoff(max_pause: Duration) -> Backoff {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(1))
        .with_max_delay(max_pause)
        .with_jitter()
        .without_max_times()
        .build()
}
