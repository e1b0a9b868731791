//! Each rule, on the smallest history that breaks it and the nearest that does not.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Rule, Violation, exclusion, fencing, progress};
use crate::fault::{Episode, Exclusion, Fault};
use crate::history::{Event, History};
use crate::register::Cell;
use crate::workload::Kind::{self, Hot, Job, Permit, Reader, Several, Writer};

const KEY: &str = "key";

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Each lease has a process of its own, goes through the journal's format, and never ends.
fn leases(spans: &[(Kind, u64, u64)]) -> History {
    let mut history = History::default();
    for (process, &(kind, from, until)) in spans.iter().enumerate() {
        let other = (kind == Several).then(|| "another".to_owned());
        let keys = other.into_iter().chain([KEY.to_owned()]).collect();
        let granted = Event::Granted {
            lease: 0,
            kind,
            asked: ms(from),
            at: ms(from),
            keys,
        };
        for event in [
            granted,
            Event::Held {
                lease: 0,
                at: ms(until),
            },
        ] {
            history.add(process, Event::parse(&event.to_string()).unwrap());
        }
    }
    history
}

fn rules(violations: Vec<Violation>) -> Vec<Rule> {
    violations.iter().map(|violation| violation.rule).collect()
}

fn broken_by(spans: &[(Kind, u64, u64)]) -> Vec<Rule> {
    rules(exclusion::check(&leases(spans), &[]).violations)
}

#[test]
fn exclusive_leases_may_follow_each_other_but_not_overlap() {
    assert_eq!(broken_by(&[(Hot, 11, 20), (Hot, 0, 10)]), []);
    assert_eq!(broken_by(&[(Hot, 9, 20), (Hot, 0, 10)]), [Rule::Exclusion]);
    assert_eq!(
        broken_by(&[(Hot, 0, 50), (Hot, 5, 5), (Hot, 20, 21)]),
        [Rule::Exclusion; 2]
    );
}

#[test]
fn every_key_of_a_lease_counts() {
    assert_eq!(
        broken_by(&[(Several, 0, 10), (Hot, 5, 6)]),
        [Rule::Exclusion]
    );
}

#[test]
fn readers_may_meet_each_other_but_no_writer() {
    assert_eq!(broken_by(&[(Reader, 0, 10), (Reader, 5, 15)]), []);
    assert_eq!(
        broken_by(&[(Reader, 0, 10), (Writer, 5, 15)]),
        [Rule::Exclusion]
    );
    assert_eq!(
        broken_by(&[(Writer, 0, 10), (Reader, 5, 15)]),
        [Rule::Exclusion]
    );
}

#[test]
fn one_holder_more_than_the_permits_is_caught() {
    let holders = [
        (Permit, 0, 9),
        (Permit, 1, 9),
        (Permit, 2, 9),
        (Permit, 3, 9),
    ];
    assert_eq!(broken_by(&holders[..3]), []);
    assert_eq!(broken_by(&holders), [Rule::Permits]);
}

#[test]
fn a_grant_during_min_hold_is_caught() {
    assert_eq!(broken_by(&[(Job, 0, 1), (Job, 301, 302)]), []);
    assert_eq!(broken_by(&[(Job, 0, 1), (Job, 299, 300)]), [Rule::MinHold]);
}

#[test]
fn an_overlap_is_excused_only_near_a_fault_without_the_promise() {
    let excused = |exclusion, from| {
        let episode = Episode {
            fault: Fault::RestartEmpty,
            victim: None,
            began: ms(100),
            ended: ms(200),
            exclusion,
            recovery: Ok(ms(0)),
        };
        let findings = exclusion::check(&leases(&[(Hot, 0, 5000), (Hot, from, from)]), &[episode]);
        assert_eq!(findings.excused.len() + findings.violations.len(), 1);
        findings.excused.len() == 1
    };
    assert!(excused(Exclusion::NotPromised, 150));
    assert!(!excused(Exclusion::Promised, 150));
    assert!(!excused(Exclusion::NotPromised, 99));
    assert!(!excused(Exclusion::NotPromised, 1201));
}

#[test]
fn a_fencing_number_must_top_those_answered_before_it_was_asked_for() {
    let broken_by = |fences: &[(u64, u64, u64)]| {
        let mut history = History::default();
        for &(asked, answered, number) in fences {
            let (key, asked, answered) = (KEY.to_owned(), ms(asked), ms(answered));
            history.add(
                0,
                Event::Fenced {
                    key,
                    asked,
                    answered,
                    number,
                },
            );
        }
        rules(fencing::check_order(&history))
    };
    assert_eq!(broken_by(&[(0, 1, 7), (2, 3, 8)]), []);
    assert_eq!(broken_by(&[(0, 5, 8), (2, 3, 7)]), []);
    assert_eq!(broken_by(&[(0, 1, 7), (2, 3, 7)]), [Rule::FenceOrder]);
    assert_eq!(
        broken_by(&[(0, 2, 9), (1, 3, 7), (4, 5, 8)]),
        [Rule::FenceOrder]
    );
}

#[test]
fn a_lost_update_shows_in_the_register_or_in_the_history() {
    let broken_by = |values: &[u64], value, accepted| {
        let mut history = History::default();
        history.writes.insert(KEY.to_owned(), values.to_vec());
        let register = BTreeMap::from([(KEY.to_owned(), Cell { value, accepted })]);
        rules(fencing::check_updates(&history, &register))
    };
    // The third writer was killed before it could record its write.
    assert_eq!(broken_by(&[1, 2], 3, 3), []);
    assert_eq!(broken_by(&[1, 2], 2, 3), [Rule::NoLostUpdate]);
    assert_eq!(broken_by(&[1, 1], 2, 2), [Rule::NoLostUpdate]);
    assert_eq!(broken_by(&[1, 2], 1, 1), [Rule::NoLostUpdate]);
}

#[test]
fn work_has_resumed_only_once_every_process_and_key_has() {
    let history = leases(&[(Hot, 10, 11), (Hot, 20, 30)]);
    let keys = [KEY.to_owned(), "idle".to_owned()];
    assert!(progress::resumed(&history, &[0, 1], &keys[..1], ms(5)).is_ok());
    assert!(progress::resumed(&history, &[0, 1], &keys[..1], ms(15)).is_err());
    assert!(progress::resumed(&history, &[0, 1], &keys, ms(5)).is_err());
}
