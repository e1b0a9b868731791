//! A second process, which is the command's parent and a member of its group. It decides when the
//! job is over, and kills the job if the lease ends or `distlock run` is killed or frozen.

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

use super::beat::Beat;
use super::descendants::{self, Descendants};
use super::launch::Launch;
use super::report::Report;
use super::signals::{self, AFTER_EXIT};
use super::terminal::Terminal;
use crate::failure::{Failure, code};

/// How often to look whether the groups are empty, where orphans cannot be adopted.
const POLL: Duration = Duration::from_millis(50);

/// Whether the watchdog's group has lost its last member, after which its id may be another's.
static HAS_GROUP_ENDED: AtomicBool = AtomicBool::new(false);

enum Event {
    Beat(Beat),
    InputClosed,
    Signal(Signal),
    Exited(ExitStatus),
    NoChildren,
}

/// Reads a [`Launch`] and then [`Beat`]s from its standard input, and writes [`Report`]s.
pub fn watch() -> Result<ExitCode, Failure> {
    let misuse = || Failure::new(code::USAGE, "this is for `distlock run` to start");
    let group = getpgrp();
    let parent = getpgid(Some(getppid())).map_err(io::Error::from)?;
    if group == Pid::this() || group == parent {
        return Err(misuse());
    }
    // What is sent to the group is meant for the command.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let mut mask = mask.map_err(io::Error::from)?;
    // `distlock` has blocked these for its own use.
    signals::taken().for_each(|signal| mask.remove(signal));
    stop_ignoring_terminal_reads()?;
    let (terminal, is_subreaper) = (Terminal::open(), descendants::adopt_orphans());
    report(Report::Ready);

    let mut lines = io::stdin().lines().map_while(Result::ok);
    let (Some(launch), Some(beat)) = (lines.next(), lines.next()) else {
        report(Report::Killed);
        return Ok(ExitCode::SUCCESS);
    };
    drop(lines);
    let launch = Launch::parse(&launch).ok_or_else(misuse)?;
    let beat = Beat::parse(&beat).ok_or_else(misuse)?;

    let (sender, events) = mpsc::channel();
    thread::Builder::new().spawn(move || mind_the_terminal(group, parent))?;
    start(&sender, read_beats)?;
    start(&sender, move |sender| {
        take_signals(launch.ignores_hangup, sender)
    })?;
    if beat.time_left().is_zero() {
        report(Report::Killed);
        return Ok(ExitCode::SUCCESS);
    }
    let command = match launch.spawn(&mask) {
        Ok(command) => command,
        Err(error) => {
            report(Report::NotStarted(error));
            return Ok(ExitCode::SUCCESS);
        }
    };
    report(Report::Started(command));
    start(&sender, move |sender| reap(command, sender))?;

    let mut job = Job {
        group,
        command: Some(command),
        is_subreaper,
        terminal,
        events,
        status: None,
        is_stopping: false,
        has_seen_signals: false,
        is_exit_confirmed: false,
        has_children: true,
    };
    let is_finished = job.supervise(beat) || {
        job.kill(parent);
        job.has_ended_by_itself()
    };
    report(match is_finished {
        true => Report::Finished,
        false => Report::Killed,
    });
    Ok(ExitCode::SUCCESS)
}

struct Job {
    group: Pid,
    /// The id of the group that the command may lead, for as long as it cannot be another's.
    command: Option<Pid>,
    is_subreaper: bool,
    terminal: Option<Terminal>,
    events: Receiver<Event>,
    status: Option<ExitStatus>,
    /// Whether a stop signal has come.
    is_stopping: bool,
    /// Whether every signal from before the command's end has been seen.
    has_seen_signals: bool,
    /// The same for `distlock`, which may have got a stop signal together with the command.
    is_exit_confirmed: bool,
    has_children: bool,
}

impl Job {
    /// Answers `true` when the job is over, and `false` when it has to be killed.
    fn supervise(&mut self, mut beat: Beat) -> bool {
        while !self.is_over() {
            let mut timeout = beat.time_left();
            if self.status.is_some() && !self.is_subreaper {
                timeout = timeout.min(POLL);
            }
            match self.events.recv_timeout(timeout) {
                Ok(Event::Beat(next)) => {
                    beat = next;
                    self.is_stopping |= beat.is_stopping;
                    self.is_exit_confirmed = beat.confirms_exit;
                }
                Ok(Event::InputClosed) => return false,
                Ok(event) => self.handle(event),
                Err(_) if beat.time_left().is_zero() => return false,
                Err(_) => {}
            }
            self.forget_ended_groups();
        }
        true
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Beat(_) | Event::InputClosed => {}
            Event::Signal(AFTER_EXIT) => self.has_seen_signals = self.status.is_some(),
            Event::Signal(signal) => {
                self.is_stopping = true;
                self.pass_on_from_the_terminal(signal);
            }
            Event::Exited(status) => {
                self.status = Some(status);
                report(Report::Exited(status));
                let _ = kill(Pid::this(), AFTER_EXIT);
            }
            Event::NoChildren => self.has_children = false,
        }
    }

    /// The terminal signals only the group, in which nobody may be left once the command has ended.
    fn pass_on_from_the_terminal(&self, signal: Signal) {
        if self.status.is_some()
            && !HAS_GROUP_ENDED.load(SeqCst)
            && [Signal::SIGINT, Signal::SIGQUIT].contains(&signal)
            && (self.terminal.as_ref()).is_some_and(|terminal| terminal.belongs_to(self.group))
        {
            (Descendants::of(Pid::this()).outside(self.group)).signal(&[], signal);
        }
    }

    /// Only then is whatever still runs something that the command meant to leave behind.
    fn has_ended_by_itself(&self) -> bool {
        !self.is_stopping && self.status.is_some_and(|status| status.signal().is_none())
    }

    fn is_over(&self) -> bool {
        self.have_all_ended()
            || (self.has_seen_signals && self.is_exit_confirmed && self.has_ended_by_itself())
    }

    fn have_all_ended(&self) -> bool {
        if self.is_subreaper {
            return !self.has_children;
        }
        HAS_GROUP_ENDED.load(SeqCst) && self.command.is_none()
    }

    /// Once the command is reaped, an id stays the job's only while its group has a member.
    fn forget_ended_groups(&mut self) {
        if self.status.is_none() {
            return;
        }
        if self.is_subreaper {
            // The watchdog stays in its group, and finds the other processes without this id.
            self.command = None;
            return;
        }
        self.command = self.command.filter(|&id| killpg(id, None).is_ok());
        if !HAS_GROUP_ENDED.load(SeqCst) {
            // A process can join a group only while that has a member.
            self.leave_group();
            if setpgid(Pid::this(), self.group).is_err() {
                HAS_GROUP_ENDED.store(true, SeqCst);
                report(Report::GroupEnded);
            }
        }
    }

    fn leave_group(&self) {
        let _ = setpgid(Pid::this(), Pid::this());
    }

    /// Returns when the command and every adopted process have ended.
    fn kill(&mut self, parent: Pid) {
        // The group dies in one step, so that no member acts on another's end.
        self.leave_group();
        if let Some(terminal) = &self.terminal {
            terminal.rescue(self.group, parent);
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

fn signal_group(group: Pid, signal: Signal) {
    if !HAS_GROUP_ENDED.load(SeqCst) {
        let _ = killpg(group, signal);
    }
}

/// A failure means that `distlock run` is gone, which the closed input tells as well.
fn report(report: Report) {
    let _ = io::stdout().write_all(report.line().as_bytes());
}

fn start(
    sender: &Sender<Event>,
    work: impl FnOnce(Sender<Event>) + Send + 'static,
) -> io::Result<()> {
    let sender = sender.clone();
    thread::Builder::new().spawn(move || work(sender)).map(drop)
}

fn read_beats(sender: Sender<Event>) {
    let beats = io::stdin()
        .lines()
        .map_while(|line| Beat::parse(&line.ok()?));
    let mut events = beats.map(Event::Beat).chain([Event::InputClosed]);
    let _ = events.try_for_each(|event| sender.send(event));
}

fn take_signals(ignores_hangup: bool, sender: Sender<Event>) {
    let signals = SigSet::from_iter(signals::stopping(ignores_hangup).chain([AFTER_EXIT]));
    while let Ok(signal) = signals.wait() {
        let _ = sender.send(Event::Signal(signal));
    }
}

/// The `waitpid` of nix would lose the status of a process that a real-time signal has ended.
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

/// `TTIN` tells the watchdog that the command wants to read the terminal, but Bash leaves it ignored
/// within `$(...)`. This handler never runs. It makes the command start with the default action.
fn stop_ignoring_terminal_reads() -> io::Result<()> {
    let runtime = Builder::new_current_thread().enable_io().build()?;
    let _context = runtime.enter();
    signal(SignalKind::from_raw(Signal::SIGTTIN as i32)).map(drop)
}

/// A group in the background is stopped when it uses the terminal; it gets the terminal then, or
/// once `parent` has it. Ctrl-Z is undone, since a suspended command would keep its lock.
fn mind_the_terminal(group: Pid, parent: Pid) {
    let stops = SigSet::from_iter([Signal::SIGTTIN, Signal::SIGTTOU, Signal::SIGTSTP]);
    let terminal = Terminal::open();
    let is_not_ours = |it: &Terminal| !it.pass(parent, group) && !it.pass(group, group);
    while let Ok(signal) = stops.wait() {
        while signal != Signal::SIGTSTP && terminal.as_ref().is_some_and(is_not_ours) {
            std::thread::sleep(Duration::from_millis(100));
        }
        signal_group(group, Signal::SIGCONT);
    }
}
