//! Prints the table of the open loop, which has a row for each contender and a column for each rate.

use super::results::{MAX_P99_MS, MIN_SERVED, RATES, RateResults};
use crate::compare::workload::Workload;
use crate::table::{self, number, whole};

pub fn print(results: &[RateResults]) {
    if results.is_empty() {
        return;
    }
    let was_run = |&rate: &u32| results.iter().any(|entry| entry.p99_ms(rate).is_some());
    let rates = Vec::from_iter(RATES.into_iter().filter(was_run));
    let headers = rates
        .iter()
        .map(|&rate| format!(" | {}/s", whole(rate.into())));
    let columns = format!("lock | sustains{}", String::from_iter(headers));
    table::begin(Workload::OpenLoop.title(), &columns);
    for entry in results {
        table::row(&cells(entry, &rates));
    }
    println!(
        "\nUnder each rate is the p99 wait in ms, counted from the planned arrival. A lock sustains a rate if, in \
         most rounds, it serves {:.0}% of the requests before the round ends, with a p99 wait of at most \
         {MAX_P99_MS} ms. The first rate that it does not sustain is in parentheses, and is the last that it runs.",
        MIN_SERVED * 100.0
    );
}

fn cells(entry: &RateResults, rates: &[u32]) -> Vec<String> {
    let label = entry.contender.label();
    if let Some(tool) = entry.missing_tool {
        return vec![label, format!("not run: no `{tool}`")];
    }
    let highest = match entry.highest_rate() {
        Some(rate) => format!("{}/s", whole(rate.into())),
        None => "none".to_owned(),
    };
    let p99 = |&rate: &u32| match entry.p99_ms(rate) {
        Some(p99) if entry.sustains(rate) => number(p99),
        Some(p99) => format!("({})", number(p99)),
        None => String::new(),
    };
    [label, highest]
        .into_iter()
        .chain(rates.iter().map(p99))
        .collect()
}
