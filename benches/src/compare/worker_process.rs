//! Starts a worker process, and exchanges the lines of [`crate::protocol`] with it.

use std::io::{self, BufRead, BufReader, PipeWriter, Write};
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::{Context, Result};
use distlock_test_support::Process;

/// A waiter that misses its wake-up waits for at most one lease, and this exceeds any peer's lease.
const REPLY_TIMEOUT: Duration = Duration::from_secs(90);

pub struct WorkerProcess {
    pub process: Process,
    input: PipeWriter,
    lines: Receiver<String>,
}

impl WorkerProcess {
    pub fn start(mut command: Command) -> Result<Self> {
        let ((stdin, input), (output, stdout)) = (io::pipe()?, io::pipe()?);
        let process = Process::spawn(command.stdin(stdin).stdout(stdout))?;
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            let mut lines = BufReader::new(output).lines().map_while(Result::ok);
            lines.try_for_each(|line| sender.send(line))
        });
        Ok(Self {
            process,
            input,
            lines,
        })
    }

    pub fn send(&mut self, line: &str) -> Result<()> {
        writeln!(self.input, "{line}").context("a worker has exited")
    }

    pub fn receive(&self) -> Result<String> {
        self.lines
            .recv_timeout(REPLY_TIMEOUT)
            .context("a worker did not reply")
    }
}
