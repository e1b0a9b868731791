//! The command, as `distlock run` describes it in a line and the watchdog starts it.

use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStringExt;

use nix::errno::Errno;
use nix::spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawnp};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;

pub struct Launch {
    pub words: Vec<OsString>,
    /// The watchdog's descriptors that become the command's standard input and output.
    pub stdio: [RawFd; 2],
    /// Whether the command inherits `HUP` as ignored, as under nohup(1).
    pub ignores_hangup: bool,
}

impl Launch {
    pub fn line(&self) -> io::Result<String> {
        let fields = (&self.words, self.stdio, self.ignores_hangup);
        Ok(serde_json::to_string(&fields)? + "\n")
    }

    pub fn parse(line: &str) -> Option<Self> {
        let (words, stdio, ignores_hangup) = serde_json::from_str(line).ok()?;
        Some(Self {
            words,
            stdio,
            ignores_hangup,
        })
    }

    /// `std::process::Command` would pass on the watchdog's signal mask, which blocks everything.
    pub fn spawn(self, mask: &SigSet) -> Result<Pid, Errno> {
        let mut files = PosixSpawnFileActions::init()?;
        for (standard, inherited) in (0..).zip(self.stdio) {
            files.add_dup2(inherited, standard)?;
            files.add_close(inherited)?;
        }
        let mut attributes = PosixSpawnAttr::init()?;
        attributes.set_sigmask(mask)?;
        // Every Rust program ignores it.
        attributes.set_sigdefault(&Signal::SIGPIPE.into())?;
        attributes.set_flags(
            PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK | PosixSpawnFlags::POSIX_SPAWN_SETSIGDEF,
        )?;
        let words = c_strings(self.words)?;
        let variables =
            std::env::vars_os().map(|(name, value)| [name, value].join(OsStr::new("=")));
        let program = words.first().ok_or(Errno::ENOENT)?;
        posix_spawnp(program, &files, &attributes, &words, &c_strings(variables)?)
    }
}

fn c_strings(texts: impl IntoIterator<Item = OsString>) -> Result<Vec<CString>, Errno> {
    let convert = |text: OsString| CString::new(text.into_vec()).map_err(|_| Errno::EINVAL);
    texts.into_iter().map(convert).collect()
}
