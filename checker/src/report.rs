//! The results of a round, and the table that prints them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::check::Violation;
use crate::check::exclusion::Overlaps;
use crate::fault::{Fault, FaultRecord};
use crate::round::Round;
use crate::store::Deployment;
use crate::worker_pool::Variant;
use crate::workload::{Call, Kind};

const VIOLATIONS_SHOWN: usize = 5;

/// The results of one round.
#[derive(Debug)]
pub struct Report {
    pub deployment: Deployment,
    /// The number of grants. It has an entry for each kind of lock that the workers used.
    pub acquisitions: BTreeMap<Kind, usize>,
    /// The number of grants again. It has an entry for each variant that a worker ran.
    pub by_variant: BTreeMap<Variant, usize>,
    /// The variant of each process, by the number that a violation names it with.
    pub variants: Vec<Variant>,
    /// The calls that have acquired a lock.
    pub calls: BTreeSet<Call>,
    /// The most holders that one key legitimately had at once.
    pub max_holders: BTreeMap<Kind, usize>,
    /// The number of faults that were injected.
    pub faults: usize,
    /// How many of them began while an affected worker held a lock.
    pub faults_on_held_lock: usize,
    /// The planned faults that were never injected, because the round ended first.
    pub skipped_faults: Vec<Fault>,
    /// The number of leases whose holder saw that it had lost them.
    pub lost_leases: usize,
    /// The number of writes that the register accepted.
    pub writes: usize,
    /// The number of reads and writes that the register rejected for a stale fencing number.
    pub rejections: usize,
    pub excused_overlaps: usize,
    /// The faults that caused the excused overlaps.
    pub excusing_faults: BTreeSet<Fault>,
    pub slowest_recovery: Duration,
    pub violations: Vec<Violation>,
    /// The directory of the journals. It is kept only if a rule was broken unexpectedly.
    pub journals: Option<PathBuf>,
}

impl Report {
    pub(crate) fn new(
        deployment: Deployment,
        round: &Round,
        overlaps: Overlaps,
        violations: Vec<Violation>,
    ) -> Self {
        let history = round.history();
        let (leases, faults) = (|| history.leases.iter(), || round.faults.iter());
        let count = |&kind: &Kind| (kind, leases().filter(|lease| lease.kind == kind).count());
        let variants = round.variants();
        let mut by_variant = BTreeMap::from_iter(variants.iter().map(|&variant| (variant, 0)));
        for lease in leases() {
            *by_variant.entry(variants[lease.process]).or_default() += 1;
        }
        let is_on_held_lock =
            |fault: &&FaultRecord| leases().any(|lease| fault.began_during(lease));
        let recoveries = faults().filter_map(|fault| fault.recovery.clone().ok());
        let mut skipped_faults = round.planned_faults.clone();
        skipped_faults.retain(|&planned| faults().all(|record| record.fault != planned));
        Self {
            deployment,
            acquisitions: round.kinds.iter().map(count).collect(),
            by_variant,
            variants: variants.to_vec(),
            calls: leases().map(|lease| lease.call).collect(),
            max_holders: overlaps.max_holders,
            faults: round.faults.len(),
            faults_on_held_lock: faults().filter(is_on_held_lock).count(),
            skipped_faults,
            lost_leases: history.lost_leases,
            writes: history.writes.values().map(Vec::len).sum(),
            rejections: history.rejections,
            excused_overlaps: overlaps.excused.len(),
            excusing_faults: overlaps.excused.into_iter().collect(),
            slowest_recovery: recoveries.max().unwrap_or_default(),
            violations,
            journals: None,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{}: {} violations in {:?}",
            self.deployment,
            self.violations.len(),
            self.acquisitions
        )?;
        if !self.excusing_faults.is_empty() {
            writeln!(
                f,
                "  overlaps were excused under {:?}",
                self.excusing_faults
            )?;
        }
        for Violation { rule, detail } in self.violations.iter().take(VIOLATIONS_SHOWN) {
            writeln!(f, "  {rule:?}: {detail}")?;
        }
        if !self.violations.is_empty() {
            for variant in self.by_variant.keys() {
                let all = self.variants.iter().enumerate();
                let ids = Vec::from_iter(all.filter(|(_, it)| *it == variant).map(|(id, _)| id));
                writeln!(f, "  {variant:?} processes: {ids:?}")?;
            }
        }
        let mut journals = self.journals.iter();
        journals.try_for_each(|path| writeln!(f, "  the history is in {}", path.display()))
    }
}

/// Formats a Markdown table with a row for each report and a last row for all of them. The totals
/// follow in words.
pub fn summary(reports: &[Report]) -> String {
    let mut table = "| deployment | acquisitions | faults | on a held lock | leases lost | writes \
                     | rejected by fencing | excused overlaps | slowest recovery | violations |\n"
        .to_owned();
    table += &format!("{}|\n", "| --- ".repeat(10));
    for report in reports {
        table += &row(&report.deployment.to_string(), std::slice::from_ref(report));
    }
    table + &row("all", reports) + &totals(reports)
}

fn totals(reports: &[Report]) -> String {
    let sum = |figure: &dyn Fn(&Report) -> usize| reports.iter().map(figure).sum::<usize>();
    let by = |variant| sum(&|r| r.by_variant.get(&variant).copied().unwrap_or(0));
    format!(
        "\nIn all: {} acquisitions, {} faults and {} violations.\n\
         Of the acquisitions, {} were in bursts, {} with await_release(false), and {} by the first release.\n",
        sum(&|r| r.acquisitions.values().sum()),
        sum(&|r| r.faults),
        sum(&|r| r.violations.len()),
        sum(&|r| r.acquisitions.get(&Kind::Burst).copied().unwrap_or(0)),
        by(Variant::NoAwaitRelease),
        by(Variant::Old),
    )
}

fn row(name: &str, reports: &[Report]) -> String {
    let sum = |figure: fn(&Report) -> usize| reports.iter().map(figure).sum::<usize>();
    let slowest = reports.iter().map(|report| report.slowest_recovery).max();
    format!(
        "| {name} | {} | {} | {} | {} | {} | {} | {} | {:.1} s | {} |\n",
        sum(|r| r.acquisitions.values().sum()),
        sum(|r| r.faults),
        sum(|r| r.faults_on_held_lock),
        sum(|r| r.lost_leases),
        sum(|r| r.writes),
        sum(|r| r.rejections),
        sum(|r| r.excused_overlaps),
        slowest.unwrap_or_default().as_secs_f64(),
        sum(|r| r.violations.len()),
    )
}
