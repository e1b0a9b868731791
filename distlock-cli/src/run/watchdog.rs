//! The watchdog process, which is the command's parent. It decides when the job is over, and kills
//! the job if the lease ends or `distlock run` is killed or frozen. `mod.rs` gives the overview.
//!
//! The watchdog is a member of the command's process group, so that it sees the signals that are
//! sent to the group, such as Ctrl-C. It blocks them all, so they do not end it.
//!
//! # Algorithm
//!
//! Three threads each block on one source, and send [`Event`]s to the main thread: one reads
//! heartbeats, one receives signals, and one reaps children. A fourth handles the terminal. The
//! main thread owns the [`Job`], and processes events until one of these things happens:
//!
//! - Every process of the job has ended. The job is over.
//! - The command has exited normally, and both this process and `distlock run` have passed the
//!   [`BARRIER`] without a stop signal. The job is over, and its background processes keep running.
//! - The deadline of the last heartbeat passes, or the input closes. The watchdog kills the job.
//!
//! # Invariants
//!
//! - The main thread never waits for an event past the last deadline without killing the job.
//! - The final report is written only after the job is over or has been killed, so `distlock run`
//!   may release the lock when it has read that report.
//! - The id of a group that was found empty is not signalled again, because the kernel may give it
//!   to an unrelated process. Only a watchdog that is not a subreaper has to poll for that.

use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill, killpg};
use nix::unistd::{Pid, getpgid, getpgrp, getppid, setpgid};
use rustix::process::{WaitOptions, wait};
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};

use super::command_spec::CommandSpec;
use super::descendants::{self, Descendants};
use super::heartbeat::Heartbeat;
use super::report::Report;
use super::signals::{self, BARRIER};
use super::terminal::Terminal;
use crate::failure::{Failure, code};

/// How often a watchdog that is not a subreaper checks whether the job's groups are empty.
const GROUP_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Whether the group in which the command started has lost its last member, after which its id may
/// be reused. The main thread sets it once, and the terminal thread reads it before it signals the
/// group. It publishes no other data.
static IS_GROUP_GONE: AtomicBool = AtomicBool::new(false);

enum Event {
    Heartbeat(Heartbeat),
    /// `distlock run` has closed the pipe, or has died.
    InputClosed,
    /// A stop signal or the barrier has arrived.
    Signal(Signal),
    /// The command's own process has ended.
    Exited(ExitStatus),
    /// The last child has been reaped.
    NoChildren,
}

/// The entry point of the watchdog. It reads a [`CommandSpec`] and then [`Heartbeat`]s from its
/// standard input, and writes [`Report`]s to its standard output.
pub fn watchdog_main() -> Result<ExitCode, Failure> {
    let misuse = || Failure::new(code::USAGE, "this is for `distlock run` to start");
    let group = getpgrp();
    let parent_group = getpgid(Some(getppid())).map_err(io::Error::from)?;
    // The watchdog may kill its group, so it runs only in one that was made for it.
    if group == Pid::this() || group == parent_group {
        return Err(misuse());
    }
    // Block every signal, because those that are sent to the group are meant for the command.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let mut mask = mask.map_err(io::Error::from)?;
    // The command gets the mask that we inherited, without what `distlock run` blocked for itself.
    signals::blocked().for_each(|signal| mask.remove(signal));
    stop_ignoring_ttin()?;
    let (terminal, is_subreaper) = (Terminal::open(), descendants::become_subreaper());
    report(Report::Ready);

    let mut lines = io::stdin().lines().map_while(Result::ok);
    let (Some(spec), Some(heartbeat)) = (lines.next(), lines.next()) else {
        report(Report::Killed);
        return Ok(ExitCode::SUCCESS);
    };
    // This unlocks the standard input for the thread that reads the remaining heartbeats.
    drop(lines);
    let spec = CommandSpec::parse(&spec).ok_or_else(misuse)?;
    let heartbeat = Heartbeat::parse(&heartbeat).ok_or_else(misuse)?;

    let (sender, events) = mpsc::channel();
    thread::Builder::new().spawn(move || handle_job_control(group, parent_group))?;
    spawn_event_thread(&sender, read_heartbeats)?;
    spawn_event_thread(&sender, move |sender| {
        receive_signals(spec.ignores_hangup, sender)
    })?;
    if heartbeat.time_left().is_zero() {
        report(Report::Killed);
        return Ok(ExitCode::SUCCESS);
    }
    let command = match spec.spawn(&mask) {
        Ok(command) => command,
        Err(error) => {
            report(Report::NotStarted(error));
            return Ok(ExitCode::SUCCESS);
        }
    };
    report(Report::Started(command));
    spawn_event_thread(&sender, move |sender| reap(command, sender))?;

    let mut job = Job {
        group,
        command: Some(command),
        is_subreaper,
        terminal,
        events,
        status: None,
        got_stop_signal: false,
        has_passed_barrier: false,
        has_parent_passed_barrier: false,
        has_children: true,
    };
    // If the command had already exited normally, the kill hits only what it left in the
    // background, and its exit status still counts.
    let is_finished = job.supervise(heartbeat) || {
        job.kill(parent_group);
        job.has_exited_normally()
    };
    report(match is_finished {
        true => Report::Finished,
        false => Report::Killed,
    });
    Ok(ExitCode::SUCCESS)
}

/// What the watchdog knows about the job. Only the main thread uses it.
struct Job {
    /// The process group in which the watchdog and the command started.
    group: Pid,
    /// The command's process id, which is also a group id if the command has made a group of its
    /// own. It becomes `None` when the id could be reused.
    command: Option<Pid>,
    /// Whether the job's orphans become our children. If not, the job is known only by its groups.
    is_subreaper: bool,
    terminal: Option<Terminal>,
    events: Receiver<Event>,
    /// The command's exit status, once it has ended.
    status: Option<ExitStatus>,
    /// Whether this process or `distlock run` has received a stop signal.
    got_stop_signal: bool,
    /// Whether this process has received every stop signal from before the command's end.
    has_passed_barrier: bool,
    /// The same for `distlock run`, which may have been sent a stop signal together with the
    /// command.
    has_parent_passed_barrier: bool,
    has_children: bool,
}

impl Job {
    /// Processes events. Returns `true` when the job is over, and `false` when it has to be killed.
    fn supervise(&mut self, mut heartbeat: Heartbeat) -> bool {
        while !self.is_over() {
            let mut timeout = heartbeat.time_left();
            if self.status.is_some() && !self.is_subreaper {
                timeout = timeout.min(GROUP_POLL_INTERVAL);
            }
            match self.events.recv_timeout(timeout) {
                Ok(Event::Heartbeat(next)) => {
                    heartbeat = next;
                    self.got_stop_signal |= heartbeat.got_stop_signal;
                    self.has_parent_passed_barrier = heartbeat.has_passed_barrier;
                }
                Ok(Event::InputClosed) => return false,
                Ok(event) => self.handle(event),
                Err(_) if heartbeat.time_left().is_zero() => return false,
                Err(_) => {}
            }
            self.forget_empty_groups();
        }
        true
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Heartbeat(_) | Event::InputClosed => {}
            Event::Signal(BARRIER) => self.has_passed_barrier = self.status.is_some(),
            Event::Signal(signal) => {
                self.got_stop_signal = true;
                self.forward_terminal_signal(signal);
            }
            Event::Exited(status) => {
                self.status = Some(status);
                report(Report::Exited(status));
                let _ = kill(Pid::this(), BARRIER);
            }
            Event::NoChildren => self.has_children = false,
        }
    }

    /// Forwards Ctrl-C and Ctrl-\ to the job's other groups once the command has ended. The
    /// terminal signals only its foreground group, where the watchdog may by then be the only
    /// process.
    fn forward_terminal_signal(&self, signal: Signal) {
        if self.status.is_some()
            && !IS_GROUP_GONE.load(SeqCst)
            && [Signal::SIGINT, Signal::SIGQUIT].contains(&signal)
            && (self.terminal.as_ref()).is_some_and(|terminal| terminal.is_foreground(self.group))
        {
            (Descendants::of(Pid::this()).outside(self.group)).signal(&[], signal);
        }
    }

    /// Whether the command has exited by itself, with no stop signal. Only then can we assume that
    /// it meant to leave its remaining processes running.
    fn has_exited_normally(&self) -> bool {
        !self.got_stop_signal && self.status.is_some_and(|status| status.signal().is_none())
    }

    fn is_over(&self) -> bool {
        self.have_all_ended()
            || (self.has_passed_barrier
                && self.has_parent_passed_barrier
                && self.has_exited_normally())
    }

    fn have_all_ended(&self) -> bool {
        if self.is_subreaper {
            return !self.has_children;
        }
        IS_GROUP_GONE.load(SeqCst) && self.command.is_none()
    }

    /// Forgets the ids that could be reused. Once the command has been reaped, a group id belongs
    /// to the job only while that group has a member.
    fn forget_empty_groups(&mut self) {
        if self.status.is_none() {
            return;
        }
        if self.is_subreaper {
            // The watchdog stays in `group`, which keeps that id reserved. It finds all the other
            // processes through `/proc`, so it no longer needs the command's id.
            self.command = None;
            return;
        }
        self.command = self.command.filter(|&id| killpg(id, None).is_ok());
        if !IS_GROUP_GONE.load(SeqCst) {
            // To learn whether the group has any other member, leave it and try to join it again.
            // Joining fails if the group is empty.
            self.leave_group();
            if setpgid(Pid::this(), self.group).is_err() {
                IS_GROUP_GONE.store(true, SeqCst);
                report(Report::GroupGone);
            }
        }
    }

    fn leave_group(&self) {
        let _ = setpgid(Pid::this(), Pid::this());
    }

    /// Kills the job, and returns when the command and every adopted process have ended.
    fn kill(&mut self, parent_group: Pid) {
        // Leave the group, so that one signal can kill all of it. If the members were killed one by
        // one, a shell could see its child die and start its next command.
        self.leave_group();
        if let Some(terminal) = &self.terminal {
            terminal.transfer_and_reset(self.group, parent_group);
        }
        signal_group(self.group, Signal::SIGKILL);
        if let Some(command) = self.command {
            let _ = killpg(command, Signal::SIGKILL);
        }
        descendants::kill_all(|pause| {
            while self.has_children
                && let Ok(event) = self.events.recv_timeout(pause)
            {
                self.handle(event);
            }
            !self.has_children
        });
    }
}

/// Signals the group in which the command started, unless its id may have been reused.
fn signal_group(group: Pid, signal: Signal) {
    if !IS_GROUP_GONE.load(SeqCst) {
        let _ = killpg(group, signal);
    }
}

/// Sends a report. A write error is ignored: it means that `distlock run` is gone, and the watchdog
/// also learns that from its closed input.
fn report(report: Report) {
    let _ = io::stdout().write_all(report.to_line().as_bytes());
}

fn spawn_event_thread(
    sender: &Sender<Event>,
    work: impl FnOnce(Sender<Event>) + Send + 'static,
) -> io::Result<()> {
    let sender = sender.clone();
    thread::Builder::new().spawn(move || work(sender)).map(drop)
}

fn read_heartbeats(sender: Sender<Event>) {
    let heartbeats = io::stdin()
        .lines()
        .map_while(|line| Heartbeat::parse(&line.ok()?));
    let mut events = heartbeats.map(Event::Heartbeat).chain([Event::InputClosed]);
    let _ = events.try_for_each(|event| sender.send(event));
}

fn receive_signals(ignores_hangup: bool, sender: Sender<Event>) {
    let signals = SigSet::from_iter(signals::stop_signals(ignores_hangup).chain([BARRIER]));
    while let Ok(signal) = signals.wait() {
        let _ = sender.send(Event::Signal(signal));
    }
}

/// Reaps children, adopted ones too, until none is left. It uses rustix because the `waitpid` of
/// nix loses the status of a process that a real-time signal has ended.
fn reap(command: Pid, sender: Sender<Event>) {
    let mut command = Some(command.as_raw());
    loop {
        match wait(WaitOptions::empty()) {
            Ok(Some((id, status))) if command == Some(id.as_raw_pid()) => {
                command = None;
                let _ = sender.send(Event::Exited(ExitStatus::from_raw(status.as_raw())));
            }
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(_) => break,
        }
    }
    let _ = sender.send(Event::NoChildren);
}

/// Makes the command start with the default action for `TTIN`.
///
/// That signal tells the watchdog that the command wants to read the terminal, but Bash leaves it
/// ignored within `$(...)`. Installing a handler undoes that. The handler never runs, because the
/// signal is blocked.
fn stop_ignoring_ttin() -> io::Result<()> {
    let runtime = Builder::new_current_thread().enable_io().build()?;
    let _context = runtime.enter();
    signal(SignalKind::from_raw(Signal::SIGTTIN as i32)).map(drop)
}

/// Continues the command's group whenever the terminal has suspended it.
///
/// The kernel suspends a background group that uses the terminal, with `TTIN` or `TTOU`. The group
/// is then moved to the foreground. If `distlock run` is itself in the background, that waits until
/// it is in the foreground. Ctrl-Z (`TSTP`) is undone, because a suspended command keeps its lock.
fn handle_job_control(group: Pid, parent_group: Pid) {
    let suspensions = SigSet::from_iter([Signal::SIGTTIN, Signal::SIGTTOU, Signal::SIGTSTP]);
    let terminal = Terminal::open();
    // The second transfer changes nothing, and succeeds if the group is in the foreground already.
    let stays_in_background =
        |it: &Terminal| !it.transfer(parent_group, group) && !it.transfer(group, group);
    while let Ok(signal) = suspensions.wait() {
        while signal != Signal::SIGTSTP && terminal.as_ref().is_some_and(stays_in_background) {
            std::thread::sleep(Duration::from_millis(100));
        }
        signal_group(group, Signal::SIGCONT);
    }
}
