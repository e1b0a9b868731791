//! Pauses between retries.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

pub(crate) type Backoff = backon::ExponentialBackoff;

/// Endless pauses that double from 1 ms up to `longest`, each stretched by up to as much again.
pub(crate) fn backoff(longest: Duration) -> Backoff {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(1))
        .with_max_delay(longest)
        .with_jitter()
        .without_max_times()
        .build()
}
