//! The results of the open loop, and what it means to sustain a rate.

use std::collections::BTreeMap;

use crate::compare::contender::Contender;
use crate::compare::results::{ContenderResults, Sample};
use crate::stats::median;

/// The rates that are measured, in requests per second.
pub const RATES: [u32; 11] = [
    500, 1_000, 2_000, 4_000, 6_000, 8_000, 12_000, 16_000, 24_000, 32_000, 48_000,
];

/// The smallest share of the requests that must get their lock before the round ends.
pub const MIN_SERVED: f64 = 0.98;

pub const MAX_P99_MS: f64 = 50.0;

/// Returns whether the contender sustained its rate in this round.
fn is_sustained(sample: &Sample) -> bool {
    sample.served >= MIN_SERVED && sample.p99_ms <= MAX_P99_MS
}

/// The results of one contender, at each rate at which it ran.
pub struct RateResults {
    pub contender: Contender,
    /// A program that the contender needs and that is not installed. If set, it does not run.
    pub missing_tool: Option<&'static str>,
    samples: BTreeMap<u32, Vec<Sample>>,
}

impl RateResults {
    pub fn new(entry: ContenderResults) -> Self {
        Self {
            contender: entry.contender,
            missing_tool: entry.missing_tool,
            samples: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, rate: u32, sample: Sample) {
        self.samples.entry(rate).or_default().push(sample);
    }

    fn samples(&self, rate: u32) -> &[Sample] {
        self.samples.get(&rate).map_or(&[], Vec::as_slice)
    }

    /// Returns whether a majority of `rounds` already agree on whether `rate` is sustained.
    pub fn is_decided(&self, rate: u32, rounds: u16) -> bool {
        let samples = self.samples(rate);
        let sustained = samples.iter().filter(|it| is_sustained(it)).count();
        sustained.max(samples.len() - sustained) * 2 > usize::from(rounds)
    }

    /// Returns whether the contender sustained `rate` in most of its rounds.
    pub fn sustains(&self, rate: u32) -> bool {
        let samples = self.samples(rate);
        samples.iter().filter(|it| is_sustained(it)).count() * 2 > samples.len()
    }

    pub fn highest_rate(&self) -> Option<u32> {
        RATES.into_iter().rfind(|&rate| self.sustains(rate))
    }

    /// The median of the rounds' p99 waits, if the contender ran at `rate`.
    pub fn p99_ms(&self, rate: u32) -> Option<f64> {
        let samples = self.samples.get(&rate)?;
        Some(median(samples.iter().map(|sample| sample.p99_ms)))
    }
}
