//! The command's process group, which the watchdog leads.

use std::ffi::OsString;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use distlock::Lease;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, getpgrp};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStdin, Command};
use tokio::time::sleep;

use super::beat::{self, Beat};
use super::terminal::Terminal;
use crate::failure::{Failure, code};

const LONGEST_REST: Duration = Duration::from_millis(250);

/// Dropped, it closes the watchdog's pipe, which ends the whole group.
pub struct Group {
    id: Pid,
    /// It may lead a group of its own by now, as timeout(1) does.
    command: Option<Pid>,
    watchdog: Child,
    pipe: ChildStdin,
    terminal: Option<Terminal>,
}

impl Group {
    /// Returns once the watchdog is on guard, so that no command ever runs without it.
    pub async fn open() -> io::Result<Self> {
        // This path outlasts an upgrade, and gives the watchdog a name that `killall distlock` misses.
        let program = match cfg!(target_os = "linux") {
            true => "/proc/self/exe".into(),
            false => std::env::current_exe()?,
        };
        let mut watchdog = Command::new(program)
            .arg("__watch")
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
            command: None,
            watchdog,
            pipe,
            terminal: Terminal::open(),
        })
    }

    pub fn start(&mut self, words: &[OsString]) -> Result<Child, Failure> {
        let program = words.first().cloned().unwrap_or_default();
        let mut command = Command::new(&program);
        command.args(words.iter().skip(1));
        let child = (command.process_group(self.id.as_raw()).spawn()).map_err(|error| {
            let code = match error.kind() {
                io::ErrorKind::NotFound => code::NOT_FOUND,
                _ => code::NOT_EXECUTABLE,
            };
            Failure::new(code, format!("cannot run {program:?}: {error}"))
        })?;
        self.command = child.id().map(|id| Pid::from_raw(id as i32));
        Ok(child)
    }

    /// Only until the command is reaped, after which its id could pass to another group.
    pub fn signal(&self, signal: Signal) {
        for group in self.command.into_iter().chain([self.id]) {
            let _ = killpg(group, signal);
        }
    }

    /// Tells the watchdog the lease's deadline, and answers with how soon to do so again.
    pub async fn beat(&mut self, lease: &Lease) -> io::Result<Duration> {
        let (now, left) = (beat::now()?, distlock::__private::time_left(lease));
        let beat = Beat {
            deadline: left.map(|left| now + left),
            command: self.command,
        };
        self.pipe.write_all(beat.line().as_bytes()).await?;
        Ok(left.map_or(LONGEST_REST, |left| LONGEST_REST.min(left / 8)))
    }

    /// Resolves only if the watchdog is gone.
    pub async fn keep_informed(&mut self, lease: &Lease) {
        while let Ok(rest) = self.beat(lease).await {
            sleep(rest).await;
        }
    }

    /// Ends the watchdog alone. What the command has left in the background runs on.
    pub async fn disband(mut self, was_killed: bool) {
        let _ = self.watchdog.kill().await;
        match &self.terminal {
            Some(terminal) if was_killed => terminal.rescue(self.id, getpgrp()),
            Some(terminal) => drop(terminal.pass(self.id, getpgrp())),
            None => {}
        }
    }
}
