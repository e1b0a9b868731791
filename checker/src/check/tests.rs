//! Tests each rule on the smallest history that breaks it, and on a similar one that does not.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Rule, Violation, exclusion, fencing, progress};
use crate::fault::{Fault, FaultRecord};
use crate::history::{Event, History, KeyLoss};
use crate::register::Counter;
use crate::workload::Kind::{self, Contended, MinHold, MultiKey, Permit, Reader, Writer};

const KEY: &str = "key";

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Builds a history from each lease's kind, start and end in milliseconds. Each lease belongs to
/// its own process and is never released. The events pass through the journal's text format.
fn leases(spans: &[(Kind, u64, u64)]) -> History {
    let mut history = History::default();
    for (process, &(kind, from, until)) in spans.iter().enumerate() {
        let other = (kind == MultiKey).then(|| "another".to_owned());
        let keys = other.into_iter().chain([KEY.to_owned()]).collect();
        let granted = Event::Granted {
            lease: 0,
            kind,
            call: crate::Call::Guard,
            requested: ms(from),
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

fn rules_broken(spans: &[(Kind, u64, u64)]) -> Vec<Rule> {
    rules(exclusion::check(&leases(spans), &[], &[]).violations)
}

#[test]
fn exclusive_leases_may_follow_each_other_but_not_overlap() {
    assert_eq!(rules_broken(&[(Contended, 11, 20), (Contended, 0, 10)]), []);
    assert_eq!(
        rules_broken(&[(Contended, 9, 20), (Contended, 0, 10)]),
        [Rule::Exclusion]
    );
    assert_eq!(
        rules_broken(&[(Contended, 0, 50), (Contended, 5, 5), (Contended, 20, 21)]),
        [Rule::Exclusion; 2]
    );
}

#[test]
fn every_key_of_a_lease_counts() {
    assert_eq!(
        rules_broken(&[(MultiKey, 0, 10), (Contended, 5, 6)]),
        [Rule::Exclusion]
    );
}

#[test]
fn readers_may_overlap_each_other_but_no_writer() {
    assert_eq!(rules_broken(&[(Reader, 0, 10), (Reader, 5, 15)]), []);
    assert_eq!(
        rules_broken(&[(Reader, 0, 10), (Writer, 5, 15)]),
        [Rule::Exclusion]
    );
    assert_eq!(
        rules_broken(&[(Writer, 0, 10), (Reader, 5, 15)]),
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
    assert_eq!(rules_broken(&holders[..3]), []);
    assert_eq!(rules_broken(&holders), [Rule::Permits]);
}

#[test]
fn a_grant_during_min_hold_is_caught() {
    assert_eq!(rules_broken(&[(MinHold, 0, 1), (MinHold, 301, 302)]), []);
    assert_eq!(
        rules_broken(&[(MinHold, 0, 1), (MinHold, 299, 300)]),
        [Rule::MinHold]
    );
}

/// Process 0 lost the key at some time from 1,000 to 1,100 ms.
fn loss() -> KeyLoss {
    KeyLoss {
        key: Some(KEY.to_owned()),
        holder: Some(0),
        ..KeyLoss::between(Fault::RestartEmpty, ms(1000), ms(1100))
    }
}

/// The same loss, where the store does not show who held the key.
fn loss_of_any_holder() -> KeyLoss {
    KeyLoss {
        holder: None,
        ..loss()
    }
}

/// Returns the number of excused overlaps, and the rules that the other overlaps break.
fn check_with_loss(history: History, loss: KeyLoss) -> (usize, Vec<Rule>) {
    let overlaps = exclusion::check(&history, &[loss], &[]);
    (overlaps.excused.len(), rules(overlaps.violations))
}

fn is_excused(history: History, loss: KeyLoss) -> bool {
    let (excused, broken) = check_with_loss(history, loss);
    assert_eq!(excused + broken.len(), 1, "there is one overlap");
    excused == 1
}

#[test]
fn an_overlap_is_excused_only_if_that_holder_lost_that_key() {
    let history = || leases(&[(Contended, 900, 1500), (Contended, 1200, 1201)]);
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
    let record = FaultRecord {
        fault: Fault::RestartEmpty,
        victim: None,
        began: ms(1000),
        ended: ms(1100),
        recovery: Ok(ms(0)),
    };
    let overlaps = exclusion::check(
        &leases(&[(Contended, 900, 1500), (Contended, 1050, 1051)]),
        &[],
        &[record],
    );
    assert_eq!(rules(overlaps.violations), [Rule::Exclusion]);
}

#[test]
fn a_loss_excuses_nothing_before_it_or_more_than_a_ttl_after_it() {
    let second_at = |from| {
        is_excused(
            leases(&[(Contended, 0, 5000), (Contended, from, from)]),
            loss(),
        )
    };
    assert_eq!(
        [999, 1000, 2100, 2101].map(second_at),
        [false, true, true, false]
    );
}

#[test]
fn two_leases_that_began_after_the_loss_are_never_excused() {
    for loss in [loss(), loss_of_any_holder()] {
        assert!(!is_excused(
            leases(&[(Contended, 1110, 1500), (Contended, 1200, 1201)]),
            loss
        ));
    }
    // The lost lease is still there, and explains only its own overlaps.
    let three = leases(&[
        (Contended, 900, 1500),
        (Contended, 1110, 1500),
        (Contended, 1200, 1201),
    ]);
    assert_eq!(
        check_with_loss(three, loss_of_any_holder()),
        (1, vec![Rule::Exclusion])
    );
}

#[test]
fn a_lease_that_was_still_waiting_at_the_loss_is_not_excused() {
    let requested_before = |kind, from| {
        let mut history = leases(&[(kind, from, 1600), (Contended, 1500, 1501)]);
        history.leases[0].requested = ms(500);
        is_excused(history, loss())
    };
    assert!(!requested_before(Contended, 1400));
    // The grant may have been on its way, or the key may have been the first of several.
    assert!(requested_before(Contended, 1150));
    assert!(requested_before(MultiKey, 1400));
}

#[test]
fn a_grant_may_arrive_later_on_an_overloaded_machine_but_not_after_a_ttl() {
    let is_excused_at = |from, slowdown| {
        let mut history = leases(&[(Contended, from, 2500), (Contended, 1500, 2400)]);
        history.leases[0].requested = ms(500);
        is_excused(history, KeyLoss { slowdown, ..loss() })
    };
    assert!(!is_excused_at(1400, 1.0));
    assert!(is_excused_at(1400, 2.0));
    assert!(!is_excused_at(2101, 100.0));
}

#[test]
fn a_lease_of_several_keys_may_have_lost_one_before_it_began() {
    let mut history = leases(&[(MultiKey, 1400, 1401), (Contended, 1200, 1500)]);
    history.leases[0].requested = ms(500);
    assert!(is_excused(history, loss()));
}

#[test]
fn a_lost_holder_makes_room_for_one_permit_and_no_more() {
    let holders = [900, 901, 902, 1200, 1201].map(|from| (Permit, from, 1500));
    assert_eq!(
        check_with_loss(leases(&holders), loss()),
        (1, vec![Rule::Permits])
    );
}

#[test]
fn a_lost_reader_does_not_excuse_a_writer_beside_another() {
    let history = leases(&[
        (Reader, 900, 1500),
        (Reader, 901, 1500),
        (Writer, 1200, 1201),
    ]);
    assert_eq!(check_with_loss(history, loss()), (0, vec![Rule::Exclusion]));
}

#[test]
fn a_loss_excuses_a_min_hold_that_it_cut_short() {
    assert!(is_excused(
        leases(&[(MinHold, 950, 951), (MinHold, 1200, 1201)]),
        loss()
    ));
}

#[test]
fn only_new_grants_of_its_own_count_as_progress_of_a_process() {
    let history = leases(&[(Contended, 10, 30), (Contended, 40, 41)]);
    let acquired_each =
        |process| progress::acquired_each(&history, process, &[KEY.to_owned()], ms(20)).is_ok();
    assert_eq!([0, 1].map(acquired_each), [false, true]);
}

#[test]
fn a_fencing_number_must_exceed_those_received_before_it_was_requested() {
    let rules_broken = |fences: &[(u64, u64, u64)]| {
        let mut history = History::default();
        for &(requested, replied, number) in fences {
            let (key, requested, replied) = (KEY.to_owned(), ms(requested), ms(replied));
            history.add(
                0,
                Event::Fenced {
                    key,
                    requested,
                    replied,
                    number,
                },
            );
        }
        rules(fencing::check_order(&history))
    };
    assert_eq!(rules_broken(&[(0, 1, 7), (2, 3, 8)]), []);
    assert_eq!(rules_broken(&[(0, 5, 8), (2, 3, 7)]), []);
    assert_eq!(rules_broken(&[(0, 1, 7), (2, 3, 7)]), [Rule::FenceOrder]);
    assert_eq!(
        rules_broken(&[(0, 2, 9), (1, 3, 7), (4, 5, 8)]),
        [Rule::FenceOrder]
    );
}

#[test]
fn a_lost_update_shows_in_the_register_or_in_the_history() {
    let rules_broken = |values: &[u64], value, accepted| {
        let mut history = History::default();
        history.writes.insert(KEY.to_owned(), values.to_vec());
        let register = BTreeMap::from([(KEY.to_owned(), Counter { value, accepted })]);
        rules(fencing::check_updates(&history, &register))
    };
    // The third writer was killed before it could record its write.
    assert_eq!(rules_broken(&[1, 2], 3, 3), []);
    assert_eq!(rules_broken(&[1, 2], 2, 3), [Rule::NoLostUpdate]);
    assert_eq!(rules_broken(&[1, 1], 2, 2), [Rule::NoLostUpdate]);
    assert_eq!(rules_broken(&[1, 2], 1, 1), [Rule::NoLostUpdate]);
}

#[test]
fn work_has_resumed_only_once_every_process_and_key_has() {
    let history = leases(&[(Contended, 10, 11), (Contended, 20, 30)]);
    let keys = [KEY.to_owned(), "idle".to_owned()];
    assert!(progress::resumed(&history, &[0, 1], &keys[..1], ms(5)).is_ok());
    assert!(progress::resumed(&history, &[0, 1], &keys[..1], ms(15)).is_err());
    assert!(progress::resumed(&history, &[0, 1], &keys, ms(5)).is_err());
}
