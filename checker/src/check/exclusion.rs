//! Finds the leases that overlap when they must not.
//!
//! The leases of each key are visited in the order of their start, beside a list of the earlier
//! ones that are still valid. If the new lease conflicts with that list, the leases that the store
//! is shown to have lost are set aside. If the conflict remains it is a violation, and otherwise it
//! is excused.

use std::collections::BTreeMap;

use super::{Rule, Violation};
use crate::clock::Time;
use crate::fault::{Fault, FaultRecord};
use crate::history::{History, KeyLoss, Lease};
use crate::workload::{Kind, PERMITS};

#[derive(Default)]
pub struct Overlaps {
    pub violations: Vec<Violation>,
    /// The fault behind each excused overlap.
    pub excused: Vec<Fault>,
    /// The most holders that one key had at once without a conflict, by the kind of the newest.
    pub max_holders: BTreeMap<Kind, usize>,
}

pub fn check(history: &History, key_losses: &[KeyLoss], faults: &[FaultRecord]) -> Overlaps {
    let mut by_key = BTreeMap::<&str, Vec<&Lease>>::new();
    for lease in &history.leases {
        for key in &lease.keys {
            by_key.entry(key).or_default().push(lease);
        }
    }

    let mut overlaps = Overlaps::default();
    for (key, mut leases) in by_key {
        leases.sort_by_key(|lease| lease.from);
        let mut holders = Vec::<&Lease>::new();
        for lease in leases {
            holders.retain(|earlier| reserved_until(earlier) > lease.from);
            let at = lease.from;
            let loss_of = |lease: &Lease| {
                let mut losses = key_losses.iter();
                losses.find(|loss| loss.explains(key, lease, at))
            };
            if conflict(&holders, lease).is_none() {
                let most = overlaps.max_holders.entry(lease.kind).or_default();
                *most = (holders.len() + 1).max(*most);
            } else {
                // The lost lease may be the new one, if it was waiting for another of its keys.
                let mut not_lost = holders.clone();
                not_lost.retain(|earlier| loss_of(earlier).or(loss_of(lease)).is_none());
                if let Some(rule) = conflict(&not_lost, lease) {
                    let last = faults.iter().rfind(|e| e.began <= at);
                    let detail =
                        format!("{key}: {lease:?} overlapped {not_lost:?}, after {last:?}");
                    overlaps.violations.push(rule.violation(detail));
                } else {
                    let loss = holders.iter().copied().chain([lease]).find_map(loss_of);
                    overlaps.excused.extend(loss.map(|loss| loss.fault));
                }
            }
            holders.push(lease);
        }
    }
    overlaps
}

/// The time until which the lease keeps others out. `min_hold` is counted from the request, because
/// the store cannot have granted the lock any earlier.
fn reserved_until(lease: &Lease) -> Time {
    lease.until.max(lease.requested + lease.kind.min_hold())
}

/// Returns the rule that is broken if `new` is granted while `holders` have the key.
fn conflict(holders: &[&Lease], new: &Lease) -> Option<Rule> {
    let conflicts = |other: &&&Lease| new.kind.is_exclusive() || other.kind != new.kind;
    match holders
        .iter()
        .filter(conflicts)
        .map(|other| other.until)
        .max()
    {
        Some(until) if until > new.from => Some(Rule::Exclusion),
        Some(_) => Some(Rule::MinHold),
        None => (new.kind == Kind::Permit && holders.len() >= PERMITS).then_some(Rule::Permits),
    }
}
