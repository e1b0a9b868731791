//! The open loop, in which requests arrive at a given rate whether or not earlier ones have been served.
//!
//! The rate rises in steps. At each rate, every round runs the remaining contenders on the same
//! arrivals. To save time, a contender skips the rounds that cannot change whether it sustains the rate,
//! and is not run at rates above one that it does not sustain.

pub mod report;
pub mod results;

use std::time::Duration;

use anyhow::{Context, Result};

use super::Options;
use super::contender::Contender;
use super::fixture::Fixture;
use super::results::{ContenderResults, Sample};
use super::schedule::Traffic;
use super::workload::Workload;
use crate::table::{number, whole};
use results::{RATES, RateResults};

/// This rate is high enough for a JVM to compile the code of its lock during the warm-up.
const WARM_UP_RATE: u32 = 2_000;

/// Measures each of `entries`, which have no samples yet.
pub fn run(
    fixture: &mut Fixture,
    entries: Vec<ContenderResults>,
    options: &Options,
) -> Result<Vec<RateResults>> {
    let mut results = Vec::from_iter(entries.into_iter().map(RateResults::new));
    let mut remaining = Vec::from_iter(results.iter_mut().filter(|it| it.missing_tool.is_none()));
    for entry in &remaining {
        let length = options.warm_up(entry.contender);
        measure(fixture, entry.contender, WARM_UP_RATE, 0, length)?;
    }
    for rate in RATES {
        for round in 1..=options.rounds {
            fastrand::shuffle(&mut remaining);
            for entry in &mut remaining {
                if !entry.is_decided(rate, options.rounds) {
                    let sample = measure(fixture, entry.contender, rate, round, options.seconds)?;
                    entry.add(rate, sample);
                }
            }
        }
        remaining.retain(|entry| entry.sustains(rate));
    }
    Ok(results)
}

/// Round 0 is the warm-up.
fn measure(
    fixture: &mut Fixture,
    contender: Contender,
    rate: u32,
    round: u16,
    length: Duration,
) -> Result<Sample> {
    let what = format!(
        "open loop at {}/s: {}",
        whole(rate.into()),
        contender.label()
    );
    let traffic = Traffic {
        rate,
        seed: u64::from(rate) << u16::BITS | u64::from(round),
    };
    let sample = fixture
        .measure(contender, Workload::OpenLoop, Some(traffic), length)
        .context(what.clone())?;
    match round {
        0 => eprintln!("[warm-up] {what}"),
        _ => eprintln!(
            "[round {round}] {what}: {:.1}% served, p50 {} ms, p99 {} ms",
            sample.served * 100.0,
            number(sample.p50_ms),
            number(sample.p99_ms),
        ),
    }
    Ok(sample)
}
