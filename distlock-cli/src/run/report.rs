//! What the watchdog tells `distlock run`: a line with a word and a number.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::unistd::Pid;

#[derive(Clone, Copy)]
pub enum Report {
    /// The watchdog is in the command's group, and signals cannot end it.
    Ready,
    Started(Pid),
    NotStarted(Errno),
    /// The command's own process has ended. Its descendants may still be running.
    Exited(ExitStatus),
    /// The watchdog's group has no member left, so its id may pass to another group.
    GroupEnded,
    /// The job is over, and the watchdog did not cut it short.
    Finished,
    /// The watchdog has killed the job, or the lease ended before its start.
    Killed,
}

impl Report {
    pub fn line(self) -> String {
        let (word, number) = match self {
            Self::Ready => ("ready", 0),
            Self::Started(command) => ("started", command.as_raw()),
            Self::NotStarted(error) => ("not-started", error as i32),
            Self::Exited(status) => ("exited", status.into_raw()),
            Self::GroupEnded => ("group-ended", 0),
            Self::Finished => ("finished", 0),
            Self::Killed => ("killed", 0),
        };
        format!("{word} {number}\n")
    }

    pub fn parse(line: &str) -> Option<Self> {
        let (word, number) = line.split_once(' ')?;
        let number = number.parse().ok()?;
        Some(match word {
            "ready" => Self::Ready,
            "started" => Self::Started(Pid::from_raw(number)),
            "not-started" => Self::NotStarted(Errno::from_raw(number)),
            "exited" => Self::Exited(ExitStatus::from_raw(number)),
            "group-ended" => Self::GroupEnded,
            "finished" => Self::Finished,
            "killed" => Self::Killed,
            _ => return None,
        })
    }
}
