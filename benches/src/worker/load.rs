//! The tasks that call a lock during one job.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use redis::aio::MultiplexedConnection;
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

use super::locks::{Body, Lock};
use crate::protocol::{Job, Measurements, Mode, Schedule, Window, counter};

pub struct Load<'a> {
    pub runtime: &'a Runtime,
    pub job: &'a Job,
    pub lock: &'a Arc<Lock>,
    pub counter_store: Option<&'a MultiplexedConnection>,
    pub window: Window,
}

impl Load<'_> {
    /// Runs tasks that each call the lock again as soon as their last call has returned.
    pub fn run_closed_loop(&self) -> Result<Measurements> {
        let spawn = |task| {
            let key = match self.job.mode {
                Mode::OneKey => self.job.key.clone(),
                _ => self.job.numbered_key(task),
            };
            let (lock, mut body, window) = (self.lock.clone(), self.body(&key), self.window);
            self.runtime.spawn(async move {
                let mut measurements = Measurements::default();
                tokio::time::sleep_until(window.start.into()).await;
                loop {
                    let requested = Instant::now();
                    if requested >= window.close {
                        return Ok(measurements);
                    }
                    let granted = lock.run(&key, &mut body, window.close).await?;
                    measurements.record(window, requested, granted);
                }
            })
        };
        self.join((0..self.job.tasks).map(spawn).collect())
    }

    /// Starts a task at each arrival. This thread sleeps until then, because tokio's timer has a
    /// resolution of 1 ms.
    pub fn run_open_loop(&self, schedule: &Schedule) -> Result<Measurements> {
        let window = self.window;
        let places = Arc::new(Semaphore::new(self.job.tasks));
        let mut tasks = Vec::with_capacity(schedule.arrivals.len());
        let mut unstarted = Measurements::default();
        for arrival in &schedule.arrivals {
            let planned = window.start + arrival.after;
            std::thread::sleep(planned - Instant::now());
            let place = self.runtime.block_on(places.clone().acquire_owned())?;
            if Instant::now() >= window.close {
                unstarted.record(window, planned, None);
                continue;
            }
            let key = self.job.numbered_key(arrival.key);
            let (lock, mut body) = (self.lock.clone(), self.body(&key));
            tasks.push(self.runtime.spawn(async move {
                let granted = lock.run(&key, &mut body, window.close).await?;
                drop(place);
                let mut measurements = Measurements::default();
                measurements.record(window, planned, granted);
                Ok(measurements)
            }));
        }
        let mut measurements = self.join(tasks)?;
        measurements.add(unstarted);
        Ok(measurements)
    }

    fn body(&self, key: &str) -> Body {
        match self.counter_store {
            Some(store) if self.job.mode != Mode::OwnKeys => {
                Body::Increment(store.clone(), counter(key))
            }
            _ => Body::Empty,
        }
    }

    /// Adds up what the tasks measured. It begins after the window, so that it takes no CPU time from them.
    fn join(&self, tasks: Vec<JoinHandle<Result<Measurements>>>) -> Result<Measurements> {
        std::thread::sleep(self.window.close - Instant::now());
        let mut measurements = Measurements::default();
        for task in tasks {
            measurements.add(self.runtime.block_on(task)??);
        }
        Ok(measurements)
    }
}
