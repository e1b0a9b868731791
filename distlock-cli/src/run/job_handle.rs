//! The job and its watchdog, as `distlock run` controls them. `mod.rs` gives the overview.
//!
//! # Algorithm
//!
//! 1. [`JobHandle::start_watchdog`] creates a process group and starts the watchdog in it.
//! 2. [`JobHandle::start_command`] has the watchdog start the command.
//! 3. While the job runs, [`JobHandle::send_heartbeats`] writes the lease's deadline and reads the
//!    watchdog's reports, and [`JobHandle::handle_signal`] forwards signals to the job.
//! 4. [`JobHandle::finish`] closes the watchdog's input and waits for it to exit. If the watchdog
//!    did not report how the job ended, it was killed itself, and this process kills the job.
//!
//! One task owns the handle, so its fields need no lock.
//!
//! # Invariants
//!
//! - A heartbeat's deadline is never later than the lease's own.
//! - When `finish` returns an outcome, the job is over or has been killed.
//! - An id is not signalled once the watchdog has reported its process or group gone, because the
//!   kernel may give that id to an unrelated process.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus, Stdio};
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

use super::command_spec::CommandSpec;
use super::descendants::{self, Descendants};
use super::heartbeat::{self, Heartbeat};
use super::report::Report;
use super::signals;
use super::terminal::Terminal;
use crate::failure::{Failure, code};

/// The longest time between two heartbeats.
const MAX_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);

/// How long to wait, after the watchdog was killed, to see whether the command was killed with it.
const GROUP_KILL_GRACE: Duration = Duration::from_millis(250);

pub(super) enum Outcome {
    /// The command ended with this status, and not because `distlock run` or the watchdog killed
    /// it.
    Ended(ExitStatus),
    /// The job was killed, or never started, because the lease or the watchdog had ended.
    Killed,
}

/// Dropping the handle closes the watchdog's input, which makes the watchdog kill the job.
pub(super) struct JobHandle {
    /// The process group in which the watchdog and the command start.
    group: Pid,
    /// Whether `group` has lost its last member, after which its id may be reused.
    is_group_gone: bool,
    /// The command's process id while it runs. It is also signalled as a group id, because the
    /// command may have made a group of its own, as timeout(1) does.
    command: Option<Pid>,
    /// The command's exit status, once the watchdog has reported it.
    status: Option<ExitStatus>,
    /// Whether this process was started with `HUP` ignored, as under nohup(1).
    ignores_hangup: bool,
    /// The value for [`Heartbeat::got_stop_signal`].
    got_stop_signal: bool,
    /// The value for [`Heartbeat::has_passed_barrier`].
    has_passed_barrier: bool,
    /// How the job ended, from the watchdog's final report.
    outcome: Option<Outcome>,
    watchdog: Child,
    /// `None` once `finish` has closed it.
    watchdog_input: Option<ChildStdin>,
    reports: Lines<BufReader<ChildStdout>>,
    /// Copies of our standard input and output, for the command. The watchdog inherits them under
    /// the same descriptor numbers.
    stdio: [OwnedFd; 2],
    /// Whether the job's processes, and no others, become our children if the watchdog is killed.
    is_subreaper: bool,
    terminal: Option<Terminal>,
}

impl JobHandle {
    /// Starts the watchdog in a new process group, and waits until it reports that it is ready.
    pub async fn start_watchdog() -> io::Result<Self> {
        // Install a handler for `CHLD`. If our parent left that signal ignored, the kernel would
        // discard the exit status of every child.
        drop(signal(SignalKind::child())?);
        // Adopt orphans only if they can come from the job alone. That is not so for process 1, nor
        // if we have inherited children from a script that ended in `exec distlock`.
        let is_subreaper = reap_children(|_, _| {}) && Pid::this().as_raw() != 1;
        let is_subreaper = is_subreaper && descendants::become_subreaper();

        // The watchdog must leave the group before it kills the group, and a group's leader cannot
        // leave. So a separate process creates the group. That process exits at once, but the group
        // exists until we reap it, and by then the watchdog has joined.
        let mut leader = current_program()?;
        let mut leader = leader.arg("__lead").process_group(0).spawn()?;
        let group = id_of(&leader).ok_or_else(watchdog_failed)?;

        let stdio = [
            rustix::io::dup(io::stdin())?,
            rustix::io::dup(io::stdout())?,
        ];
        let mut watchdog = current_program()?
            .arg("__watch")
            .process_group(group.as_raw())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let ignores_hangup = leader.wait().await?.success();
        let reports = watchdog.stdout.take().ok_or_else(watchdog_failed)?;
        let mut job = Self {
            group,
            is_group_gone: false,
            command: None,
            status: None,
            ignores_hangup,
            got_stop_signal: false,
            has_passed_barrier: false,
            outcome: None,
            watchdog_input: watchdog.stdin.take(),
            reports: BufReader::new(reports).lines(),
            watchdog,
            stdio,
            is_subreaper,
            terminal: Terminal::open(),
        };
        job.next_report().await.ok_or_else(watchdog_failed)?;
        Ok(job)
    }

    /// Has the watchdog start the command, and fails if the program cannot be run. If the lease or
    /// the watchdog ends while this waits, it returns `Ok` and leaves that for `finish` to report.
    pub async fn start_command(
        &mut self,
        argv: Vec<OsString>,
        lease: &Lease,
    ) -> Result<(), Failure> {
        let program = argv.first().cloned().unwrap_or_default();
        let stdio = self.stdio.each_ref().map(AsRawFd::as_raw_fd);
        let spec = CommandSpec {
            argv,
            stdio,
            ignores_hangup: self.ignores_hangup,
        };
        self.send(&spec.to_line()?).await?;
        self.send_heartbeat(lease).await?;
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

    /// Records a signal that this process has received, and forwards it unless it is the barrier.
    pub fn handle_signal(&mut self, signal: Signal) {
        let is_stop = signals::stop_signals(self.ignores_hangup).any(|stop| stop == signal);
        self.got_stop_signal |= is_stop;
        if signal == signals::BARRIER {
            self.has_passed_barrier = self.status.is_some();
        } else if is_stop
            && signals::SENT_TO_DESCENDANTS.contains(&signal)
            && let Some(watchdog) = id_of(&self.watchdog)
        {
            // Take the snapshot before sending anything, so that it leaves out the processes that a
            // signal handler starts in order to clean up.
            let descendants = Descendants::of(watchdog);
            descendants.signal(&self.groups(), signal);
            // A suspended process does not act on the signal until it is continued.
            descendants.signal(&self.groups(), Signal::SIGCONT);
        } else if signal == Signal::SIGTSTP {
            // Suspend only the watchdog's group, because the watchdog continues no other.
            if !self.is_group_gone {
                let _ = killpg(self.group, signal);
            }
        } else {
            for group in self.groups() {
                let _ = killpg(group, signal);
            }
        }
    }

    /// The process groups to signal. The watchdog's group comes first, so that the watchdog has a
    /// stop signal pending before that signal can end the command.
    fn groups(&self) -> Vec<Pid> {
        let group = (!self.is_group_gone).then_some(self.group);
        group.into_iter().chain(self.command).collect()
    }

    async fn send(&mut self, line: &str) -> io::Result<()> {
        let input = self.watchdog_input.as_mut();
        let input = input.ok_or(io::ErrorKind::BrokenPipe)?;
        input.write_all(line.as_bytes()).await
    }

    /// Sends one heartbeat, and returns the time until the next. That time shrinks as the deadline
    /// nears, so that the watchdog learns of a late renewal before the old deadline passes.
    async fn send_heartbeat(&mut self, lease: &Lease) -> io::Result<Duration> {
        // The clock is read first, so that a pause between the two reads makes the deadline
        // earlier.
        let (now, left) = (heartbeat::now()?, lease.time_left());
        let heartbeat = Heartbeat {
            deadline: left.map(|left| now + left),
            got_stop_signal: self.got_stop_signal,
            has_passed_barrier: self.has_passed_barrier,
        };
        self.send(&heartbeat.to_line()?).await?;
        Ok(left.map_or(MAX_HEARTBEAT_INTERVAL, |left| {
            MAX_HEARTBEAT_INTERVAL.min(left / 8)
        }))
    }

    /// Reads the next report and records what it says. Returns `None` once the watchdog is gone.
    /// It is cancel safe.
    async fn next_report(&mut self) -> Option<Report> {
        let report = Report::parse(&self.reports.next_line().await.ok()??)?;
        match report {
            Report::Ready | Report::NotStarted(_) => {}
            Report::Started(command) => self.command = Some(command),
            Report::Exited(status) => {
                (self.command, self.status) = (None, Some(status));
                let _ = kill(Pid::this(), signals::BARRIER);
            }
            Report::GroupGone => self.is_group_gone = true,
            Report::Finished => self.outcome = self.status.map(Outcome::Ended),
            Report::Killed => self.outcome = Some(Outcome::Killed),
        }
        Some(report)
    }

    /// Sends heartbeats and reads reports until the watchdog is gone, as it is when the job is
    /// over.
    pub async fn send_heartbeats(&mut self, lease: &Lease) {
        while let Ok(interval) = self.send_heartbeat(lease).await {
            if let Ok(None) = timeout(interval, self.next_report()).await {
                break;
            }
        }
    }

    /// Has the watchdog kill the job unless it is already over, and waits for that. It then takes
    /// the terminal back from the job.
    pub async fn finish(mut self, lease: &Lease) -> io::Result<Outcome> {
        self.watchdog_input = None;
        if let Some(watchdog) = id_of(&self.watchdog) {
            // A `SIGSTOP` to the command's group would have suspended the watchdog too.
            let _ = kill(watchdog, Signal::SIGCONT);
        }
        while self.next_report().await.is_some() {}
        self.watchdog.wait().await?;
        let outcome = match self.outcome.take() {
            Some(outcome) => outcome,
            None => self.kill_without_watchdog(lease).await,
        };
        let was_killed = match outcome {
            Outcome::Ended(status) => signals::is_sigkill(status),
            Outcome::Killed => true,
        };
        match &self.terminal {
            Some(terminal) if was_killed => terminal.transfer_and_reset(self.group, getpgrp()),
            Some(terminal) => drop(terminal.transfer(self.group, getpgrp())),
            None => {}
        }
        Ok(outcome)
    }

    /// Kills the job after the watchdog has died without a final report.
    async fn kill_without_watchdog(&self, lease: &Lease) -> Outcome {
        let status = self.status_if_killed_with_watchdog(lease).await;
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

    /// Returns the command's status if it died together with the watchdog.
    ///
    /// A `SIGKILL` to the whole group, as from `kill -9 0`, ends both. That should be reported as
    /// the command's own end and not as a lost lease. The command may die slightly later than the
    /// watchdog, so this polls for a short time, but only while the lease is held.
    async fn status_if_killed_with_watchdog(&self, lease: &Lease) -> Option<ExitStatus> {
        let end = Instant::now() + GROUP_KILL_GRACE;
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

/// The entry point of the process that creates the command's group.
///
/// It also finds out whether `HUP` was inherited as ignored: it raises `HUP`, and so exits with
/// success only in that case.
pub fn group_leader_main() -> ExitCode {
    signals::raise_unblocked(Signal::SIGHUP);
    ExitCode::SUCCESS
}

/// A command that runs this same executable again.
fn current_program() -> io::Result<Command> {
    // `/proc/self/exe` still works after an upgrade has replaced the file. It also gives the
    // watchdog another process name, so that `killall distlock` does not kill both processes.
    Ok(Command::new(match cfg!(target_os = "linux") {
        true => "/proc/self/exe".into(),
        false => std::env::current_exe()?,
    }))
}

/// The child's process id, or `None` once the child has been reaped.
fn id_of(child: &Child) -> Option<Pid> {
    child.id().map(|id| Pid::from_raw(id as i32))
}

fn watchdog_failed() -> io::Error {
    io::Error::other("the watchdog did not start")
}

/// Reaps the children that have ended, calls `on_reaped` for each, and returns whether no child is
/// left. It does not block.
fn reap_children(mut on_reaped: impl FnMut(Pid, ExitStatus)) -> bool {
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some((id, status))) => on_reaped(
                Pid::from_raw(id.as_raw_pid()),
                ExitStatus::from_raw(status.as_raw()),
            ),
            Ok(None) => return false,
            Err(error) => return error == rustix::io::Errno::CHILD,
        }
    }
}
