//! How to start the command. `distlock run` sends this to the watchdog as one line of JSON.

use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStringExt;

use nix::errno::Errno;
use nix::spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawnp};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;

pub(super) struct CommandSpec {
    /// The program, followed by its arguments.
    pub argv: Vec<OsString>,
    /// The descriptors, open in the watchdog, that become the command's standard input and output.
    /// The watchdog's own standard input and output are the pipes to `distlock run`.
    pub stdio: [RawFd; 2],
    /// Whether the command inherits `HUP` as ignored, as under nohup(1).
    pub ignores_hangup: bool,
}

impl CommandSpec {
    pub fn to_line(&self) -> io::Result<String> {
        let fields = (&self.argv, self.stdio, self.ignores_hangup);
        Ok(serde_json::to_string(&fields)? + "\n")
    }

    pub fn parse(line: &str) -> Option<Self> {
        let (argv, stdio, ignores_hangup) = serde_json::from_str(line).ok()?;
        Some(Self {
            argv,
            stdio,
            ignores_hangup,
        })
    }

    /// Starts the command with the signal mask `mask`. It does not use `std::process::Command`,
    /// which would give the command the watchdog's own mask, in which every signal is blocked.
    pub fn spawn(self, mask: &SigSet) -> Result<Pid, Errno> {
        let mut files = PosixSpawnFileActions::init()?;
        for (standard, inherited) in (0..).zip(self.stdio) {
            files.add_dup2(inherited, standard)?;
            files.add_close(inherited)?;
        }
        let mut attributes = PosixSpawnAttr::init()?;
        attributes.set_sigmask(mask)?;
        // Every Rust program ignores `SIGPIPE`, and the command must not inherit that.
        attributes.set_sigdefault(&Signal::SIGPIPE.into())?;
        attributes.set_flags(
            PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK | PosixSpawnFlags::POSIX_SPAWN_SETSIGDEF,
        )?;
        let argv = c_strings(self.argv)?;
        let variables =
            std::env::vars_os().map(|(name, value)| [name, value].join(OsStr::new("=")));
        let program = argv.first().ok_or(Errno::ENOENT)?;
        posix_spawnp(program, &files, &attributes, &argv, &c_strings(variables)?)
    }
}

fn c_strings(texts: impl IntoIterator<Item = OsString>) -> Result<Vec<CString>, Errno> {
    let convert = |text: OsString| CString::new(text.into_vec()).map_err(|_| Errno::EINVAL);
    texts.into_iter().map(convert).collect()
}
