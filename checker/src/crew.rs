//! The worker processes of a round, and the history that they are writing.

use std::io::{PipeWriter, Write};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::ValueEnum;
use distlock_test_support::{PATIENCE, Process};
use fastrand::Rng;

use crate::history::{Follower, History, ProcessId};
use crate::worker::{Flaw, STOP, STOP_POLLING};
use crate::workload::{Kind, WORKERS};

const POLL: Duration = Duration::from_millis(20);

/// What a worker is started with.
pub struct Orders {
    pub program: PathBuf,
    /// One for each worker, which may have links of its own.
    pub urls: Vec<String>,
    pub register: String,
    pub journals: PathBuf,
    pub kinds: Vec<Kind>,
    pub flaw: Option<Flaw>,
    pub pause: Duration,
    pub crowd: usize,
}

pub struct Worker {
    pub id: ProcessId,
    pub process: Process,
    input: PipeWriter,
}

pub struct Crew {
    pub workers: Vec<Worker>,
    pub history: History,
    /// By process id, what the system calls each.
    pub pids: Vec<u32>,
    orders: Orders,
    rng: Rng,
    /// By process id.
    journals: Vec<Follower>,
}

impl Crew {
    pub fn start(orders: Orders, rng: Rng) -> Result<Self> {
        let (workers, journals) = Default::default();
        let mut crew = Self {
            workers,
            history: History::default(),
            pids: Vec::new(),
            orders,
            rng,
            journals,
        };
        for place in 0..WORKERS {
            let worker = crew.spawn(place)?;
            crew.workers.push(worker);
        }
        Ok(crew)
    }

    fn spawn(&mut self, place: usize) -> Result<Worker> {
        let (id, orders) = (self.journals.len(), &self.orders);
        let journal = orders.journals.join(format!("process-{id}"));
        self.journals.push(Follower::create(&journal)?);
        let (reader, input) = std::io::pipe()?;
        let mut command = Command::new(&orders.program);
        command
            .args([
                "worker",
                "--url",
                &orders.urls[place],
                "--register",
                &orders.register,
            ])
            .arg(format!("--seed={}", self.rng.u64(..)))
            .arg(format!("--pause-ms={}", orders.pause.as_millis()))
            .arg(format!("--crowd={}", orders.crowd))
            .args(orders.kinds.iter().map(|kind| option("kind", kind)))
            .args(orders.flaw.iter().map(|flaw| option("flaw", flaw)))
            .arg("--journal")
            .arg(journal)
            .stdin(reader);
        let process = Process::spawn(&mut command)?;
        self.pids.push(process.pid());
        Ok(Worker { id, process, input })
    }

    pub fn kill_and_replace(&mut self, place: usize) -> Result<()> {
        self.workers[place].process.kill();
        self.workers[place] = self.spawn(place)?;
        Ok(())
    }

    /// Returns once the worker has left some waiters that it no longer polls.
    pub fn stop_polling(&mut self, place: usize) -> Result<()> {
        let id = self.workers[place].id;
        let before = self.history.unpolled.get(&id).copied().unwrap_or(0);
        writeln!(self.workers[place].input, "{STOP_POLLING}")?;
        let left = self.watch(PATIENCE, |history, _| match history.unpolled.get(&id) {
            Some(&count) if count > before => Ok(()),
            _ => Err(format!("process {id} left no waiter")),
        })?;
        left.map(drop).map_err(anyhow::Error::msg)
    }

    pub fn ask_to_stop(&mut self) -> Result<()> {
        let mut workers = self.workers.iter_mut();
        Ok(workers.try_for_each(|worker| writeln!(worker.input, "{STOP}"))?)
    }

    /// Follows the journals until `goal` is met, and returns how long that took; or, after
    /// `limit`, what `goal` still misses. A worker that has exited by itself is an error.
    pub fn watch(
        &mut self,
        limit: Duration,
        mut goal: impl FnMut(&History, &[ProcessId]) -> Result<(), String>,
    ) -> Result<Result<Duration, String>> {
        let start = Instant::now();
        let ids: Vec<_> = self.workers.iter().map(|worker| worker.id).collect();
        loop {
            let is_last_look = start.elapsed() > limit;
            self.catch_up()?;
            match goal(&self.history, &ids) {
                Ok(()) => return Ok(Ok(start.elapsed())),
                Err(missing) if is_last_look => return Ok(Err(missing)),
                Err(_) => std::thread::sleep(POLL),
            }
        }
    }

    fn catch_up(&mut self) -> Result<()> {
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

fn option(name: &str, value: &impl ValueEnum) -> String {
    let value = value.to_possible_value().expect("no variant is skipped");
    format!("--{name}={}", value.get_name())
}
