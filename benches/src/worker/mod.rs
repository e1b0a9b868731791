//! The worker process of the Rust contenders.

mod locks;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use cpu_time::ProcessTime;
use tokio::runtime::Runtime;

use crate::protocol::{Job, Tally, Window};
use locks::{Body, Lock};

pub fn serve() -> Result<()> {
    let runtime = Runtime::new()?;
    // Kept from job to job, so that their connections are warm.
    let mut clients = HashMap::new();
    let mut lines = std::io::stdin().lines();
    while let Some(line) = lines.next() {
        let job = Job::parse(&line?)?;
        let (lock, store) = match clients.entry((job.lock.clone(), job.setting.clone())) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert((
                Arc::new(runtime.block_on(Lock::connect(&job))?),
                runtime.block_on(locks::connect(&job.address))?,
            )),
        };
        println!("ready");
        let window = Window::parse(&lines.next().context("no window")??)?;

        let spawn = |task| {
            let (key, body) = match job.hot {
                true => (
                    job.key.clone(),
                    Body::Increment(store.clone(), job.counter()),
                ),
                false => (format!("{}:{task}", job.key), Body::Empty),
            };
            runtime.spawn(contend(lock.clone(), key, body, window))
        };
        let tasks: Vec<_> = (0..job.tasks).map(spawn).collect();
        std::thread::sleep(window.open - Instant::now());
        let cpu = ProcessTime::now();
        std::thread::sleep(window.close - Instant::now());
        let mut tally = Tally {
            cpu: cpu.elapsed().as_micros() as u64,
            ..Tally::default()
        };
        for task in tasks {
            tally.add(runtime.block_on(task)??);
        }
        println!("{tally}");
    }
    Ok(())
}

async fn contend(lock: Arc<Lock>, key: String, mut body: Body, window: Window) -> Result<Tally> {
    let mut tally = Tally::default();
    tokio::time::sleep_until(window.start.into()).await;
    loop {
        let asked = Instant::now();
        if asked >= window.close {
            return Ok(tally);
        }
        let granted = lock.run(&key, &mut body, window.close).await?;
        tally.bodies += u64::from(granted.is_some());
        let waited_until = granted.map_or(window.close, |at| at.min(window.close));
        if waited_until >= window.open {
            tally.locks += u64::from(waited_until < window.close);
            tally.waits.push((waited_until - asked).as_micros() as u64);
        }
    }
}
