//! Who held each key at the same time.

use std::collections::BTreeMap;

use super::{Rule, Violation};
use crate::clock::Time;
use crate::fault::{Episode, Fault};
use crate::history::{History, Lease};
use crate::workload::{Kind, PERMITS};

#[derive(Default)]
pub struct Findings {
    pub violations: Vec<Violation>,
    /// For each overlap that the docs allow, the fault that it came under.
    pub excused: Vec<Fault>,
    /// The most holders that one key had at once, by the kind of the last to come.
    pub most_at_once: BTreeMap<Kind, usize>,
}

pub fn check(history: &History, episodes: &[Episode]) -> Findings {
    let mut by_key = BTreeMap::<&str, Vec<&Lease>>::new();
    for lease in &history.leases {
        for key in &lease.keys {
            by_key.entry(key).or_default().push(lease);
        }
    }

    let mut findings = Findings::default();
    for (key, mut leases) in by_key {
        leases.sort_by_key(|lease| lease.from);
        let mut present = Vec::<&Lease>::new();
        for lease in leases {
            present.retain(|earlier| taken_until(earlier) > lease.from);
            let excuse = || episodes.iter().find(|e| e.excuses(lease.from));
            match conflict(&present, lease).map(|rule| (rule, excuse())) {
                None => {
                    let most = findings.most_at_once.entry(lease.kind).or_default();
                    *most = (present.len() + 1).max(*most);
                }
                Some((_, Some(episode))) => findings.excused.push(episode.fault),
                Some((rule, None)) => {
                    let last = episodes.iter().rfind(|e| e.began <= lease.from);
                    let detail =
                        format!("{key}: {lease:?} came beside {present:?}, after {last:?}");
                    findings.violations.push(rule.broken(detail));
                }
            }
            present.push(lease);
        }
    }
    findings
}

/// The store's grant came no sooner than the request, so `min_hold` is counted from that.
fn taken_until(lease: &Lease) -> Time {
    lease.until.max(lease.asked + lease.kind.min_hold())
}

fn conflict(present: &[&Lease], new: &Lease) -> Option<Rule> {
    let clashes = |other: &&&Lease| new.kind.is_exclusive() || other.kind != new.kind;
    match present
        .iter()
        .filter(clashes)
        .map(|other| other.until)
        .max()
    {
        Some(until) if until > new.from => Some(Rule::Exclusion),
        Some(_) => Some(Rule::MinHold),
        None => (new.kind == Kind::Permit && present.len() >= PERMITS).then_some(Rule::Permits),
    }
}
