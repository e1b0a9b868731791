//! The controlling terminal. Only its foreground process group may read from it, and the command
//! runs in a group of its own, so the foreground has to move to that group and back.

use std::fs::File;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::termios::{SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::{Pid, tcgetpgrp, tcsetpgrp};

pub(super) struct Terminal {
    file: File,
    /// The terminal's settings when it was opened, before the command could change them.
    settings: Termios,
}

impl Terminal {
    /// Returns `None` if the process has no controlling terminal.
    pub fn open() -> Option<Self> {
        let file = File::open("/dev/tty").ok()?;
        let settings = tcgetattr(&file).ok()?;
        Some(Self { file, settings })
    }

    pub fn is_foreground(&self, group: Pid) -> bool {
        tcgetpgrp(&self.file) == Ok(group)
    }

    /// If `from` is the foreground group, makes `to` the foreground group. Returns whether it did.
    pub fn transfer(&self, from: Pid, to: Pid) -> bool {
        // Unless `TTOU` is blocked, the kernel suspends a background process that does this.
        let _ = SigSet::from(Signal::SIGTTOU).thread_block();
        self.is_foreground(from) && tcsetpgrp(&self.file, to).is_ok()
    }

    /// Like [`transfer`](Self::transfer), but also restores the settings. A command that is killed
    /// cannot do that itself, and might leave the echo turned off.
    pub fn transfer_and_reset(&self, from: Pid, to: Pid) {
        if self.transfer(from, to) {
            let _ = tcsetattr(&self.file, SetArg::TCSANOW, &self.settings);
        }
    }
}
