//! Runs every contender on every workload, in interleaved rounds.

mod chart;
mod contender;
mod driver;
mod entry;
mod proxy;
mod report;
mod rig;
mod targets;
mod worker_process;
mod workload;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum, value_parser};

use crate::table::number;
use contender::Contender;
use driver::Driver;
use entry::{Entry, Field};
use proxy::round_trip_micros;
use rig::Rig;
use workload::Workload;

const WARM_UP: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Options {
    /// The workloads to run, separated by commas [default: all]
    #[arg(short, long, value_delimiter = ',')]
    workloads: Vec<Workload>,
    /// The locks to run, separated by commas [default: all but `broken`]
    ///
    /// distlock, rslock, redisson, redisson-fair, redsync, rueidislock, loop, limit, or broken,
    /// which excludes nobody and must fail the run. A name runs at its defaults and tuned. NAME@N
    /// runs one setting: the retry delay in ms, rueidislock's key majority, or Redisson's fixed
    /// lease in seconds.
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

fn seconds(text: &str) -> Result<Duration> {
    let length = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(!length.is_zero(), "it must be above zero");
    Ok(length)
}

pub fn run(options: &Options, server: &Path) -> Result<()> {
    let mut fields = plan(options);
    let entries = fields.iter().flat_map(|field| &field.entries);
    let runnable = entries.filter(|entry| entry.missing_tool.is_none());
    let drivers: HashSet<_> = runnable
        .map(|entry| entry.contender.lock.driver())
        .collect();
    drivers.into_iter().try_for_each(Driver::build)?;

    let mut rig = Rig::start(server, options.full_jit)?;
    // Round 0 is the warm-up.
    for round in 0..=options.rounds {
        for field in &mut fields {
            run_round(&mut rig, field, round, options)?;
        }
    }

    println!(
        "Redis {}, {} cores. Medians of {} × {:?}. A PING takes {:.0} µs, or {:.0} µs through the proxy.",
        rig.server.info::<String>("redis_version")?,
        std::thread::available_parallelism()?,
        options.rounds,
        options.seconds,
        round_trip_micros(rig.server.address())?,
        round_trip_micros(rig.proxy.address)?,
    );
    report::print(&fields);
    targets::print(&fields);
    let default_path = crate::in_repository("target/bench/chart.svg");
    let path = options.chart.as_ref().unwrap_or(&default_path);
    chart::draw(&fields, path).with_context(|| format!("cannot draw {path:?}"))?;
    eprintln!("the chart is in {}", path.display());
    Ok(())
}

fn plan(options: &Options) -> Vec<Field> {
    let workloads = match &options.workloads[..] {
        [] => Workload::value_variants(),
        chosen => chosen,
    };
    let contenders = match &options.contenders[..] {
        [] => Contender::all(),
        chosen => chosen.to_vec(),
    };
    let field = |&workload| {
        let variants = contenders
            .iter()
            .flat_map(|c| c.variants(workload, options.sweep));
        let entries = variants.map(|contender| Entry {
            contender,
            missing_tool: contender.lock.driver().missing_tool(),
            samples: Vec::new(),
        });
        Field {
            workload,
            entries: entries.collect(),
        }
    };
    workloads.iter().map(field).collect()
}

fn run_round(rig: &mut Rig, field: &mut Field, round: u16, options: &Options) -> Result<()> {
    let mut order: Vec<_> = field
        .entries
        .iter_mut()
        .filter(|e| e.missing_tool.is_none())
        .collect();
    // So that nobody always runs in the wake of the same other.
    fastrand::shuffle(&mut order);
    for entry in order {
        let length = match (round, entry.contender.lock.driver()) {
            (0, Driver::Java) => options.jvm_warm_up,
            (0, _) => WARM_UP,
            _ => options.seconds,
        };
        let what = format!("{}: {}", field.workload.title(), entry.contender.label());
        let sample = rig
            .measure(entry.contender, field.workload, length)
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
