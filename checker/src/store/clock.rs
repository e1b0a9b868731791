//! One server whose clock jumps.

use std::thread::sleep;

use distlock_test_support::RedisServer;
use fastrand::Rng;

use super::{Store, Target, holders, redis};
use crate::clock::now;
use crate::fault::{Fault, span};
use crate::history::KeyLoss;
use crate::workload::TTL;

pub struct OwnClock {
    server: RedisServer,
    /// Seconds ahead of the host's clock.
    offset: f64,
    highest_offset: f64,
}

impl OwnClock {
    pub fn start() -> Self {
        Self {
            server: RedisServer::builder().own_clock().start(),
            offset: 0.0,
            highest_offset: 0.0,
        }
    }

    fn jump(&mut self, seconds: f64) {
        self.offset += seconds;
        self.highest_offset = self.highest_offset.max(self.offset);
        self.server.set_clock_offset(self.offset);
    }

    /// By more than the `ttl`, so that every key which it costs is gone at once, and seen to be.
    fn jump_forward(&mut self, target: &Target, rng: &mut Rng) -> Vec<KeyLoss> {
        let before = holders::pause_and_list(&self.server);
        let after = now();
        self.jump((TTL + span(rng)).as_secs_f64());
        let lost = &before - &holders::list(&self.server);
        let by = now();
        self.server.run(&["CLIENT", "UNPAUSE"]);
        let losses = lost.into_iter().map(|it| it.lost(target, after, by));
        losses.flatten().collect()
    }
}

impl Store for OwnClock {
    fn url(&self, _place: usize) -> String {
        self.server.url()
    }

    fn faults(&self) -> Vec<Fault> {
        vec![Fault::ClockForward, Fault::ClockBack]
    }

    fn suffer(&mut self, target: &Target, rng: &mut Rng) -> Vec<KeyLoss> {
        if target.fault == Fault::ClockForward {
            return self.jump_forward(target, rng);
        }
        let step = span(rng) * 2;
        self.jump(-step.as_secs_f64());
        // Fencing numbers must rise while the clock shows a time that it has shown before.
        sleep(step / 2);
        Vec::new()
    }

    fn leftovers(&self) -> Vec<String> {
        let behind = self.highest_offset - self.offset;
        redis::leftovers(std::slice::from_ref(&self.server), behind)
    }
}
