//! The command's process group, which the watchdog leads.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStdin, Command};
use tokio::time::{Interval, interval};

use crate::failure::{Failure, code};

/// Dropped, it closes the watchdog's pipe, which ends the whole group.
pub struct Group {
    id: Pid,
    watchdog: Child,
    pipe: ChildStdin,
    beat: Interval,
}

impl Group {
    /// Returns once the watchdog is on guard, so that no command ever runs without it.
    pub async fn open(silence: Duration) -> io::Result<Self> {
        let mut watchdog = Command::new(std::env::current_exe()?)
            .args([
                "__watch",
                &format!("{}s {}ms", silence.as_secs(), silence.subsec_millis()),
            ])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let parts = (watchdog.id(), watchdog.stdin.take(), watchdog.stdout.take());
        let (Some(id), Some(pipe), Some(mut ready)) = parts else {
            return Err(io::Error::other("the watchdog did not start"));
        };
        ready.read_u8().await?;
        Ok(Self {
            id: Pid::from_raw(id as i32),
            watchdog,
            pipe,
            beat: interval(silence / 8),
        })
    }

    pub fn start(&self, words: &[OsString]) -> Result<Child, Failure> {
        let (program, arguments) = (
            words.first().cloned().unwrap_or_default(),
            words.iter().skip(1),
        );
        let mut command = Command::new(&program);
        let started = command
            .args(arguments)
            .process_group(self.id.as_raw())
            .spawn();
        started.map_err(|error| {
            let code = match error.kind() {
                io::ErrorKind::NotFound => code::NOT_FOUND,
                _ => code::NOT_EXECUTABLE,
            };
            Failure::new(code, format!("cannot run {program:?}: {error}"))
        })
    }

    /// The id cannot have passed to another group, since the watchdog has not been reaped.
    pub fn signal(&self, signal: Signal) {
        let _ = killpg(self.id, signal);
    }

    /// Shows the watchdog that this process still runs. It never ends.
    pub async fn keep_alive<T>(&mut self) -> T {
        loop {
            self.beat.tick().await;
            let _ = self.pipe.write_u8(0).await;
        }
    }

    /// Ends the watchdog alone. What the command has left in the background runs on.
    pub async fn disband(mut self) {
        let _ = self.watchdog.kill().await;
    }
}

impl Drop for Group {
    /// Takes the terminal back, if the watchdog gave it to the group.
    fn drop(&mut self) {
        if let Ok(terminal) = File::open("/dev/tty")
            && tcgetpgrp(&terminal) == Ok(self.id)
        {
            // Else the system would stop us for doing this from the background.
            let _ = SigSet::from(Signal::SIGTTOU).thread_block();
            let _ = tcsetpgrp(&terminal, getpgrp());
        }
    }
}
