//! The table that compares distlock with the best peer on each workload.

use super::contender::Contender;
use super::open_loop::results::RateResults;
use super::results::{ContenderResults, WorkloadResults};
use crate::table::{self, whole};

const COLUMNS: &str =
    "workload | throughput | the peer with the most | p99 wait | the peer with the lowest";

/// Prints a row for each configuration of distlock, on each workload on which a peer also ran.
pub fn print(results: &[WorkloadResults], open_loop: &[RateResults]) {
    let mut rows = Vec::from_iter(results.iter().flat_map(|result| {
        let entries = result.entries.iter();
        let own = entries.filter(|entry| entry.contender.lock.is_distlock());
        own.filter_map(|distlock| cells(result, distlock))
    }));
    let own = open_loop
        .iter()
        .filter(|entry| entry.contender.lock.is_distlock());
    rows.extend(own.filter_map(|distlock| open_loop_cells(open_loop, distlock)));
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

/// The throughput is the highest rate that a lock sustains. The waits are compared at the highest rate
/// that both distlock and a peer sustain. There is no row if there is no such rate.
fn open_loop_cells(results: &[RateResults], distlock: &RateResults) -> Option<[String; 5]> {
    let peers = || {
        results
            .iter()
            .filter(|entry| entry.contender.lock.is_peer())
    };
    let lowest_p99_at = |rate| {
        let sustaining = peers().filter(|peer| peer.sustains(rate));
        let waits = sustaining.filter_map(|peer| Some((peer.contender, peer.p99_ms(rate)?)));
        waits.min_by(|a, b| a.1.total_cmp(&b.1))
    };

    let own_rate = distlock.highest_rate()?;
    let peer_rate = peers().filter_map(RateResults::highest_rate).max()?;
    let common_rate = own_rate.min(peer_rate);
    let (fastest, _) = lowest_p99_at(peer_rate)?;
    let (lowest_p99, p99) = lowest_p99_at(common_rate)?;
    let workload = format!("Open loop, p99 at {}/s", whole(common_rate.into()));
    Some([
        title(&workload, distlock.contender),
        ratio(f64::from(own_rate) / f64::from(peer_rate)),
        fastest.label(),
        ratio(distlock.p99_ms(common_rate)? / p99),
        lowest_p99.label(),
    ])
}

fn title(workload: &str, distlock: Contender) -> String {
    match distlock.lock.builder_call() {
        Some(call) => format!("{workload}, `{call}`"),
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
