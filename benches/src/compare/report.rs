//! Prints a table of all the contenders for each workload.

use super::results::{ContenderResults, WorkloadResults};
use crate::table::{self, number, whole};

const COLUMNS: &str = "lock | locks/s | range | p50 ms | p99 ms | worst ms | commands | round trips | Redis CPU µs | client CPU µs";

pub fn print(results: &[WorkloadResults]) {
    println!("\n## Beside the peers");
    if !results.is_empty() {
        println!(
            "\nThe last four columns are per lock, and include the body. Commands include those that \
             scripts call. Round trips are the server's socket reads, so a pipeline counts once."
        );
    }
    for result in results {
        table::begin(result.workload.title(), COLUMNS);
        result
            .entries
            .iter()
            .for_each(|entry| table::row(&cells(entry)));
    }
}

fn cells(entry: &ContenderResults) -> Vec<String> {
    let label = entry.contender.label();
    if let Some(tool) = entry.missing_tool {
        return vec![label, format!("not run: no `{tool}`")];
    }
    let rates = entry.samples.iter().map(|sample| sample.throughput);
    let (least, most) = (
        rates.clone().fold(f64::MAX, f64::min),
        rates.fold(0.0, f64::max),
    );
    vec![
        label,
        whole(entry.median(|s| s.throughput)),
        format!("{}–{}", whole(least), whole(most)),
        number(entry.median(|s| s.p50_ms)),
        number(entry.median(|s| s.p99_ms)),
        number(entry.median(|s| s.worst_ms)),
        number(entry.median(|s| s.commands)),
        number(entry.median(|s| s.round_trips)),
        number(entry.median(|s| s.server_cpu_micros)),
        number(entry.median(|s| s.client_cpu_micros)),
    ]
}
