//! One Redis server whose clock jumps.

use std::thread::sleep;
use std::time::UNIX_EPOCH;

use distlock_test_support::RedisServer;
use fastrand::Rng;

use super::{Injection, Store, holders, redis};
use crate::clock::now;
use crate::fault::{Fault, random_duration};
use crate::history::KeyLoss;
use crate::wait::wait_until;
use crate::workload::TTL;

/// How far the server's clock may be from the expected time, in seconds. Every jump is larger.
const TOLERANCE: f64 = 0.1;

pub struct ClockJumps {
    server: RedisServer,
    /// How many seconds the server's clock is ahead of the host's.
    offset: f64,
    highest_offset: f64,
}

impl ClockJumps {
    pub fn start() -> Self {
        Self {
            server: RedisServer::builder().own_clock().start(),
            offset: 0.0,
            highest_offset: 0.0,
        }
    }

    /// Moves the server's clock by `seconds`, and returns once the server reports the new time.
    /// Without that check, a server that ignored libfaketime would pass every round.
    fn jump(&mut self, seconds: f64) {
        self.offset += seconds;
        self.highest_offset = self.highest_offset.max(self.offset);
        self.server.set_clock_offset(self.offset);
        wait_until("the server's clock has jumped", || {
            let expected = || UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64() + self.offset;
            let before = expected();
            let (seconds, micros): (f64, f64) = self.server.query(&["TIME"]);
            (before - TOLERANCE..expected() + TOLERANCE).contains(&(seconds + micros / 1e6))
        });
    }

    /// Jumps by more than the `ttl`, so that the affected locks all expire at once. They are then
    /// found by comparing the holders before and after the jump.
    fn jump_forward(&mut self, injection: &Injection, rng: &mut Rng) -> Vec<KeyLoss> {
        let before = holders::pause_and_list(&self.server);
        let earliest = now();
        self.jump((TTL + random_duration(rng)).as_secs_f64());
        let lost = &before - &holders::list(&self.server);
        let latest = now();
        self.server.run(&["CLIENT", "UNPAUSE"]);
        holders::losses(lost, injection, earliest, latest)
    }
}

impl Store for ClockJumps {
    fn url(&self, _worker: usize) -> String {
        self.server.url()
    }

    fn faults(&self) -> Vec<Fault> {
        vec![Fault::ClockForward, Fault::ClockBack]
    }

    fn inject(&mut self, injection: &Injection, rng: &mut Rng) -> Vec<KeyLoss> {
        if injection.fault == Fault::ClockForward {
            return self.jump_forward(injection, rng);
        }
        let step = random_duration(rng) * 2;
        self.jump(-step.as_secs_f64());
        // Let the workers run while the clock repeats times. Fencing numbers must still rise.
        sleep(step / 2);
        Vec::new()
    }

    fn leftovers(&self) -> Vec<String> {
        let behind = self.highest_offset - self.offset;
        redis::leftovers(std::slice::from_ref(&self.server), behind)
    }
}
