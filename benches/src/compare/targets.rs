//! What distlock must reach, and whether it did.

use super::contender::{Contender, Lock};
use super::entry::{Entry, Field};
use super::workload::Workload;
use crate::table::{self, number, verdict};

/// A bound on distlock's figure over a rival's.
#[derive(Clone, Copy)]
enum Bound {
    ThroughputAtLeast(f64),
    P99AtMost(f64),
}

#[derive(Clone, Copy)]
enum Rival {
    BestPeer,
    Limit,
    TunedRslock,
}

impl Rival {
    fn includes(self, contender: Contender) -> bool {
        match self {
            Self::BestPeer => contender.lock.is_peer(),
            Self::Limit => contender.lock == Lock::Limit,
            Self::TunedRslock => contender.lock == Lock::Rslock && contender.setting.is_some(),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::BestPeer => "the best peer's",
            Self::Limit => "the limit's",
            Self::TunedRslock => "tuned rslock's",
        }
    }
}

fn targets(workload: Workload) -> Vec<(Bound, Rival)> {
    use {Bound::*, Rival::*};
    let ahead = [
        (ThroughputAtLeast(1.0), BestPeer),
        (P99AtMost(1.0), BestPeer),
    ];
    match workload {
        Workload::Single => vec![(ThroughputAtLeast(0.95), BestPeer)],
        Workload::Spread => vec![(ThroughputAtLeast(1.5), BestPeer)],
        Workload::Crowd => [
            [(ThroughputAtLeast(0.85), Limit), (P99AtMost(2.5), Limit)],
            ahead,
        ]
        .concat(),
        Workload::Fleet => [&ahead[..], &[(P99AtMost(0.25), TunedRslock)]].concat(),
        Workload::CrowdDelayed | Workload::FleetDelayed => ahead.into(),
    }
}

pub fn print(fields: &[Field]) {
    table::begin("Targets", "workload | target | against | reached | verdict");
    for Field { workload, entries } in fields {
        let Some(ours) = entries.iter().find(|e| e.contender.lock == Lock::Distlock) else {
            continue;
        };
        let title = workload.title();
        if *workload == Workload::Single {
            let trips = ours.median(|s| s.round_trips);
            // The server's counters are read a moment away from the window's edges.
            let verdict = verdict(trips < 2.05);
            println!(
                "| {title} | two round trips | | {} | {verdict} |",
                number(trips)
            );
        }
        for (bound, rival) in targets(*workload) {
            println!("| {title} | {} |", judge(bound, rival, ours, entries));
        }
    }
}

fn judge(bound: Bound, rival: Rival, ours: &Entry, entries: &[Entry]) -> String {
    let figure = |entry: &Entry| match bound {
        Bound::ThroughputAtLeast(_) => entry.median(|s| s.throughput),
        Bound::P99AtMost(_) => entry.median(|s| s.p99_ms),
    };
    let rivals = entries
        .iter()
        .filter(|e| e.ran() && rival.includes(e.contender));
    let order = |a: &&Entry, b: &&Entry| figure(a).total_cmp(&figure(b));
    let (target, best) = match bound {
        Bound::ThroughputAtLeast(n) => (format!("throughput ≥ {n}×"), rivals.max_by(order)),
        Bound::P99AtMost(n) => (format!("p99 wait ≤ {n}×"), rivals.min_by(order)),
    };
    let Some(best) = best else {
        return format!("{target} {} | | | not run", rival.name());
    };
    let ratio = figure(ours) / figure(best);
    let met = match bound {
        Bound::ThroughputAtLeast(n) => ratio >= n,
        Bound::P99AtMost(n) => ratio <= n,
    };
    let against = best.contender.label();
    format!(
        "{target} {} | {against} | {ratio:.2}× | {}",
        rival.name(),
        verdict(met)
    )
}
