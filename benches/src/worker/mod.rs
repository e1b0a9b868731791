//! The worker process for the locks that are implemented in Rust.

mod locks;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use cpu_time::ProcessTime;
use tokio::runtime::Runtime;

use crate::protocol::{Job, Measurements, Window};
use locks::{Body, Lock};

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
        if job.is_contended && counter_store.is_none() {
            counter_store = Some(runtime.block_on(locks::connect(&job.address))?);
        }
        println!("ready");
        let window = Window::parse(&lines.next().context("no window")??)?;

        let spawn = |task| {
            let (key, body) = match &counter_store {
                Some(store) if job.is_contended => (
                    job.key.clone(),
                    Body::Increment(store.clone(), job.counter()),
                ),
                _ => (format!("{}:{task}", job.key), Body::Empty),
            };
            runtime.spawn(run_task(lock.clone(), key, body, window))
        };
        let tasks: Vec<_> = (0..job.tasks).map(spawn).collect();
        std::thread::sleep(window.open - Instant::now());
        let cpu = ProcessTime::now();
        std::thread::sleep(window.close - Instant::now());
        let mut measurements = Measurements {
            cpu: cpu.elapsed().as_micros() as u64,
            ..Measurements::default()
        };
        for task in tasks {
            measurements.add(runtime.block_on(task)??);
        }
        println!("{measurements}");
    }
    Ok(())
}

async fn run_task(
    lock: Arc<Lock>,
    key: String,
    mut body: Body,
    window: Window,
) -> Result<Measurements> {
    let mut measurements = Measurements::default();
    tokio::time::sleep_until(window.start.into()).await;
    loop {
        let requested = Instant::now();
        if requested >= window.close {
            return Ok(measurements);
        }
        let granted = lock.run(&key, &mut body, window.close).await?;
        measurements.bodies += u64::from(granted.is_some());
        let waited_until = granted.map_or(window.close, |at| at.min(window.close));
        if waited_until >= window.open {
            measurements.locks += u64::from(waited_until < window.close);
            measurements
                .waits
                .push((waited_until - requested).as_micros() as u64);
        }
    }
}
