//! A short seeded round on each form, and proof that the checker can fail.

use std::sync::{Condvar, Mutex};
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

/// A round takes about a third of a core, and with less it may break the rule of progress.
const ROUNDS_PER_CORE: usize = 3;

static RUNNING: Mutex<usize> = Mutex::new(0);
static ROUND_ENDED: Condvar = Condvar::new();

/// The right to run one round.
struct Permit;

impl Permit {
    fn acquire() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let is_full = |running: &mut usize| *running >= cores * ROUNDS_PER_CORE;
        *ROUND_ENDED
            .wait_while(RUNNING.lock().unwrap(), is_full)
            .unwrap() += 1;
        Self
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        *RUNNING.lock().unwrap() -= 1;
        ROUND_ENDED.notify_one();
    }
}

fn run(plan: &Plan) -> Report {
    let _permit = Permit::acquire();
    let report = Report::from(plan.run().expect("the round runs to its end"));
    println!("{report}{}", summary(std::slice::from_ref(&report)));
    report
}

/// Every fault of the form, once. `kinds` are those that it must support beyond plain ones.
fn assert_keeps_the_rules(form: Form, kinds: &[Kind]) {
    assert_plan_keeps_the_rules(&plan(form), kinds);
}

fn assert_plan_keeps_the_rules(plan: &Plan, kinds: &[Kind]) {
    let report = run(plan);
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

/// These forms differ from those without `restart_grace` only where a server restarts.
fn assert_grace_keeps_the_rules(form: Form, kinds: &[Kind]) {
    let plan = Plan {
        only: vec![Fault::RestartEmpty, Fault::RestartWithData, Fault::SlowLoad],
        passes: 2,
        ..plan(form)
    };
    assert_plan_keeps_the_rules(&plan, kinds);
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
fn one_server_with_restart_grace_keeps_exclusion_through_restarts() {
    assert_grace_keeps_the_rules(Form::SingleGrace, &ALL);
}

#[test]
fn a_quorum_with_restart_grace_keeps_exclusion_through_restarts() {
    assert_grace_keeps_the_rules(Form::RedlockGrace, &[Kind::Reader, Kind::Job]);
}

#[test]
fn sentinel_with_restart_grace_keeps_exclusion_through_restarts() {
    assert_grace_keeps_the_rules(Form::SentinelGrace, &ALL);
}

#[test]
fn a_cluster_with_restart_grace_keeps_exclusion_through_restarts() {
    assert_grace_keeps_the_rules(Form::ClusterGrace, &ALL);
}

#[test]
fn a_server_whose_clock_jumps_keeps_the_rules() {
    let plan = Plan {
        passes: 2,
        ..plan(Form::Clock)
    };
    assert_plan_keeps_the_rules(&plan, &ALL);
}

#[test]
fn kvrocks_keeps_the_rules() {
    assert_keeps_the_rules(Form::Kvrocks, &ALL);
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

#[test]
fn a_zookeeper_ensemble_keeps_exclusion_when_it_loses_its_leader() {
    assert_keeps_the_rules(Form::ZookeeperEnsemble, &[Kind::Reader, Kind::Permit]);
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

#[test]
fn the_double_grant_after_an_empty_restart_without_restart_grace_is_caught() {
    assert_overlap_is_caught(Plan {
        strict: true,
        only: vec![Fault::RestartEmpty],
        passes: 3,
        ..plan(Form::Single)
    });
}
