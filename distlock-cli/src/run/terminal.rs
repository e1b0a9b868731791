//! The controlling terminal, which only one process group may use at a time.

use std::fs::File;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::termios::{SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::{Pid, tcgetpgrp, tcsetpgrp};

pub struct Terminal {
    file: File,
    /// As they were before the command.
    settings: Termios,
}

impl Terminal {
    pub fn open() -> Option<Self> {
        let file = File::open("/dev/tty").ok()?;
        let settings = tcgetattr(&file).ok()?;
        Some(Self { file, settings })
    }

    pub fn belongs_to(&self, group: Pid) -> bool {
        tcgetpgrp(&self.file) == Ok(group)
    }

    /// Gives it to the group `to`, if the group `from` has it.
    pub fn pass(&self, from: Pid, to: Pid) -> bool {
        // Else the system would stop us for doing this from the background.
        let _ = SigSet::from(Signal::SIGTTOU).thread_block();
        self.belongs_to(from) && tcsetpgrp(&self.file, to).is_ok()
    }

    /// The same, from a group that is killed, perhaps with the echo off.
    pub fn rescue(&self, from: Pid, to: Pid) {
        if self.pass(from, to) {
            let _ = tcsetattr(&self.file, SetArg::TCSANOW, &self.settings);
        }
    }
}
