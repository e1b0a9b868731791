//! Fencing numbers and the register. No fault excuses anything here.

use std::collections::{BTreeMap, HashSet};

use super::{Rule, Violation};
use crate::history::{Fence, History};
use crate::register::Cell;

/// Each number is above all that were answered before it was asked for. That covers the order of
/// holding, and still means something where leases overlapped.
pub fn check_order(history: &History) -> Vec<Violation> {
    let mut violations = Vec::new();
    for (key, fences) in &history.fences {
        let (mut by_ask, mut by_answer) = (fences.clone(), fences.clone());
        by_ask.sort_by_key(|fence| fence.asked);
        by_answer.sort_by_key(|fence| fence.answered);
        let mut answers = by_answer.into_iter().peekable();
        let mut highest: Option<Fence> = None;
        for fence in by_ask {
            while let Some(earlier) = answers.next_if(|other| other.answered < fence.asked) {
                highest = highest
                    .filter(|top| top.number > earlier.number)
                    .or(Some(earlier));
            }
            if let Some(top) = highest.filter(|top| top.number >= fence.number) {
                violations.push(Rule::FenceOrder.broken(format!("{key}: {fence:?} after {top:?}")));
            }
        }
    }
    violations
}

/// Each accepted write added one, and each that a worker was told of is in the final value.
pub fn check_updates(history: &History, register: &BTreeMap<String, Cell>) -> Vec<Violation> {
    let mut details = Vec::new();
    for (key, cell) in register
        .iter()
        .filter(|(_, cell)| cell.value != cell.accepted)
    {
        details.push(format!(
            "{key}: {} writes were accepted, and it is {}",
            cell.accepted, cell.value
        ));
    }
    for (key, values) in &history.writes {
        let last = register.get(key).map_or(0, |cell| cell.value);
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
        .map(|detail| Rule::NoLostUpdate.broken(detail))
        .collect()
}
