//! The server, the proxy and the worker processes, and the steps of one measurement.

use std::collections::HashMap;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::contender::{Contender, Lock};
use super::language::Language;
use super::proxy::Proxy;
use super::results::Sample;
use super::worker_process::{WorkerProcess, finish_job, start_job};
use super::workload::Workload;
use crate::protocol::{DEFAULT, Job};
use crate::server::Server;
use crate::stats::quantile;

/// Identifies the worker processes that can be reused for a measurement.
#[derive(PartialEq, Eq, Hash)]
struct PoolKey {
    language: Language,
    proxied: bool,
    quick_jit: bool,
}

pub struct Fixture {
    /// Workers are frozen between their measurements, so that their timers, garbage collectors and
    /// JIT compilers do not run during another contender's.
    pools: HashMap<PoolKey, Vec<WorkerProcess>>,
    pub proxy: Proxy,
    pub server: Server,
    full_jit: bool,
    /// The number of measurements so far. It gives each one its own keys.
    runs: usize,
}

impl Fixture {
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

    /// Takes one measurement. It fails if the counter shows that two bodies ran at once.
    pub fn measure(
        &mut self,
        contender: Contender,
        workload: Workload,
        length: Duration,
    ) -> Result<Sample> {
        // A local mutex cannot exclude other processes, so all its tasks run in one.
        let (processes, tasks) = match (contender.lock, workload.processes_and_tasks()) {
            (Lock::LocalMutex, (processes, tasks)) => (1, processes * tasks),
            (_, both) => both,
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
            is_contended: workload.is_contended(),
        };
        let () = self.server.query(&["SET", &job.counter(), "0"])?;

        let language = contender.lock.language();
        // A Rust worker keeps its connections between jobs, so it serves only one address.
        let proxied = language == Language::Rust && workload.is_delayed();
        // Several JVMs on a few cores spend minutes in the optimizing compiler, and are
        // several times slower meanwhile than with the first compiler alone.
        let quick_jit = language == Language::Java && processes > 1 && !self.full_jit;
        let pool = self
            .pools
            .entry(PoolKey {
                language,
                proxied,
                quick_jit,
            })
            .or_default();
        while pool.len() < processes {
            pool.push(WorkerProcess::start(language.command(quick_jit)?)?);
        }
        let workers = &mut pool[..processes];
        let window = start_job(workers, &job, length)?;
        sleep(window.open - Instant::now());
        let before = self.server.usage()?;
        sleep(window.close - Instant::now());
        let usage = self.server.usage_since(&before)?;

        let mut measurements = finish_job(workers)?;
        let count: u64 = self.server.query(&["GET", &job.counter()])?;
        ensure!(
            !job.is_contended || count == measurements.bodies,
            "the lock failed to exclude: {} bodies ran, and the counter reads {count}",
            measurements.bodies
        );

        measurements.waits.sort_unstable();
        let locks = measurements.locks as f64;
        Ok(Sample {
            throughput: locks / length.as_secs_f64(),
            p50_ms: quantile(&measurements.waits, 0.5) / 1e3,
            p99_ms: quantile(&measurements.waits, 0.99) / 1e3,
            worst_ms: quantile(&measurements.waits, 1.0) / 1e3,
            commands: usage.commands / locks,
            round_trips: usage.reads / locks,
            server_cpu_micros: usage.cpu_seconds * 1e6 / locks,
            client_cpu_micros: measurements.cpu as f64 / locks,
        })
    }
}
