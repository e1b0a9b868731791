//! Takes one measurement, and checks the guarded counter.

use std::collections::HashMap;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::contender::{Contender, Lock};
use super::driver::Driver;
use super::entry::Sample;
use super::proxy::Proxy;
use super::worker_process::WorkerProcess;
use super::workload::Workload;
use crate::protocol::{DEFAULT, Job, Tally, Window};
use crate::server::Server;
use crate::stats::quantile;

/// Time for every worker to hear of the common start.
const NOTICE: Duration = Duration::from_millis(20);
/// Unmeasured, so that the window opens on queues that have already formed.
const RAMP: Duration = Duration::from_millis(100);

pub struct Rig {
    /// Frozen between their turns, so that no timer, collector or JIT runs in another's.
    pools: HashMap<(Driver, bool, bool), Vec<WorkerProcess>>,
    pub proxy: Proxy,
    pub server: Server,
    full_jit: bool,
    runs: usize,
}

impl Rig {
    pub fn start(server: &Path, full_jit: bool) -> Result<Self> {
        let server = Server::start(server)?;
        Ok(Self {
            pools: HashMap::new(),
            proxy: Proxy::start(server.address())?,
            server,
            full_jit,
            runs: 0,
        })
    }

    pub fn measure(
        &mut self,
        contender: Contender,
        workload: Workload,
        length: Duration,
    ) -> Result<Sample> {
        let (processes, tasks) = match (contender.lock, workload.shape()) {
            (Lock::Limit, (processes, tasks)) => (1, processes * tasks),
            (_, shape) => shape,
        };
        let address = match workload.is_delayed() {
            true => self.proxy.address,
            false => self.server.address(),
        };
        self.runs += 1;
        let job = Job {
            lock: contender.lock.name(),
            setting: contender.setting.map_or(DEFAULT.into(), |n| n.to_string()),
            address: address.to_string(),
            tasks,
            key: format!("bench:{}", self.runs),
            hot: workload.is_hot(),
        };
        let () = self.server.query(&["SET", &job.counter(), "0"])?;

        let driver = contender.lock.driver();
        // distlock's global is set once, so a Rust worker serves one address.
        let proxied = driver == Driver::Rust && workload.is_delayed();
        // Several JVMs on a few cores spend minutes in the optimizing compiler, and are
        // several times slower meanwhile than with the first compiler alone.
        let quick_jit = driver == Driver::Java && processes > 1 && !self.full_jit;
        let pool = self.pools.entry((driver, proxied, quick_jit)).or_default();
        while pool.len() < processes {
            pool.push(WorkerProcess::start(driver.command(quick_jit)?)?);
        }
        let workers = &mut pool[..processes];
        for worker in &mut *workers {
            worker.process.thaw();
            worker.tell(&job.to_string())?;
        }
        for worker in &*workers {
            let answer = worker.hear()?;
            ensure!(answer == "ready", "a worker said {answer:?}");
        }

        let start = Instant::now() + NOTICE;
        let window = Window {
            start,
            open: start + RAMP,
            close: start + RAMP + length,
        };
        for worker in &mut *workers {
            worker.tell(&window.line()?)?;
        }
        sleep(window.open - Instant::now());
        let before = self.server.usage()?;
        sleep(window.close - Instant::now());
        let usage = self.server.usage_since(&before)?;

        let mut tally = Tally::default();
        for worker in &*workers {
            tally.add(Tally::parse(&worker.hear()?)?);
        }
        workers.iter().for_each(|worker| worker.process.freeze());
        let count: u64 = self.server.query(&["GET", &job.counter()])?;
        ensure!(
            !job.hot || count == tally.bodies,
            "the lock failed to exclude: {} bodies ran, and the counter reads {count}",
            tally.bodies
        );

        tally.waits.sort_unstable();
        let locks = tally.locks as f64;
        Ok(Sample {
            throughput: locks / length.as_secs_f64(),
            p50_ms: quantile(&tally.waits, 0.5) / 1e3,
            p99_ms: quantile(&tally.waits, 0.99) / 1e3,
            worst_ms: quantile(&tally.waits, 1.0) / 1e3,
            commands: usage.commands / locks,
            round_trips: usage.reads / locks,
            server_cpu_micros: usage.cpu_seconds * 1e6 / locks,
            client_cpu_micros: tally.cpu as f64 / locks,
        })
    }
}
