//! A short seeded round on each form, and proof that the checker can fail.

use std::time::Duration;

use distlock_checker::{Fault, Flaw, Form, Kind, Plan, Report, Rule, summary};

/// One pass shows a flaw most of the time, so this many in a row do not miss it by chance.
const ATTEMPTS: u64 = 8;

fn plan(form: Form) -> Plan {
    Plan {
        program: env!("CARGO_BIN_EXE_distlock-checker").into(),
        form,
        seed: 1,
        passes: 1,
        time_limit: Duration::from_secs(600),
        // Light, since the rounds share the machine.
        pause: Duration::from_millis(700),
        crowd: 0,
        only: Vec::new(),
        flaw: None,
        strict: false,
    }
}

fn run(plan: &Plan) -> Report {
    let report = Report::from(plan.run().expect("the round runs to its end"));
    println!("{report}{}", summary(std::slice::from_ref(&report)));
    report
}

/// Every fault of the form, once. `kinds` are those that it must support beyond plain ones.
fn assert_keeps_the_rules(form: Form, kinds: &[Kind]) {
    let report = run(&plan(form));
    assert!(report.violations.is_empty(), "{report}");
    for kind in [Kind::Hot, Kind::Long, Kind::Several].iter().chain(kinds) {
        assert!(
            report.acquisitions.get(kind) > Some(&0),
            "no {kind:?} lock was taken"
        );
    }
    for kind in kinds.iter().filter(|&&kind| kind != Kind::Job) {
        assert!(
            report.most_at_once[kind] > 1,
            "no two {kind:?} locks were held at once"
        );
    }
    assert!(
        report.hits * 3 > report.faults.len(),
        "too few faults met a held lock"
    );
    assert!(report.writes > 0, "the register was never written");
}

fn assert_overlap_is_caught(plan: Plan) {
    let is_caught = (1..=ATTEMPTS).any(|seed| {
        let report = run(&Plan {
            seed,
            ..plan.clone()
        });
        let breaks = |rule| report.violations.iter().any(|v| v.rule == rule);
        // Fencing keeps the register whole even so.
        assert!(!breaks(Rule::NoLostUpdate), "{report}");
        // A round may show the flaw on permits alone.
        breaks(Rule::Exclusion)
    });
    assert!(is_caught, "the flaw went unseen");
}

const ALL: [Kind; 3] = [Kind::Reader, Kind::Permit, Kind::Job];

#[test]
fn one_server_keeps_the_rules() {
    assert_keeps_the_rules(Form::Single, &ALL);
}

#[test]
fn one_server_without_scripts_keeps_the_rules() {
    assert_keeps_the_rules(Form::ScriptsOff, &[Kind::Job]);
}

#[test]
fn a_quorum_keeps_the_rules() {
    assert_keeps_the_rules(Form::Redlock, &[Kind::Reader, Kind::Job]);
}

#[test]
fn sentinel_keeps_the_rules() {
    assert_keeps_the_rules(Form::Sentinel, &ALL);
}

#[test]
fn sentinel_with_replicas_keeps_exclusion_through_failovers() {
    assert_keeps_the_rules(Form::SentinelReplicas, &ALL);
}

#[test]
fn a_cluster_keeps_the_rules() {
    assert_keeps_the_rules(Form::Cluster, &ALL);
}

#[test]
fn a_cluster_with_replicas_keeps_exclusion_through_failovers() {
    assert_keeps_the_rules(Form::ClusterReplicas, &ALL);
}

#[test]
fn redissons_layout_keeps_the_rules() {
    assert_keeps_the_rules(Form::Redisson, &[Kind::Job]);
}

#[test]
fn mysql_keeps_the_rules() {
    assert_keeps_the_rules(Form::Mysql, &[]);
}

#[test]
fn postgres_keeps_the_rules() {
    assert_keeps_the_rules(Form::Postgres, &[Kind::Reader]);
}

#[test]
fn zookeeper_keeps_the_rules() {
    assert_keeps_the_rules(Form::Zookeeper, &[Kind::Reader, Kind::Permit]);
}

fn broken(flaw: Flaw) -> Plan {
    Plan {
        flaw: Some(flaw),
        only: vec![Fault::FreezeWorker],
        passes: 4,
        ..plan(Form::Single)
    }
}

#[test]
fn a_lock_that_releases_with_a_bare_del_is_caught() {
    assert_overlap_is_caught(broken(Flaw::BareDel));
}

#[test]
fn a_lock_that_never_renews_is_caught() {
    assert_overlap_is_caught(broken(Flaw::NeverRenews));
}

#[test]
fn the_double_grant_after_a_lagging_failover_without_replicas_is_caught() {
    let only = vec![Fault::LaggingFailover];
    assert_overlap_is_caught(Plan {
        strict: true,
        only,
        passes: 2,
        ..plan(Form::Sentinel)
    });
}
