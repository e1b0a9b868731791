//! Starts a worker process, and exchanges the lines of [`crate::protocol`] with it.

use std::io::{self, BufRead, BufReader, PipeWriter, Write};
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use distlock_test_support::Process;

use crate::protocol::{Job, Measurements, Schedule, Window};

/// A waiter that misses its wake-up waits for at most one lease, and this exceeds any peer's lease.
const REPLY_TIMEOUT: Duration = Duration::from_secs(90);

/// The time allowed for every worker to receive the common start time.
const START_DELAY: Duration = Duration::from_millis(20);

/// Tasks run for this long before the measurement begins, so that wait queues have formed.
pub const RAMP_UP: Duration = Duration::from_millis(100);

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

    fn send(&mut self, line: &str) -> Result<()> {
        writeln!(self.input, "{line}").context("a worker has exited")
    }

    fn receive(&self) -> Result<String> {
        self.lines
            .recv_timeout(REPLY_TIMEOUT)
            .context("a worker did not reply")
    }
}

/// Wakes the workers, and starts `job` on all of them at once. It is measured for `length`.
/// `schedules` has one for each worker in the open loop, and is empty otherwise.
pub fn start_job(
    workers: &mut [WorkerProcess],
    job: &Job,
    schedules: &[Schedule],
    length: Duration,
) -> Result<Window> {
    for worker in &mut *workers {
        worker.process.thaw();
        worker.send(&job.to_string())?;
    }
    for (worker, schedule) in workers.iter_mut().zip(schedules) {
        worker.send(&schedule.to_string())?;
    }
    for worker in &*workers {
        let reply = worker.receive()?;
        ensure!(reply == "ready", "a worker replied {reply:?}");
    }

    let start = Instant::now() + START_DELAY;
    let window = Window {
        start,
        open: start + RAMP_UP,
        close: start + RAMP_UP + length,
    };
    for worker in &mut *workers {
        worker.send(&window.line()?)?;
    }
    Ok(window)
}

/// Waits for the workers, adds up their measurements, and freezes them.
pub fn finish_job(workers: &[WorkerProcess]) -> Result<Measurements> {
    let mut measurements = Measurements::default();
    for worker in workers {
        measurements.add(Measurements::parse(&worker.receive()?)?);
    }
    workers.iter().for_each(|worker| worker.process.freeze());
    Ok(measurements)
}
