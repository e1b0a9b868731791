//! The table that compares distlock with the best peer on each workload.

use super::contender::Lock;
use super::results::{ContenderResults, WorkloadResults};
use crate::table;

const COLUMNS: &str =
    "workload | throughput | the peer with the most | p99 wait | the peer with the lowest";

/// Prints a row for each workload on which distlock and at least one peer ran.
pub fn print(results: &[WorkloadResults]) {
    let rows = Vec::from_iter(results.iter().filter_map(cells));
    if rows.is_empty() {
        return;
    }
    println!("\n## Against the best peer\n\n| {COLUMNS} |\n| --- | ---: | --- | ---: | --- |");
    rows.iter().for_each(|cells| table::row(cells));
}

fn cells(result: &WorkloadResults) -> Option<[String; 5]> {
    let throughput = |entry: &ContenderResults| entry.median(|s| s.throughput);
    let p99 = |entry: &ContenderResults| entry.median(|s| s.p99_ms);
    let entries = || result.entries.iter().filter(|entry| entry.has_run());
    let peers = || entries().filter(|entry| entry.contender.lock.is_peer());

    let distlock = entries().find(|entry| entry.contender.lock == Lock::Distlock)?;
    let fastest = peers().max_by(|a, b| throughput(a).total_cmp(&throughput(b)))?;
    let lowest_p99 = peers().min_by(|a, b| p99(a).total_cmp(&p99(b)))?;
    Some([
        result.workload.title().to_owned(),
        ratio(throughput(distlock) / throughput(fastest)),
        fastest.contender.label(),
        ratio(p99(distlock) / p99(lowest_p99)),
        lowest_p99.contender.label(),
    ])
}

fn ratio(value: f64) -> String {
    if value < 10.0 {
        format!("{value:.2}×")
    } else {
        format!("{value:.0}×")
    }
}
