//! Time limits that a slow machine does not exceed.

use std::num::NonZero;
use std::time::{Duration, Instant};

/// How often a condition is checked while something waits for it.
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The longest that the checker waits for anything, however busy the machine is.
pub const HARD_LIMIT: Duration = Duration::from_secs(300);

/// Polls `condition` until it is true, and panics after [`HARD_LIMIT`]. This is for the steps of
/// injecting a fault, whose duration says nothing about distlock.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < HARD_LIMIT,
            "timed out waiting until {what}"
        );
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// A stopwatch that runs slower while the machine is overloaded.
///
/// A fixed limit on progress would fail a correct lock on a busy machine, and a very long one would
/// hide a lock that stalls for half a minute and then recovers. So while a core is free this
/// stopwatch counts real time, and while, say, three threads compete for each core it counts a
/// third of it. Only Linux reports its load in this way. Elsewhere it always counts real time.
pub struct LoadAdjustedTimer {
    started: Instant,
    last_reading: Instant,
    counted: Duration,
    cores: usize,
}

impl LoadAdjustedTimer {
    pub fn start() -> Self {
        let started = Instant::now();
        Self {
            started,
            last_reading: started,
            counted: Duration::ZERO,
            cores: std::thread::available_parallelism().map_or(1, NonZero::get),
        }
    }

    /// Returns whether `limit` has been counted, or [`HARD_LIMIT`] has really passed. Each call
    /// samples the load, so call it about once in each [`POLL_INTERVAL`].
    pub fn has_exceeded(&mut self, limit: Duration) -> bool {
        let now = Instant::now();
        self.count(now - self.last_reading, busy_threads().unwrap_or(0));
        self.last_reading = now;
        self.counted > limit || self.elapsed() > HARD_LIMIT
    }

    /// The real time since the start.
    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    /// Real time divided by counted time. It is 1 on a machine that is not overloaded.
    pub fn slowdown(&self) -> f64 {
        if self.counted.is_zero() {
            return 1.0;
        }
        (self.last_reading - self.started).div_duration_f64(self.counted)
    }

    fn count(&mut self, time: Duration, busy_threads: usize) {
        self.counted += time.mul_f64(self.cores as f64 / busy_threads.max(self.cores) as f64);
    }
}

/// The number of threads, apart from this one, that are running or waiting for a core or a disk.
fn busy_threads() -> Option<usize> {
    let stat = std::fs::read_to_string("/proc/stat").ok()?;
    let field = |name| {
        let value = stat
            .lines()
            .rev()
            .find_map(|line| line.strip_prefix(name))?;
        value.trim().parse::<usize>().ok()
    };
    Some((field("procs_running")? + field("procs_blocked")?).saturating_sub(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_counts_in_full_until_threads_compete_for_the_cores() {
        let counted_seconds = |busy_threads| {
            let mut timer = LoadAdjustedTimer::start();
            timer.cores = 2;
            timer.count(Duration::from_secs(8), busy_threads);
            timer.counted.as_secs()
        };
        assert_eq!([0, 2, 4, 16].map(counted_seconds), [8, 8, 4, 1]);
    }
}
