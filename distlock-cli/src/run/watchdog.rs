//! A second process, in the command's group, that ends the group if `distlock run` is killed or
//! frozen and so can do it no longer.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::{Pid, getpgid, getpgrp, getpid, getppid};

use super::beat::{self, Beat};
use super::terminal::Terminal;
use crate::failure::{Failure, code};

/// Waits until its standard input closes, or the last deadline from there has passed.
pub fn watch() -> Result<ExitCode, Failure> {
    let group = getpgrp();
    if group != getpid() {
        return Err(Failure::new(
            code::USAGE,
            "this is for `distlock run` to start",
        ));
    }
    // What is sent to the group is meant for the command.
    SigSet::all().thread_block().map_err(io::Error::from)?;
    let parent = getpgid(Some(getppid())).map_err(io::Error::from)?;
    let terminal = Terminal::open();
    std::thread::spawn(move || mind_the_terminal(group, parent));
    let (sender, beats) = mpsc::channel();
    std::thread::spawn(move || {
        let mut beats = io::stdin()
            .lines()
            .map_while(|line| Beat::parse(&line.ok()?));
        beats.try_for_each(|beat| sender.send(beat))
    });
    io::stdout().write_all(b"\n")?;

    let mut last = Beat::default();
    let left = |deadline: Duration| deadline.saturating_sub(beat::now().unwrap_or(deadline));
    while let Ok(beat) = beats.recv_timeout(last.deadline.map_or(Duration::MAX, left)) {
        last = beat;
    }
    if let Some(command) = last.command {
        let _ = killpg(command, Signal::SIGKILL);
    }
    if let Some(terminal) = terminal {
        terminal.rescue(group, parent);
    }
    killpg(group, Signal::SIGKILL).map_err(io::Error::from)?;
    Ok(ExitCode::FAILURE)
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
        let _ = killpg(group, Signal::SIGCONT);
    }
}
