//! A second process, in the command's group, that ends the group if `distlock run` is killed or
//! frozen and so can do it no longer.

use std::fs::File;
use std::io::{self, Read, Write};
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::{Pid, getpgid, getpgrp, getpid, getppid, tcgetpgrp, tcsetpgrp};

use crate::failure::{Failure, code};

/// Waits until its standard input closes, or has brought nothing for `silence`.
pub fn watch(silence: Duration) -> Result<ExitCode, Failure> {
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
    std::thread::spawn(move || mind_the_terminal(group, parent));
    let (beat, beats) = mpsc::channel();
    std::thread::spawn(
        move || {
            while io::stdin().read_exact(&mut [0]).is_ok() && beat.send(()).is_ok() {}
        },
    );
    io::stdout().write_all(b"\n")?;

    while beats.recv_timeout(silence).is_ok() {}
    killpg(group, Signal::SIGKILL).map_err(io::Error::from)?;
    Ok(ExitCode::FAILURE)
}

/// A group in the background is stopped when it uses the terminal; it gets the terminal then, if
/// `parent` has it. Ctrl-Z is undone, since a suspended command would keep its lock.
fn mind_the_terminal(group: Pid, parent: Pid) {
    let stops = SigSet::from_iter([Signal::SIGTTIN, Signal::SIGTTOU, Signal::SIGTSTP]);
    let take_terminal = || {
        File::open("/dev/tty").is_ok_and(|terminal| {
            tcgetpgrp(&terminal) == Ok(parent) && tcsetpgrp(&terminal, group).is_ok()
        })
    };
    while let Ok(signal) = stops.wait() {
        if signal == Signal::SIGTSTP || take_terminal() {
            let _ = killpg(group, Signal::SIGCONT);
        }
    }
}
