//! Runs a short round on each deployment, and shows that the checker catches broken locks.
//!
//! No test expects a fixed time to produce enough work. A round goes on until it has exercised what
//! its test needs, which takes longer on a slow machine.
//!
//! The harness starts tests in alphabetical order. The modules are named so that the longest rounds
//! start first and the shortest fill the end.

use std::time::Duration;

use distlock_checker::{
    Call, Deployment, Fault, Flaw, Kind, Plan, Report, Rule, old_worker, summary,
};

/// Every Redis deployment of the native layout with scripts supports these, apart from Redlock.
const ALL_KINDS: [Kind; 3] = [Kind::Reader, Kind::Permit, Kind::MinHold];

fn plan(deployment: Deployment) -> Plan {
    Plan {
        program: env!("CARGO_BIN_EXE_distlock-checker").into(),
        old_programs: Vec::new(),
        deployment,
        seed: 1,
        passes: 1,
        time_limit: Duration::from_secs(1200),
        // The load is light because several rounds share the machine.
        max_pause: Duration::from_millis(700),
        extra_tasks: 0,
        only_faults: Vec::new(),
        flaw: None,
        strict: false,
    }
}

fn run_until(plan: &Plan, is_enough: impl Fn(&Report) -> bool) -> Report {
    let report = plan
        .run_until(is_enough)
        .expect("the round runs to its end");
    println!("{report}{}", summary(std::slice::from_ref(&report)));
    report
}

/// Says what the round has not exercised yet, if anything. A round that took no locks, or whose
/// faults all missed them, would keep every rule without showing anything.
fn missing_coverage(report: &Report, kinds: &[Kind]) -> Option<String> {
    if let Some(fault) = report.skipped_faults.first() {
        return Some(format!("{fault:?} was never injected"));
    }
    for kind in [Kind::Contended, Kind::Burst, Kind::LongHeld, Kind::MultiKey]
        .iter()
        .chain(kinds)
    {
        let count = report.acquisitions.get(kind);
        if *count.unwrap_or_else(|| panic!("the store does not support {kind:?} locks")) == 0 {
            return Some(format!("no {kind:?} lock was acquired"));
        }
    }
    for kind in kinds.iter().filter(|&&kind| kind != Kind::MinHold) {
        if report.max_holders.get(kind) <= Some(&1) {
            return Some(format!("no two {kind:?} locks were held at once"));
        }
    }
    for call in [
        Call::Guard,
        Call::Run,
        Call::Detached,
        Call::Kept,
        Call::Blocking,
    ] {
        if !report.calls.contains(&call) {
            return Some(format!("no {call:?} call acquired a lock"));
        }
    }
    if report.faults_on_held_lock * 3 <= report.faults {
        return Some("too few faults began while a lock was held".to_owned());
    }
    (report.writes == 0).then(|| "the register was never written".to_owned())
}

/// `kinds` are those that the deployment must support in addition to plain exclusive locks.
fn assert_keeps_the_rules(plan: Plan, kinds: &[Kind]) {
    let report = run_until(&plan, |report| {
        !report.violations.is_empty() || missing_coverage(report, kinds).is_none()
    });
    assert!(report.violations.is_empty(), "{report}");
    assert_eq!(missing_coverage(&report, kinds), None);
}

mod failover {
    use super::*;

    #[test]
    fn cluster_keeps_the_rules() {
        assert_keeps_the_rules(plan(Deployment::Cluster), &ALL_KINDS);
    }

    #[test]
    fn cluster_with_replicas_keeps_exclusion_through_failovers() {
        assert_keeps_the_rules(plan(Deployment::ClusterReplicas), &ALL_KINDS);
    }

    #[test]
    fn etcd_keeps_exclusion_when_it_loses_its_leader_or_a_follower() {
        assert_keeps_the_rules(plan(Deployment::Etcd), &ALL_KINDS);
    }

    #[test]
    fn sentinel_keeps_the_rules() {
        assert_keeps_the_rules(plan(Deployment::Sentinel), &ALL_KINDS);
    }

    #[test]
    fn sentinel_with_replicas_keeps_exclusion_through_failovers() {
        assert_keeps_the_rules(plan(Deployment::SentinelReplicas), &ALL_KINDS);
    }

    #[test]
    fn zookeeper_ensemble_keeps_exclusion_when_it_loses_its_leader() {
        let plan = plan(Deployment::ZookeeperEnsemble);
        assert_keeps_the_rules(plan, &[Kind::Reader, Kind::Permit]);
    }
}

mod first_release {
    use super::*;

    #[test]
    fn one_server_keeps_the_rules_with_an_old_worker_beside_new_ones() {
        let mut plan = plan(Deployment::Single);
        plan.old_programs = vec![old_worker::build(&plan.program).expect("the old worker builds")];
        assert_keeps_the_rules(plan, &ALL_KINDS);
    }
}

mod no_failover {
    use super::*;

    #[test]
    fn one_server_keeps_the_rules() {
        assert_keeps_the_rules(plan(Deployment::Single), &ALL_KINDS);
    }

    #[test]
    fn one_server_without_scripts_keeps_the_rules() {
        assert_keeps_the_rules(plan(Deployment::ScriptsOff), &[Kind::MinHold]);
    }

    #[test]
    fn one_server_in_redissons_layout_keeps_the_rules() {
        assert_keeps_the_rules(plan(Deployment::Redisson), &[Kind::MinHold]);
    }

    #[test]
    fn one_server_without_resp3_keeps_the_rules() {
        assert_keeps_the_rules(plan(Deployment::Resp2), &ALL_KINDS);
    }

    #[test]
    fn two_shards_behind_twemproxy_keep_the_rules() {
        assert_keeps_the_rules(plan(Deployment::Twemproxy), &ALL_KINDS);
    }

    #[test]
    fn redlock_keeps_the_rules() {
        assert_keeps_the_rules(plan(Deployment::Redlock), &[Kind::Reader, Kind::MinHold]);
    }

    #[test]
    fn server_whose_clock_jumps_keeps_the_rules() {
        let plan = Plan {
            passes: 2,
            ..plan(Deployment::Clock)
        };
        assert_keeps_the_rules(plan, &ALL_KINDS);
    }
}

mod other_stores {
    use super::*;

    #[test]
    fn kvrocks_keeps_the_rules() {
        assert_keeps_the_rules(plan(Deployment::Kvrocks), &ALL_KINDS);
    }

    #[test]
    fn mysql_keeps_the_rules() {
        assert_keeps_the_rules(plan(Deployment::Mysql), &[]);
    }

    #[test]
    fn postgres_keeps_the_rules() {
        assert_keeps_the_rules(plan(Deployment::Postgres), &[Kind::Reader]);
    }

    #[test]
    fn table_on_mysql_keeps_exclusion_through_broken_connections() {
        assert_keeps_the_rules(plan(Deployment::MysqlTable), &ALL_KINDS);
    }

    #[test]
    fn table_on_postgres_keeps_exclusion_through_broken_connections() {
        assert_keeps_the_rules(plan(Deployment::PostgresTable), &ALL_KINDS);
    }

    #[test]
    fn zookeeper_keeps_the_rules() {
        assert_keeps_the_rules(plan(Deployment::Zookeeper), &[Kind::Reader, Kind::Permit]);
    }
}

mod restart_grace {
    use super::*;

    /// `restart_grace` changes only what happens after a restart, so no other fault is repeated.
    fn restarts(deployment: Deployment) -> Plan {
        Plan {
            only_faults: vec![Fault::RestartEmpty, Fault::RestartWithData, Fault::SlowLoad],
            passes: 2,
            ..plan(deployment)
        }
    }

    #[test]
    fn cluster_keeps_exclusion_through_restarts() {
        assert_keeps_the_rules(restarts(Deployment::ClusterGrace), &ALL_KINDS);
    }

    #[test]
    fn one_server_keeps_exclusion_through_restarts() {
        assert_keeps_the_rules(restarts(Deployment::SingleGrace), &ALL_KINDS);
    }

    #[test]
    fn redlock_keeps_exclusion_through_restarts() {
        let plan = restarts(Deployment::RedlockGrace);
        assert_keeps_the_rules(plan, &[Kind::Reader, Kind::MinHold]);
    }

    #[test]
    fn sentinel_keeps_exclusion_through_restarts() {
        assert_keeps_the_rules(restarts(Deployment::SentinelGrace), &ALL_KINDS);
    }
}

mod violations {
    use super::*;

    /// Repeats `fault` until two exclusive leases overlap and the register has rejected a stale
    /// holder. Fencing must have prevented every lost update even so.
    fn assert_overlap_is_caught(fault: Fault, plan: Plan) {
        let breaks = |report: &Report, rule| report.violations.iter().any(|v| v.rule == rule);
        let plan = Plan {
            only_faults: vec![fault],
            ..plan
        };
        let report = run_until(&plan, |report| {
            breaks(report, Rule::Exclusion) && report.rejections > 0
        });
        assert!(
            breaks(&report, Rule::Exclusion),
            "no overlap was found: {report}"
        );
        assert!(report.rejections > 0, "fencing never had to stop a holder");
        assert!(!breaks(&report, Rule::NoLostUpdate), "{report}");
    }

    fn flawed(flaw: Flaw) -> Plan {
        Plan {
            flaw: Some(flaw),
            ..plan(Deployment::Single)
        }
    }

    fn strict(deployment: Deployment) -> Plan {
        Plan {
            strict: true,
            ..plan(deployment)
        }
    }

    #[test]
    fn a_lock_that_releases_with_a_bare_del_is_caught() {
        assert_overlap_is_caught(Fault::FreezeWorker, flawed(Flaw::BareDel));
    }

    #[test]
    fn a_lock_that_never_renews_is_caught() {
        assert_overlap_is_caught(Fault::FreezeWorker, flawed(Flaw::NeverRenews));
    }

    #[test]
    fn a_double_grant_after_a_lagging_failover_without_replicas_is_caught() {
        assert_overlap_is_caught(Fault::LaggingFailover, strict(Deployment::Sentinel));
    }

    #[test]
    fn a_double_grant_after_an_empty_restart_without_restart_grace_is_caught() {
        assert_overlap_is_caught(Fault::RestartEmpty, strict(Deployment::Single));
    }
}
