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
    /// For each overlap with a lease that the store is shown to have lost, the fault behind it.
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
            let at = lease.from;
            let loss_of = |lease: &Lease| {
                let mut losses = history.key_losses.iter();
                losses.find(|loss| loss.explains(key, lease, at))
            };
            if conflict(&present, lease).is_none() {
                let most = findings.most_at_once.entry(lease.kind).or_default();
                *most = (present.len() + 1).max(*most);
            } else {
                // The lost one may be the later, if it had to wait for another of its keys.
                let mut known = present.clone();
                known.retain(|earlier| loss_of(earlier).or(loss_of(lease)).is_none());
                if let Some(rule) = conflict(&known, lease) {
                    let last = episodes.iter().rfind(|e| e.began <= at);
                    let detail = format!("{key}: {lease:?} came beside {known:?}, after {last:?}");
                    findings.violations.push(rule.broken(detail));
                } else {
                    let loss = present.iter().copied().chain([lease]).find_map(loss_of);
                    findings.excused.extend(loss.map(|loss| loss.fault));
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
