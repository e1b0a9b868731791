//! Time limits that a slow machine does not exceed.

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
}

impl LoadAdjustedTimer {
    pub fn start() -> Self {
        let started = Instant::now();
        Self {
            started,
            last_reading: started,
            counted: Duration::ZERO,
        }
    }

    /// Returns whether `limit` has been counted, or [`HARD_LIMIT`] has really passed. Each call
    /// samples the load, so call it about once in each [`POLL_INTERVAL`].
    pub fn has_exceeded(&mut self, limit: Duration) -> bool {
        let now = Instant::now();
        let stat = std::fs::read_to_string("/proc/stat").unwrap_or_default();
        self.counted += (now - self.last_reading).mul_f64(core_share(&stat).unwrap_or(1.0));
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
}

/// The share of a core that each busy thread gets, from the text of `/proc/stat`. A thread is busy
/// if it is running, or waiting for a core or a disk. The calling thread is not counted.
///
/// The file counts the threads of the whole host, even inside a container. So the cores are counted
/// from it too, or other containers' threads would look like an overload of this one's few cores.
fn core_share(stat: &str) -> Option<f64> {
    let after = |name: &'static str| stat.lines().filter_map(move |line| line.strip_prefix(name));
    let field = |name| after(name).next()?.trim().parse::<usize>().ok();
    let busy_threads = (field("procs_running")? + field("procs_blocked")?).saturating_sub(1);
    // The line `cpu` is the total, and `cpu0`, `cpu1` and so on are the cores.
    let cores = after("cpu").filter(|rest| !rest.starts_with(' ')).count();
    (cores > 0).then(|| cores as f64 / busy_threads.max(cores) as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counted_seconds(cores: usize, busy_threads: usize) -> u64 {
        let cores = String::from_iter((0..cores).map(|n| format!("cpu{n} 1 2 3\n")));
        let running = busy_threads + 1;
        let stat = format!("cpu  1 2 3\n{cores}procs_running {running}\nprocs_blocked 0\n");
        let share = core_share(&stat).unwrap();
        Duration::from_secs(8).mul_f64(share).as_secs()
    }

    #[test]
    fn time_counts_in_full_until_threads_compete_for_the_cores() {
        let on_two_cores = |busy_threads| counted_seconds(2, busy_threads);
        assert_eq!([0, 2, 4, 16].map(on_two_cores), [8, 8, 4, 1]);
    }

    #[test]
    fn a_large_host_with_free_cores_is_not_overloaded() {
        assert_eq!(counted_seconds(64, 40), 8);
    }
}
