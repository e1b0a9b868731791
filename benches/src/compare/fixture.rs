//! The server, the proxy and the worker processes, and the steps of one measurement.

use std::collections::HashMap;
use std::iter::once;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::contender::{Contender, Lock};
use super::language::Language;
use super::results::Sample;
use super::schedule::{KEYS, Traffic};
use super::worker_process::{RAMP_UP, WorkerProcess, finish_job, start_job};
use super::workload::Workload;
use crate::protocol::{DEFAULT, Job, Mode, counter};
use crate::proxy::Proxy;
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
            proxy: Proxy::start(server.address(), Duration::from_millis(1))?,
            server,
            full_jit,
            runs: 0,
        })
    }

    /// Takes one measurement. It fails if the counters show that two bodies ran at once under one key.
    /// The open loop needs `traffic`, and the other workloads take none.
    pub fn measure(
        &mut self,
        contender: Contender,
        workload: Workload,
        traffic: Option<Traffic>,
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
            mode: workload.mode(),
        };
        let schedules = match traffic {
            Some(traffic) => traffic.schedules(processes, RAMP_UP + length)?,
            None => Vec::new(),
        };
        let counters = match job.mode {
            Mode::OpenLoop => Vec::from_iter((1..=KEYS).map(|key| counter(&job.numbered_key(key)))),
            _ => vec![counter(&job.key)],
        };
        let zeros = counters.iter().flat_map(|counter| [counter, "0"]);
        let () = self
            .server
            .query(&Vec::from_iter(once("MSET").chain(zeros)))?;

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
        let window = start_job(workers, &job, &schedules, length)?;
        sleep(window.open - Instant::now());
        let before = self.server.usage()?;
        sleep(window.close - Instant::now());
        let usage = self.server.usage_since(&before)?;

        let mut measurements = finish_job(workers)?;
        // A lost update only lowers a counter, so the sum is right only if every counter is.
        let count = self.take_sum(&counters)?;
        ensure!(
            !workload.is_contended() || count == measurements.bodies,
            "the lock failed to exclude: {} bodies ran, and the counters add up to {count}",
            measurements.bodies
        );

        measurements.waits.sort_unstable();
        let locks = measurements.locks as f64;
        Ok(Sample {
            throughput: locks / length.as_secs_f64(),
            served: locks / measurements.waits.len() as f64,
            p50_ms: quantile(&measurements.waits, 0.5) / 1e3,
            p99_ms: quantile(&measurements.waits, 0.99) / 1e3,
            worst_ms: quantile(&measurements.waits, 1.0) / 1e3,
            commands: usage.commands / locks,
            round_trips: usage.reads / locks,
            server_cpu_micros: usage.cpu_seconds * 1e6 / locks,
            client_cpu_micros: measurements.cpu as f64 / locks,
        })
    }

    /// Deletes the counters, and returns their sum.
    fn take_sum(&mut self, counters: &[String]) -> Result<u64> {
        let command = |name| Vec::from_iter(once(name).chain(counters.iter().map(String::as_str)));
        let counts: Vec<u64> = self.server.query(&command("MGET"))?;
        let () = self.server.query(&command("DEL"))?;
        Ok(counts.iter().sum())
    }
}
