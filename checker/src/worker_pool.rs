//! Starts and controls the worker processes of a round, and reads their journals into a history.

use std::io::{PipeWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::ValueEnum;
use distlock_test_support::Process;
use fastrand::Rng;

use crate::history::{History, JournalReader, ProcessId};
use crate::wait::{HARD_LIMIT, LoadAdjustedTimer, POLL_INTERVAL};
use crate::worker::{Flaw, STOP, STOP_POLLING};
use crate::workload::{Kind, WORKERS};

/// The version and the settings of distlock that a worker uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Variant {
    Default,
    /// Today's code with `await_release(false)`.
    NoAwaitRelease,
    /// The first release.
    Old,
}

/// The settings with which the worker processes are started.
pub struct WorkerConfig {
    pub program: PathBuf,
    /// The programs of the workers that run the first release. Those workers have the last indices.
    pub old_programs: Vec<PathBuf>,
    /// The store's URL for each worker. They differ where each worker has its own proxies.
    pub urls: Vec<String>,
    pub register_url: String,
    pub journal_directory: PathBuf,
    pub kinds: Vec<Kind>,
    pub flaw: Option<Flaw>,
    pub max_pause: Duration,
    pub extra_tasks: usize,
}

impl WorkerConfig {
    fn worker(&self, index: usize) -> (&Path, Variant) {
        match self.old_programs.get(WORKERS - 1 - index) {
            Some(program) => (program, Variant::Old),
            None if index == 1 && self.flaw.is_none() => (&self.program, Variant::NoAwaitRelease),
            None => (&self.program, Variant::Default),
        }
    }
}

pub struct Worker {
    pub id: ProcessId,
    pub process: Process,
    stdin: PipeWriter,
}

pub struct WorkerPool {
    /// The running workers. One that replaces a killed worker takes its index, and so its URL.
    pub workers: Vec<Worker>,
    /// What had been read from the journals when [`wait_for`](Self::wait_for) last returned.
    pub history: History,
    /// The operating system's id of every process started so far, indexed by [`ProcessId`].
    pub pids: Vec<u32>,
    /// Indexed by [`ProcessId`].
    pub variants: Vec<Variant>,
    config: WorkerConfig,
    rng: Rng,
    /// Indexed by [`ProcessId`].
    journals: Vec<JournalReader>,
}

/// The result of [`WorkerPool::wait_for`].
pub struct Waited {
    /// How long the condition took to become true, or what was still missing at the time limit.
    pub result: Result<Duration, String>,
    /// How overloaded the machine was meanwhile. See [`LoadAdjustedTimer::slowdown`].
    pub slowdown: f64,
}

impl WorkerPool {
    pub fn start(config: WorkerConfig, rng: Rng) -> Result<Self> {
        let mut pool = Self {
            workers: Vec::new(),
            history: History::default(),
            pids: Vec::new(),
            variants: Vec::new(),
            config,
            rng,
            journals: Vec::new(),
        };
        for index in 0..WORKERS {
            let worker = pool.spawn(index)?;
            pool.workers.push(worker);
        }
        Ok(pool)
    }

    fn spawn(&mut self, index: usize) -> Result<Worker> {
        let (id, config) = (self.journals.len(), &self.config);
        let journal = config.journal_directory.join(format!("process-{id}"));
        self.journals.push(JournalReader::create(&journal)?);
        let (reader, stdin) = std::io::pipe()?;
        let (program, variant) = config.worker(index);
        let mut command = Command::new(program);
        command
            .arg("worker")
            .arg(format!("--url={}", config.urls[index]))
            .arg(format!("--register={}", config.register_url))
            .arg(format!("--seed={}", self.rng.u64(..)))
            .arg(format!("--pause-ms={}", config.max_pause.as_millis()))
            .arg(format!("--extra-tasks={}", config.extra_tasks))
            .args(config.kinds.iter().map(|kind| flag("kind", kind)))
            .args(config.flaw.iter().map(|flaw| flag("flaw", flaw)))
            .args((variant == Variant::NoAwaitRelease).then_some("--no-await-release"))
            .arg("--journal")
            .arg(journal)
            .stdin(reader);
        let process = Process::spawn(&mut command)?;
        self.pids.push(process.pid());
        self.variants.push(variant);
        Ok(Worker { id, process, stdin })
    }

    /// The number of workers that run today's code. They have the first indices.
    pub fn current_workers(&self) -> usize {
        WORKERS - self.config.old_programs.len()
    }

    pub fn process_ids(&self) -> Vec<ProcessId> {
        self.workers.iter().map(|worker| worker.id).collect()
    }

    pub fn kill_and_replace(&mut self, index: usize) -> Result<()> {
        self.workers[index].process.kill();
        self.workers[index] = self.spawn(index)?;
        Ok(())
    }

    /// Tells a worker to create waiters that it never polls again, and returns once it has.
    pub fn stop_polling(&mut self, index: usize) -> Result<()> {
        let id = self.workers[index].id;
        let before = self.history.unpolled.get(&id).copied().unwrap_or(0);
        writeln!(self.workers[index].stdin, "{STOP_POLLING}")?;
        let waited = self.wait_for(HARD_LIMIT, |history, _| match history.unpolled.get(&id) {
            Some(&count) if count > before => Ok(()),
            _ => Err(format!("process {id} created no unpolled waiter")),
        })?;
        waited.result.map(drop).map_err(anyhow::Error::msg)
    }

    /// Tells every worker to finish its current locks and to acquire no more.
    pub fn request_stop(&mut self) -> Result<()> {
        for worker in &mut self.workers {
            writeln!(worker.stdin, "{STOP}")?;
        }
        Ok(())
    }

    /// Reads the journals until `condition` returns `Ok`, or until a [`LoadAdjustedTimer`] has
    /// counted `limit`. The condition gets the history and the ids of the running workers, and its
    /// error says what is still missing. This function fails if a worker exits by itself.
    pub fn wait_for(
        &mut self,
        limit: Duration,
        mut condition: impl FnMut(&History, &[ProcessId]) -> Result<(), String>,
    ) -> Result<Waited> {
        let mut timer = LoadAdjustedTimer::start();
        let ids = self.process_ids();
        let result = loop {
            // The timer is read first, so the last check sees all that happened within the limit.
            let is_last_check = timer.has_exceeded(limit);
            self.read_journals()?;
            match condition(&self.history, &ids) {
                Ok(()) => break Ok(timer.elapsed()),
                Err(missing) if is_last_check => break Err(missing),
                Err(_) => std::thread::sleep(POLL_INTERVAL),
            }
        };
        let slowdown = timer.slowdown();
        Ok(Waited { result, slowdown })
    }

    fn read_journals(&mut self) -> Result<()> {
        for worker in &mut self.workers {
            if let Some(status) = worker.process.exit_status() {
                bail!("process {} ended by itself, with {status}", worker.id);
            }
        }
        for (id, journal) in self.journals.iter_mut().enumerate() {
            while let Some(event) = journal.next_event()? {
                self.history.add(id, event);
            }
        }
        Ok(())
    }
}

/// Formats a value as a command-line argument, such as `--flaw=bare-del`.
fn flag(name: &str, value: &impl ValueEnum) -> String {
    let value = value.to_possible_value().expect("no variant is skipped");
    format!("--{name}={}", value.get_name())
}
