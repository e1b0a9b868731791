//! Compares distlock with other Redis locks.
//!
//! Each round runs every contender once on every workload, so that a change in the machine's speed
//! affects them all alike. The open loop comes last, with rounds of its own.

mod chart;
mod contender;
mod fixture;
mod language;
mod open_loop;
mod ratios;
mod report;
mod results;
mod schedule;
#[cfg(feature = "stores")]
pub mod store_peers;
mod worker_process;
mod workload;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum, value_parser};

use crate::proxy::round_trip_micros;
use crate::table::number;
use contender::Contender;
use fixture::Fixture;
use language::Language;
use results::{ContenderResults, WorkloadResults};
use workload::Workload;

const WARM_UP: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Options {
    /// The workloads to run, separated by commas [default: all]
    #[arg(short, long, value_delimiter = ',')]
    workloads: Vec<Workload>,
    /// The locks to run, separated by commas
    ///
    /// distlock, rslock, redisson, redisson-fair, redsync, rueidislock, loop, limit, or broken,
    /// which does not lock and must fail the run. A plain name runs at its defaults and at its tuned
    /// settings. NAME@N runs only the setting N, which is the retry delay in ms, rueidislock's key
    /// majority, or Redisson's fixed lease in seconds.
    ///
    /// distlock-no-await is distlock with await_release(false), and distlock-no-handoff is distlock
    /// with a local_handoff of zero.
    ///
    /// By default every lock runs except broken and distlock-no-handoff, and distlock-no-await runs
    /// only on the workload `single`.
    #[arg(short, long, value_delimiter = ',')]
    contenders: Vec<Contender>,
    /// How often each contender runs each workload
    #[arg(short, long, default_value_t = 5, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
    /// The length of one measurement
    #[arg(short, long, default_value = "0.7", value_parser = seconds)]
    seconds: Duration,
    /// Seconds of warm-up for each Java contender on each workload
    #[arg(long, default_value = "4", value_parser = seconds)]
    jvm_warm_up: Duration,
    /// Uses the optimizing JIT also where several JVMs run; it needs a far longer warm-up
    #[arg(long)]
    full_jit: bool,
    /// Runs each peer at a range of settings, to find its best
    #[arg(long)]
    sweep: bool,
    /// Where to draw the chart [default: target/bench/chart.svg]
    #[arg(long)]
    chart: Option<PathBuf>,
}

impl Options {
    fn warm_up(&self, contender: Contender) -> Duration {
        match contender.lock.language() {
            Language::Java => self.jvm_warm_up,
            _ => WARM_UP,
        }
    }
}

fn seconds(text: &str) -> Result<Duration> {
    let length = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(!length.is_zero(), "it must be above zero");
    Ok(length)
}

pub fn run(options: &Options, server: &Path) -> Result<()> {
    let planned = plan(options);
    let entries = planned.iter().flat_map(|result| &result.entries);
    let runnable = entries.filter(|entry| entry.missing_tool.is_none());
    let languages: HashSet<_> = runnable
        .map(|entry| entry.contender.lock.language())
        .collect();
    languages.into_iter().try_for_each(Language::build)?;

    let mut fixture = Fixture::start(server, options.full_jit)?;
    let (open_loop, mut results): (Vec<_>, Vec<_>) = planned
        .into_iter()
        .partition(|result| result.workload == Workload::OpenLoop);
    // Round 0 is the warm-up.
    for round in 0..=options.rounds {
        for result in &mut results {
            run_round(&mut fixture, result, round, options)?;
        }
    }
    let entries = open_loop.into_iter().flat_map(|result| result.entries);
    let open_loop = open_loop::run(&mut fixture, entries.collect(), options)?;

    println!(
        "Redis {}, {} cores. Medians of {} × {:?}. A PING takes {:.0} µs, or {:.0} µs through the proxy.",
        fixture.server.info::<String>("redis_version")?,
        std::thread::available_parallelism()?,
        options.rounds,
        options.seconds,
        round_trip_micros(fixture.server.address())?,
        round_trip_micros(fixture.proxy.address)?,
    );
    ratios::print(&results, &open_loop);
    report::print(&results);
    open_loop::report::print(&open_loop);
    let default_path = crate::in_repository("target/bench/chart.svg");
    let path = options.chart.as_ref().unwrap_or(&default_path);
    chart::draw(&results, &open_loop, path).with_context(|| format!("cannot draw {path:?}"))?;
    eprintln!("the chart is in {}", path.display());
    Ok(())
}

/// Lists the contenders for each workload, with no samples yet.
fn plan(options: &Options) -> Vec<WorkloadResults> {
    let workloads = match &options.workloads[..] {
        [] => Workload::value_variants(),
        chosen => chosen,
    };
    let result = |&workload| {
        let contenders = match &options.contenders[..] {
            [] => Contender::defaults(workload),
            chosen => chosen.to_vec(),
        };
        let variants = contenders
            .iter()
            .flat_map(|c| c.variants(workload, options.sweep));
        let entries = variants.map(|contender| ContenderResults {
            contender,
            missing_tool: contender.lock.language().missing_tool(),
            samples: Vec::new(),
        });
        WorkloadResults {
            workload,
            entries: entries.collect(),
        }
    };
    workloads.iter().map(result).collect()
}

fn run_round(
    fixture: &mut Fixture,
    result: &mut WorkloadResults,
    round: u16,
    options: &Options,
) -> Result<()> {
    let mut order: Vec<_> = result
        .entries
        .iter_mut()
        .filter(|e| e.missing_tool.is_none())
        .collect();
    // The order is shuffled so that no contender always runs right after the same other one.
    fastrand::shuffle(&mut order);
    for entry in order {
        let length = match round {
            0 => options.warm_up(entry.contender),
            _ => options.seconds,
        };
        let what = format!("{}: {}", result.workload.title(), entry.contender.label());
        let sample = fixture
            .measure(entry.contender, result.workload, None, length)
            .context(what.clone())?;
        if round == 0 {
            eprintln!("[warm-up] {what}");
        } else {
            let (rate, p99) = (number(sample.throughput), number(sample.p99_ms));
            eprintln!(
                "[round {round}/{}] {what}: {rate}/s, p99 {p99} ms",
                options.rounds
            );
            entry.samples.push(sample);
        }
    }
    Ok(())
}
