//! Checks the fencing numbers and the register. No fault excuses a violation of these rules.

use std::collections::{BTreeMap, HashSet};

use super::{Rule, Violation};
use crate::history::{Fence, History};
use crate::register::Counter;

/// Checks that each number is higher than all those received before it was requested. That implies
/// that later holders get higher numbers, and it can be checked even where leases overlapped.
pub fn check_order(history: &History) -> Vec<Violation> {
    let mut violations = Vec::new();
    for (key, fences) in &history.fences {
        let (mut by_request, mut by_reply) = (fences.clone(), fences.clone());
        by_request.sort_by_key(|fence| fence.requested);
        by_reply.sort_by_key(|fence| fence.replied);
        let mut replies = by_reply.into_iter().peekable();
        let mut highest: Option<Fence> = None;
        for fence in by_request {
            while let Some(earlier) = replies.next_if(|other| other.replied < fence.requested) {
                highest = highest
                    .filter(|top| top.number > earlier.number)
                    .or(Some(earlier));
            }
            if let Some(top) = highest.filter(|top| top.number >= fence.number) {
                violations
                    .push(Rule::FenceOrder.violation(format!("{key}: {fence:?} after {top:?}")));
            }
        }
    }
    violations
}

/// Checks that each accepted write added one to its counter, and that the counter's final value
/// includes every write that a worker recorded.
pub fn check_updates(history: &History, register: &BTreeMap<String, Counter>) -> Vec<Violation> {
    let mut details = Vec::new();
    for (key, counter) in register
        .iter()
        .filter(|(_, counter)| counter.value != counter.accepted)
    {
        details.push(format!(
            "{key}: {} writes were accepted, and it is {}",
            counter.accepted, counter.value
        ));
    }
    for (key, values) in &history.writes {
        let last = register.get(key).map_or(0, |counter| counter.value);
        let mut seen = HashSet::new();
        for value in values
            .iter()
            .filter(|&&value| value > last || !seen.insert(value))
        {
            details.push(format!(
                "{key}: a write of {value} was overwritten; it is {last}"
            ));
        }
    }
    details
        .into_iter()
        .map(|detail| Rule::NoLostUpdate.violation(detail))
        .collect()
}
