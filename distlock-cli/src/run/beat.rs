//! What `distlock run` tells its watchdog: a line of two numbers, with 0 for none.

use std::io;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;

#[derive(Clone, Copy, Default)]
pub struct Beat {
    /// The lease's deadline, by [`now`]. Not a time left, since a beat may be read late.
    pub deadline: Option<Duration>,
    pub command: Option<Pid>,
}

/// A clock that both processes share.
pub fn now() -> io::Result<Duration> {
    Ok(clock_gettime(ClockId::CLOCK_MONOTONIC)?.into())
}

impl Beat {
    pub fn line(self) -> String {
        let deadline = self.deadline.unwrap_or_default().as_micros();
        format!("{deadline} {}\n", self.command.map_or(0, Pid::as_raw))
    }

    pub fn parse(line: &str) -> Option<Self> {
        let (deadline, command) = line.split_once(' ')?;
        let (deadline, command) = (deadline.parse().ok()?, command.parse().ok()?);
        Some(Self {
            deadline: (deadline > 0).then(|| Duration::from_micros(deadline)),
            command: (command > 1).then(|| Pid::from_raw(command)),
        })
    }
}
