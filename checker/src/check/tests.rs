//! Each rule, on the smallest history that breaks it and the nearest that does not.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Rule, Violation, exclusion, fencing, progress};
use crate::fault::{Episode, Fault};
use crate::history::{Event, History, KeyLoss};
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

/// Process 0 lost the key at some time from 1,000 to 1,100 ms.
fn loss() -> KeyLoss {
    KeyLoss {
        fault: Fault::RestartEmpty,
        key: Some(KEY.to_owned()),
        holder: Some(0),
        after: ms(1000),
        by: ms(1100),
    }
}

/// The same, where the store does not show whose it was.
fn anyones_loss() -> KeyLoss {
    KeyLoss {
        holder: None,
        ..loss()
    }
}

/// The number of overlaps that are excused, and the rules that the others break.
fn judged(mut history: History, loss: KeyLoss) -> (usize, Vec<Rule>) {
    history.key_losses.push(loss);
    let findings = exclusion::check(&history, &[]);
    (findings.excused.len(), rules(findings.violations))
}

fn is_excused(history: History, loss: KeyLoss) -> bool {
    let (excused, broken) = judged(history, loss);
    assert_eq!(excused + broken.len(), 1, "there is one overlap");
    excused == 1
}

#[test]
fn an_overlap_is_excused_only_if_that_holder_lost_that_key() {
    let history = || leases(&[(Hot, 900, 1500), (Hot, 1200, 1201)]);
    let of_key = |key: Option<&str>| KeyLoss {
        key: key.map(str::to_owned),
        ..loss()
    };
    let of_holder = |holder| KeyLoss { holder, ..loss() };
    assert!(is_excused(history(), loss()));
    assert!(is_excused(history(), of_key(None)));
    assert!(!is_excused(history(), of_key(Some("another"))));
    assert!(is_excused(history(), of_holder(None)));
    assert!(!is_excused(history(), of_holder(Some(1))));
    assert!(!is_excused(history(), of_holder(Some(2))));
}

#[test]
fn a_fault_that_is_not_shown_to_have_lost_a_key_excuses_nothing() {
    let episode = Episode {
        fault: Fault::RestartEmpty,
        victim: None,
        began: ms(1000),
        ended: ms(1100),
        recovery: Ok(ms(0)),
    };
    let findings = exclusion::check(&leases(&[(Hot, 900, 1500), (Hot, 1050, 1051)]), &[episode]);
    assert_eq!(rules(findings.violations), [Rule::Exclusion]);
}

#[test]
fn a_loss_excuses_nothing_before_it_or_more_than_a_ttl_after_it() {
    let second_at = |from| is_excused(leases(&[(Hot, 0, 5000), (Hot, from, from)]), loss());
    assert_eq!(
        [999, 1000, 2100, 2101].map(second_at),
        [false, true, true, false]
    );
}

#[test]
fn two_leases_that_began_after_the_loss_are_never_excused() {
    for loss in [loss(), anyones_loss()] {
        assert!(!is_excused(
            leases(&[(Hot, 1110, 1500), (Hot, 1200, 1201)]),
            loss
        ));
    }
    // The lost lease is still there, and explains only its own overlaps.
    let three = leases(&[(Hot, 900, 1500), (Hot, 1110, 1500), (Hot, 1200, 1201)]);
    assert_eq!(judged(three, anyones_loss()), (1, vec![Rule::Exclusion]));
}

#[test]
fn waiting_through_a_loss_is_not_holding_through_it() {
    let asked_before = |kind, from| {
        let mut history = leases(&[(kind, from, 1600), (Hot, 1500, 1501)]);
        history.leases[0].asked = ms(500);
        is_excused(history, loss())
    };
    assert!(!asked_before(Hot, 1400));
    // The grant may have been on its way, or the key may have been the first of several.
    assert!(asked_before(Hot, 1150));
    assert!(asked_before(Several, 1400));
}

#[test]
fn a_lease_of_several_keys_may_have_lost_one_before_it_began() {
    let mut history = leases(&[(Several, 1400, 1401), (Hot, 1200, 1500)]);
    history.leases[0].asked = ms(500);
    assert!(is_excused(history, loss()));
}

#[test]
fn a_lost_holder_makes_room_for_one_permit_and_no_more() {
    let holders = [900, 901, 902, 1200, 1201].map(|from| (Permit, from, 1500));
    assert_eq!(judged(leases(&holders), loss()), (1, vec![Rule::Permits]));
}

#[test]
fn a_lost_reader_does_not_excuse_a_writer_beside_another() {
    let history = leases(&[
        (Reader, 900, 1500),
        (Reader, 901, 1500),
        (Writer, 1200, 1201),
    ]);
    assert_eq!(judged(history, loss()), (0, vec![Rule::Exclusion]));
}

#[test]
fn a_loss_excuses_a_min_hold_that_it_cut_short() {
    assert!(is_excused(
        leases(&[(Job, 950, 951), (Job, 1200, 1201)]),
        loss()
    ));
}

#[test]
fn a_process_is_served_only_by_new_grants_of_its_own() {
    let history = leases(&[(Hot, 10, 30), (Hot, 40, 41)]);
    let served = |process| progress::served(&history, process, &[KEY.to_owned()], ms(20)).is_ok();
    assert_eq!([0, 1].map(served), [false, true]);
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
