//! Works out from a server's uptime when its `restart_grace=` ends.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use redis::InfoDict;

/// One run of a server process, from its start to its exit. A connection never outlives the run.
#[derive(Clone, Copy)]
pub(crate) struct ServerRun {
    /// Tells this run from the server's other runs, and from those of other servers.
    pub(crate) id: u64,
    grace_ends: Instant,
}

impl ServerRun {
    /// Reads a reply to `INFO server` that has just arrived. It returns `None` if that has no
    /// uptime.
    pub(super) fn from_info(info: &InfoDict, grace: Duration) -> Option<Self> {
        let uptime: i64 = info.get("uptime_in_seconds")?;
        let clock = Duration::from_micros(info.get("server_time_usec").unwrap_or(0));
        // The uptime is the difference of two times that were each rounded down to a second. To be
        // safe, assume that the server started at the very end of the first of those seconds.
        let least_uptime = Duration::new(uptime.max(0).unsigned_abs(), clock.subsec_nanos())
            .saturating_sub(Duration::from_secs(1));

        let mut id = DefaultHasher::new();
        match info.get::<String>("run_id") {
            Some(run_id) => run_id.hash(&mut id),
            // Kvrocks has no `run_id`, so the second in which it started is used instead.
            None => (i128::from(clock.as_secs()) - i128::from(uptime)).hash(&mut id),
        }
        Some(Self {
            id: id.finish(),
            grace_ends: Instant::now() + grace.saturating_sub(least_uptime),
        })
    }

    /// The rest of the grace period, or `None` once the server has certainly been up for all of it.
    pub(crate) fn grace_left(&self) -> Option<Duration> {
        let left = self.grace_ends.saturating_duration_since(Instant::now());
        (!left.is_zero()).then_some(left)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grace_left(info: &str) -> Option<Duration> {
        let run = ServerRun::from_info(&InfoDict::new(info), Duration::from_secs(600));
        run.unwrap().grace_left()
    }

    #[test]
    fn an_uptime_that_may_have_been_rounded_up_does_not_end_the_grace() {
        assert!(grace_left("uptime_in_seconds:600\r\nserver_time_usec:7000001").is_some());
        assert!(grace_left("uptime_in_seconds:601\r\nserver_time_usec:7000001").is_none());
        assert!(grace_left("uptime_in_seconds:-5") > Some(Duration::from_secs(599)));
        assert!(grace_left(&format!("uptime_in_seconds:{}", i64::MAX)).is_none());
    }
}
