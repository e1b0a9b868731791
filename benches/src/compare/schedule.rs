//! Plans the arrivals of the open loop: when each request comes, to which process, and for which key.

use std::time::Duration;

use anyhow::Result;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand_distr::{Distribution, Exp, Uniform, Zipf};

use crate::protocol::{Arrival, Schedule};

/// The number of keys. They are numbered from 1, in the order of their popularity.
pub const KEYS: u32 = 1_000;

/// With this exponent, the most popular of 1,000 keys gets 13% of the requests.
const ZIPF_EXPONENT: f64 = 1.0;

/// A Poisson process of requests. Equal values give equal arrivals.
#[derive(Clone, Copy)]
pub struct Traffic {
    /// The mean number of requests per second, over all processes.
    pub rate: u32,
    pub seed: u64,
}

impl Traffic {
    /// Returns a schedule for each process, with the arrivals of the first `length`.
    pub fn schedules(self, processes: usize, length: Duration) -> Result<Vec<Schedule>> {
        let mut random = SmallRng::seed_from_u64(self.seed);
        let gap = Exp::new(f64::from(self.rate))?;
        let key = Zipf::new(f64::from(KEYS), ZIPF_EXPONENT)?;
        let process = Uniform::new(0.0, processes as f64)?;
        let mut schedules = vec![Schedule::default(); processes];
        let mut after = Duration::ZERO;
        loop {
            after += Duration::from_secs_f64(gap.sample(&mut random));
            if after >= length {
                return Ok(schedules);
            }
            let key = key.sample(&mut random) as u32;
            let process = process.sample(&mut random) as usize;
            schedules[process].arrivals.push(Arrival { after, key });
        }
    }
}
