//! The figures of a round, and the table that prints them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::check::Violation;
use crate::fault::Fault;
use crate::round::Outcome;
use crate::store::Form;
use crate::workload::Kind;

const VIOLATIONS_SHOWN: usize = 5;

#[derive(Debug)]
pub struct Report {
    pub form: Form,
    /// For each kind that the store supports.
    pub acquisitions: BTreeMap<Kind, usize>,
    pub most_at_once: BTreeMap<Kind, usize>,
    pub faults: Vec<Fault>,
    /// Faults that began while a worker they touched held a lock.
    pub hits: usize,
    pub losses: usize,
    pub writes: usize,
    /// Reads and writes that the register refused for their fencing number.
    pub refusals: usize,
    pub excused_overlaps: usize,
    /// The faults that they came under.
    pub excusing: BTreeSet<Fault>,
    pub slowest_recovery: Duration,
    pub violations: Vec<Violation>,
    pub journals: Option<PathBuf>,
}

impl From<Outcome> for Report {
    fn from(outcome: Outcome) -> Self {
        let Outcome {
            history,
            episodes,
            overlaps,
            ..
        } = outcome;
        let leases = || history.leases.iter();
        let count = |&kind: &Kind| (kind, leases().filter(|lease| lease.kind == kind).count());
        let recoveries = episodes.iter().filter_map(|e| e.recovery.clone().ok());
        Self {
            form: outcome.form,
            acquisitions: outcome.kinds.iter().map(count).collect(),
            most_at_once: overlaps.most_at_once,
            faults: episodes.iter().map(|episode| episode.fault).collect(),
            hits: episodes
                .iter()
                .filter(|e| leases().any(|lease| e.hit(lease)))
                .count(),
            losses: history.losses,
            writes: history.writes.values().map(Vec::len).sum(),
            refusals: history.refusals,
            excused_overlaps: overlaps.excused.len(),
            excusing: overlaps.excused.into_iter().collect(),
            slowest_recovery: recoveries.max().unwrap_or_default(),
            violations: outcome.violations,
            journals: outcome.journals,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{}: {} violations in {:?}",
            self.form,
            self.violations.len(),
            self.acquisitions
        )?;
        if !self.excusing.is_empty() {
            writeln!(f, "  overlaps were excused under {:?}", self.excusing)?;
        }
        for Violation { rule, detail } in self.violations.iter().take(VIOLATIONS_SHOWN) {
            writeln!(f, "  {rule:?}: {detail}")?;
        }
        let mut journals = self.journals.iter();
        journals.try_for_each(|path| writeln!(f, "  the history is in {}", path.display()))
    }
}

/// A Markdown table with a row for each form, and one for all.
pub fn summary(reports: &[Report]) -> String {
    let mut table = "| form | acquisitions | faults | on a held lock | leases lost | writes \
                     | refused by fencing | excused overlaps | slowest recovery | violations |\n"
        .to_owned();
    table += &format!("{}|\n", "| --- ".repeat(10));
    for report in reports {
        table += &row(&report.form.to_string(), std::slice::from_ref(report));
    }
    table + &row("all", reports)
}

fn row(name: &str, reports: &[Report]) -> String {
    let sum = |figure: fn(&Report) -> usize| reports.iter().map(figure).sum::<usize>();
    let slowest = reports.iter().map(|report| report.slowest_recovery).max();
    format!(
        "| {name} | {} | {} | {} | {} | {} | {} | {} | {:.1} s | {} |\n",
        sum(|r| r.acquisitions.values().sum()),
        sum(|r| r.faults.len()),
        sum(|r| r.hits),
        sum(|r| r.losses),
        sum(|r| r.writes),
        sum(|r| r.refusals),
        sum(|r| r.excused_overlaps),
        slowest.unwrap_or_default().as_secs_f64(),
        sum(|r| r.violations.len()),
    )
}
