//! The table that compares distlock with the best peer on each workload.

use super::contender::Contender;
use super::results::{ContenderResults, WorkloadResults};
use crate::table;

const COLUMNS: &str =
    "workload | throughput | the peer with the most | p99 wait | the peer with the lowest";

/// Prints a row for each configuration of distlock, on each workload on which a peer also ran.
pub fn print(results: &[WorkloadResults]) {
    let rows = Vec::from_iter(results.iter().flat_map(|result| {
        let entries = result.entries.iter();
        let own = entries.filter(|entry| entry.contender.lock.is_distlock());
        own.filter_map(|distlock| cells(result, distlock))
    }));
    if rows.is_empty() {
        return;
    }
    println!("\n## Against the best peer\n\n| {COLUMNS} |\n| --- | ---: | --- | ---: | --- |");
    rows.iter().for_each(|cells| table::row(cells));
}

fn cells(result: &WorkloadResults, distlock: &ContenderResults) -> Option<[String; 5]> {
    let throughput = |entry: &ContenderResults| entry.median(|s| s.throughput);
    let p99 = |entry: &ContenderResults| entry.median(|s| s.p99_ms);
    let entries = || result.entries.iter().filter(|entry| entry.has_run());
    let peers = || entries().filter(|entry| entry.contender.lock.is_peer());

    let fastest = peers().max_by(|a, b| throughput(a).total_cmp(&throughput(b)))?;
    let lowest_p99 = peers().min_by(|a, b| p99(a).total_cmp(&p99(b)))?;
    Some([
        title(result.workload.title(), distlock.contender),
        ratio(throughput(distlock) / throughput(fastest)),
        fastest.contender.label(),
        ratio(p99(distlock) / p99(lowest_p99)),
        lowest_p99.contender.label(),
    ])
}

fn title(workload: &str, distlock: Contender) -> String {
    match distlock.lock.builder_call() {
        Some(call) => format!("{workload}, with `{call}`"),
        None => workload.to_owned(),
    }
}

fn ratio(value: f64) -> String {
    if value < 10.0 {
        format!("{value:.2}×")
    } else {
        format!("{value:.0}×")
    }
}
