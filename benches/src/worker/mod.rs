//! The worker process for the locks that are implemented in Rust.

mod load;
mod locks;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use cpu_time::ProcessTime;
use tokio::runtime::Runtime;

use crate::protocol::{Job, Mode, Schedule, Window};
use load::Load;
use locks::Lock;

/// Runs the jobs that arrive on standard input, until it closes. See [`crate::protocol`].
pub fn serve() -> Result<()> {
    let runtime = Runtime::new()?;
    // Clients are reused between jobs, so that no measurement includes connecting.
    let mut clients = HashMap::new();
    let mut counter_store = None;
    let mut lines = std::io::stdin().lines();
    while let Some(line) = lines.next() {
        let job = Job::parse(&line?)?;
        let lock = match clients.entry((job.lock.clone(), job.setting.clone())) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Arc::new(runtime.block_on(Lock::connect(&job))?)),
        };
        if job.mode != Mode::OwnKeys && counter_store.is_none() {
            counter_store = Some(runtime.block_on(locks::connect(&job.address))?);
        }
        let schedule = match job.mode {
            Mode::OpenLoop => Schedule::parse(&lines.next().context("no schedule")??)?,
            _ => Schedule::default(),
        };
        println!("ready");
        let window = Window::parse(&lines.next().context("no window")??)?;

        let cpu = std::thread::spawn(move || {
            std::thread::sleep(window.open - Instant::now());
            let cpu = ProcessTime::now();
            std::thread::sleep(window.close - Instant::now());
            cpu.elapsed()
        });
        let load = Load {
            runtime: &runtime,
            job: &job,
            lock,
            counter_store: counter_store.as_ref(),
            window,
        };
        let mut measurements = match job.mode {
            Mode::OpenLoop => load.run_open_loop(&schedule)?,
            _ => load.run_closed_loop()?,
        };
        let cpu = cpu
            .join()
            .map_err(|_| anyhow!("cannot read the CPU time"))?;
        measurements.cpu = cpu.as_micros() as u64;
        println!("{measurements}");
    }
    Ok(())
}
