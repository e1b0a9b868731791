//! `restart_grace=`: until when a server that has just started may grant nothing.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use redis::InfoDict;

/// One run of a server, from its start to its end. A connection never outlives it.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    /// It differs from that of the server's other runs, and from those of other servers.
    pub(crate) id: u64,
    grace_ends: Instant,
}

impl Run {
    /// From the reply to `INFO server`, which has just been read. `None` if it has no uptime.
    pub(crate) fn of(info: &InfoDict, grace: Duration) -> Option<Self> {
        let uptime: i64 = info.get("uptime_in_seconds")?;
        let clock = Duration::from_micros(info.get("server_time_usec").unwrap_or(0));
        // The uptime is the difference of two times that were both rounded down to a second, so
        // the server may have started at the very end of the first.
        let least_uptime = Duration::new(uptime.max(0).unsigned_abs(), clock.subsec_nanos())
            .saturating_sub(Duration::from_secs(1));

        let mut id = DefaultHasher::new();
        match info.get::<String>("run_id") {
            Some(run_id) => run_id.hash(&mut id),
            // Kvrocks has none, so the second of its start stands in.
            None => (i128::from(clock.as_secs()) - i128::from(uptime)).hash(&mut id),
        }
        Some(Self {
            id: id.finish(),
            grace_ends: Instant::now() + grace.saturating_sub(least_uptime),
        })
    }

    /// `None` once the server has certainly been up for the whole grace period.
    pub(crate) fn grace_left(&self) -> Option<Duration> {
        let left = self.grace_ends.saturating_duration_since(Instant::now());
        (!left.is_zero()).then_some(left)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grace_left(info: &str) -> Option<Duration> {
        let run = Run::of(&InfoDict::new(info), Duration::from_secs(600));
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
