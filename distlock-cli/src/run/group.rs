//! The command's process group and its watchdog, as `distlock run` sees them.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use distlock::Lease;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgrp};
use rustix::process::{WaitOptions, wait};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, timeout};

use super::beat::{self, Beat};
use super::descendants::{self, Descendants};
use super::launch::Launch;
use super::report::Report;
use super::signals;
use super::terminal::Terminal;
use crate::failure::{Failure, code};

const LONGEST_REST: Duration = Duration::from_millis(250);

pub enum Outcome {
    /// The job ended without being killed by `distlock` or the watchdog.
    Ended(ExitStatus),
    Killed,
}

/// Dropped, it closes the watchdog's pipe, which ends the whole job.
pub struct Group {
    id: Pid,
    /// Once the group has ended, `id` may be another's.
    has_ended: bool,
    /// Until it has ended. It may lead a group of its own by now, as timeout(1) does.
    command: Option<Pid>,
    status: Option<ExitStatus>,
    ignores_hangup: bool,
    /// These two are for the [`Beat`].
    is_stopping: bool,
    confirms_exit: bool,
    /// The watchdog's last word.
    outcome: Option<Outcome>,
    watchdog: Child,
    pipe: Option<ChildStdin>,
    reports: Lines<BufReader<ChildStdout>>,
    /// Copies of our standard input and output, which the watchdog has under the same numbers.
    stdio: [OwnedFd; 2],
    /// Whether the job's processes, and no others, become our children if the watchdog is killed.
    is_subreaper: bool,
    terminal: Option<Terminal>,
}

impl Group {
    /// Returns once the watchdog is on guard, so that no command ever runs without it.
    pub async fn open() -> io::Result<Self> {
        // If our parent left it ignored, the system would discard the status of every child.
        drop(signal(SignalKind::child())?);
        // Children from before an `exec distlock` could leave us orphans that are not the job's.
        let is_subreaper = reap_children(|_, _| {}) && Pid::this().as_raw() != 1;
        let is_subreaper = is_subreaper && descendants::adopt_orphans();

        // The watchdog leaves the group in order to kill it, which a group's leader cannot do. So
        // another process makes the group. It ends at once, and the group lasts until it is reaped.
        let mut leader = this_program()?;
        let mut leader = leader.arg("__lead").process_group(0).spawn()?;
        let id = id_of(&leader).ok_or_else(not_started)?;

        let stdio = [
            rustix::io::dup(io::stdin())?,
            rustix::io::dup(io::stdout())?,
        ];
        let mut watchdog = this_program()?
            .arg("__watch")
            .process_group(id.as_raw())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let ignores_hangup = leader.wait().await?.success();
        let reports = watchdog.stdout.take().ok_or_else(not_started)?;
        let mut group = Self {
            id,
            has_ended: false,
            command: None,
            status: None,
            ignores_hangup,
            is_stopping: false,
            confirms_exit: false,
            outcome: None,
            pipe: watchdog.stdin.take(),
            reports: BufReader::new(reports).lines(),
            watchdog,
            stdio,
            is_subreaper,
            terminal: Terminal::open(),
        };
        group.next_report().await.ok_or_else(not_started)?;
        Ok(group)
    }

    pub async fn start(&mut self, words: Vec<OsString>, lease: &Lease) -> Result<(), Failure> {
        let program = words.first().cloned().unwrap_or_default();
        let stdio = self.stdio.each_ref().map(AsRawFd::as_raw_fd);
        let launch = Launch {
            words,
            stdio,
            ignores_hangup: self.ignores_hangup,
        };
        self.send(&launch.line()?).await?;
        self.beat(lease).await?;
        let error = tokio::select! {
            biased;
            report = self.next_report() => match report {
                Some(Report::NotStarted(error)) => error,
                _ => return Ok(()),
            },
            () = lease.lost() => return Ok(()),
        };
        let code = match error {
            Errno::ENOENT => code::NOT_FOUND,
            _ => code::NOT_EXECUTABLE,
        };
        let error = io::Error::from(error);
        Err(Failure::new(
            code,
            format!("cannot run {program:?}: {error}"),
        ))
    }

    /// Passes on a signal that `distlock` has got.
    pub fn signal(&mut self, signal: Signal) {
        let is_stop = signals::stopping(self.ignores_hangup).any(|stop| stop == signal);
        self.is_stopping |= is_stop;
        if signal == signals::AFTER_EXIT {
            self.confirms_exit = self.status.is_some();
        } else if is_stop
            && signals::FOR_ALL.contains(&signal)
            && let Some(watchdog) = id_of(&self.watchdog)
        {
            // The snapshot comes first, so that what a handler starts to clean up is not signalled.
            let descendants = Descendants::of(watchdog);
            descendants.signal(&self.groups(), signal);
            // A stopped process would not see it.
            descendants.signal(&self.groups(), Signal::SIGCONT);
        } else if signal == Signal::SIGTSTP {
            // The watchdog undoes it only there.
            if !self.has_ended {
                let _ = killpg(self.id, signal);
            }
        } else {
            for group in self.groups() {
                let _ = killpg(group, signal);
            }
        }
    }

    /// The watchdog's comes first, so that it has a stop signal before that can end the command.
    fn groups(&self) -> Vec<Pid> {
        let id = (!self.has_ended).then_some(self.id);
        id.into_iter().chain(self.command).collect()
    }

    async fn send(&mut self, line: &str) -> io::Result<()> {
        let pipe = self.pipe.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        pipe.write_all(line.as_bytes()).await
    }

    /// Tells the watchdog the lease's deadline, and answers with how soon to do so again.
    async fn beat(&mut self, lease: &Lease) -> io::Result<Duration> {
        let (now, left) = (beat::now()?, distlock::__private::time_left(lease));
        let beat = Beat {
            deadline: left.map(|left| now + left),
            is_stopping: self.is_stopping,
            confirms_exit: self.confirms_exit,
        };
        self.send(&beat.line()?).await?;
        Ok(left.map_or(LONGEST_REST, |left| LONGEST_REST.min(left / 8)))
    }

    /// `None` once the watchdog is gone.
    async fn next_report(&mut self) -> Option<Report> {
        let report = Report::parse(&self.reports.next_line().await.ok()??)?;
        match report {
            Report::Ready | Report::NotStarted(_) => {}
            Report::Started(command) => self.command = Some(command),
            Report::Exited(status) => {
                (self.command, self.status) = (None, Some(status));
                let _ = kill(Pid::this(), signals::AFTER_EXIT);
            }
            Report::GroupEnded => self.has_ended = true,
            Report::Finished => self.outcome = self.status.map(Outcome::Ended),
            Report::Killed => self.outcome = Some(Outcome::Killed),
        }
        Some(report)
    }

    /// Resolves when the watchdog is gone, as it is when the job is over.
    pub async fn keep_informed(&mut self, lease: &Lease) {
        while let Ok(rest) = self.beat(lease).await {
            if let Ok(None) = timeout(rest, self.next_report()).await {
                break;
            }
        }
    }

    /// Has the job killed unless it is over, and waits for that.
    pub async fn disband(mut self, lease: &Lease) -> io::Result<Outcome> {
        self.pipe = None;
        if let Some(watchdog) = id_of(&self.watchdog) {
            // It may have been stopped with the group.
            let _ = kill(watchdog, Signal::SIGCONT);
        }
        while self.next_report().await.is_some() {}
        self.watchdog.wait().await?;
        let outcome = match self.outcome.take() {
            Some(outcome) => outcome,
            None => self.kill_without_watchdog(lease).await,
        };
        let was_killed = match outcome {
            Outcome::Ended(status) => status.signal() == Some(Signal::SIGKILL as i32),
            Outcome::Killed => true,
        };
        match &self.terminal {
            Some(terminal) if was_killed => terminal.rescue(self.id, getpgrp()),
            Some(terminal) => drop(terminal.pass(self.id, getpgrp())),
            None => {}
        }
        Ok(outcome)
    }

    async fn kill_without_watchdog(&self, lease: &Lease) -> Outcome {
        let status = self.status_if_killed_too(lease).await;
        let groups = self.groups();
        let descendants = Descendants::from_roots(|process| groups.contains(&process.group));
        descendants.signal(&groups, Signal::SIGKILL);
        if self.is_subreaper {
            descendants::kill_all(|pause| {
                std::thread::sleep(pause);
                reap_children(|_, _| {})
            });
        }
        status.map_or(Outcome::Killed, Outcome::Ended)
    }

    /// A `SIGKILL` to the whole group, as by `kill -9 0`, ends the watchdog with the command. That is
    /// no lost lease, so the command gets a moment in which to be seen dead.
    async fn status_if_killed_too(&self, lease: &Lease) -> Option<ExitStatus> {
        let end = Instant::now() + LONGEST_REST;
        let mut status = ExitStatus::from_raw(Signal::SIGKILL as i32);
        while self.status.is_none() && lease.is_held() && Instant::now() < end {
            reap_children(|id, reaped| {
                if Some(id) == self.command {
                    status = reaped;
                }
            });
            if (self.groups().iter()).all(|&group| killpg(group, None).is_err()) {
                return Some(status);
            }
            sleep(Duration::from_millis(5)).await;
        }
        None
    }
}

fn this_program() -> io::Result<Command> {
    // This path outlasts an upgrade, and gives the watchdog a name that `killall distlock` misses.
    Ok(Command::new(match cfg!(target_os = "linux") {
        true => "/proc/self/exe".into(),
        false => std::env::current_exe()?,
    }))
}

/// `None` once it has been reaped.
fn id_of(child: &Child) -> Option<Pid> {
    child.id().map(|id| Pid::from_raw(id as i32))
}

fn not_started() -> io::Error {
    io::Error::other("the watchdog did not start")
}

/// Reaps the children that have ended, and answers whether none is left.
fn reap_children(mut reaped: impl FnMut(Pid, ExitStatus)) -> bool {
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some((id, status))) => reaped(
                Pid::from_raw(id.as_raw_pid()),
                ExitStatus::from_raw(status.as_raw()),
            ),
            Ok(None) => return false,
            Err(error) => return error == rustix::io::Errno::CHILD,
        }
    }
}
