//! What `distlock run` keeps telling its watchdog, as a line of JSON.

use std::io;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

#[derive(Clone, Copy)]
pub struct Beat {
    /// The lease's deadline, by [`now`]. Not a time left, since a beat may be read late.
    pub deadline: Option<Duration>,
    /// Whether `distlock` has got a stop signal.
    pub is_stopping: bool,
    /// Whether `distlock` knows of the command's end, and has seen every signal from before it.
    pub confirms_exit: bool,
}

/// A clock that both processes share.
pub fn now() -> io::Result<Duration> {
    Ok(clock_gettime(ClockId::CLOCK_MONOTONIC)?.into())
}

impl Beat {
    pub fn line(self) -> io::Result<String> {
        let fields = (self.deadline, self.is_stopping, self.confirms_exit);
        Ok(serde_json::to_string(&fields)? + "\n")
    }

    pub fn parse(line: &str) -> Option<Self> {
        let (deadline, is_stopping, confirms_exit) = serde_json::from_str(line).ok()?;
        Some(Self {
            deadline,
            is_stopping,
            confirms_exit,
        })
    }

    pub fn time_left(self) -> Duration {
        let left = |deadline: Duration| deadline.saturating_sub(now().unwrap_or(deadline));
        self.deadline.map_or(Duration::MAX, left)
    }
}
