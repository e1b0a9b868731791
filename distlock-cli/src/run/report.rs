//! The messages from the watchdog to `distlock run`. Each is a line with a word and a number.
//!
//! `Ready` comes first, and `NotStarted`, `Finished` or `Killed` comes last. If the pipe closes
//! without one of those three, the watchdog was killed or has failed.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::unistd::Pid;

#[derive(Clone, Copy)]
pub(super) enum Report {
    /// The watchdog is in the command's group, and has blocked every signal that can be blocked.
    Ready,
    /// The command is running, with this process id.
    Started(Pid),
    /// The command could not be started.
    NotStarted(Errno),
    /// The command's own process has ended. Its descendants may still be running.
    Exited(ExitStatus),
    /// The group in which the command started has no member left. Its id may now be given to an
    /// unrelated group, so it must not be signalled again.
    GroupGone,
    /// The job is over, and the status in `Exited` is its result.
    Finished,
    /// The watchdog has killed the job, or did not start it because the lease had already ended.
    Killed,
}

impl Report {
    pub fn to_line(self) -> String {
        let (word, number) = match self {
            Self::Ready => ("ready", 0),
            Self::Started(command) => ("started", command.as_raw()),
            Self::NotStarted(error) => ("not-started", error as i32),
            Self::Exited(status) => ("exited", status.into_raw()),
            Self::GroupGone => ("group-ended", 0),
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
            "group-ended" => Self::GroupGone,
            "finished" => Self::Finished,
            "killed" => Self::Killed,
            _ => return None,
        })
    }
}
