//! The message that `distlock run` sends its watchdog again and again, as one line of JSON.

use std::io;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

/// Each heartbeat carries the whole state, so it replaces the one before it.
#[derive(Clone, Copy)]
pub(super) struct Heartbeat {
    /// When the lease ends, on the clock of [`now`], or `None` if it has no deadline. It is a point
    /// in time, not a time left, so that reading a heartbeat late cannot extend the lease.
    pub deadline: Option<Duration>,
    /// Whether `distlock run` has received a stop signal.
    pub got_stop_signal: bool,
    /// Whether `distlock run` knows that the command has ended, and has received every stop signal
    /// from before that. See [`BARRIER`](super::signals::BARRIER).
    pub has_passed_barrier: bool,
}

/// Reads the monotonic clock, which both processes share. An `Instant` cannot be sent between them.
pub(super) fn now() -> io::Result<Duration> {
    Ok(clock_gettime(ClockId::CLOCK_MONOTONIC)?.into())
}

impl Heartbeat {
    pub fn to_line(self) -> io::Result<String> {
        let fields = (self.deadline, self.got_stop_signal, self.has_passed_barrier);
        Ok(serde_json::to_string(&fields)? + "\n")
    }

    pub fn parse(line: &str) -> Option<Self> {
        let (deadline, got_stop_signal, has_passed_barrier) = serde_json::from_str(line).ok()?;
        Some(Self {
            deadline,
            got_stop_signal,
            has_passed_barrier,
        })
    }

    /// The time until the deadline. It is zero if the clock cannot be read.
    pub fn time_left(self) -> Duration {
        let left = |deadline: Duration| deadline.saturating_sub(now().unwrap_or(deadline));
        self.deadline.map_or(Duration::MAX, left)
    }
}
