//! The program on etcd: `run` beside `etcdctl lock`, and `doctor`.

use std::process::Command;

use distlock_test_support::{Certificates, EtcdCluster, ReservedPort, Store};

use crate::fixture::*;

#[test]
fn run_and_etcdctl_lock_exclude_each_other_and_count_to_the_right_total() {
    const ROUNDS: usize = 15;
    let (space, dir) = (Store::Etcd.alone(), tempfile::tempdir().unwrap());
    let url = format!("etcd://{}?prefix=", space.address());
    let counter = dir.path().join("counter");
    std::fs::write(&counter, "0").unwrap();
    // The pause makes an overlap lose an update.
    let increment = "n=$(cat counter); sleep 0.02; echo $((n + 1)) >counter";
    let count = |mut locked: Command| {
        locked.args(["sh", "-c", increment]).current_dir(dir.path());
        (0..ROUNDS).for_each(|_| assert!(locked.status().unwrap().success()));
    };
    std::thread::scope(|scope| {
        for _ in 0..2 {
            let (mut ours, mut theirs) = (distlock(&url, &[]), space.etcdctl_command());
            ours.args(run_arguments(LONG_TTL));
            theirs.args(["lock", "job", "--"]);
            scope.spawn(|| count(ours));
            scope.spawn(|| count(theirs));
        }
    });
    let total = std::fs::read_to_string(&counter).unwrap();
    assert_eq!(total.trim(), (4 * ROUNDS).to_string());
}

/// Asserts which problems `doctor` finds, and returns its report. It may also find the round trip slow,
/// because that depends on the machine's load.
fn assert_problems(url: &str, expected: &[&str]) -> String {
    let (code, report, err) = output_of(url, &["doctor"]);
    let problems = report.lines().filter(|line| line.starts_with("FIX"));
    let problems = Vec::from_iter(problems);
    assert_eq!(code, i32::from(!problems.is_empty()), "{report}{err}");
    let problems = Vec::from_iter(problems.iter().filter(|it| !it.contains("round trip")));
    assert_eq!(problems.len(), expected.len(), "{report}");
    for text in expected {
        assert!(problems.iter().any(|it| it.contains(text)), "{report}");
    }
    report
}

#[test]
fn doctor_passes_a_healthy_server_and_tells_whether_it_is_compacted() {
    let space = Store::Etcd.alone();
    let report = assert_problems(&space.url(), &[]);
    println!("{report}");
    for text in ["etcd 3.", "trial lock", "2s", "never compacted"] {
        assert!(report.contains(text), "no {text:?} in {report}");
    }
    space.etcdctl(&["compact", "2"]);
    let report = assert_problems(&space.url(), &[]);
    assert!(report.contains("compacted") && !report.contains("never"));
}

#[test]
fn doctor_finds_endpoints_that_are_missing_or_down_or_of_another_cluster() {
    let (cluster, other) = (EtcdCluster::start(), Store::Etcd.shared());
    let (all, first) = (cluster.url_from(0), cluster.addresses()[0]);
    assert_problems(&all, &[]);
    assert_problems(&format!("etcd://{first}"), &["3, and 1 in the URL"]);
    let nobody = ReservedPort::any();
    let nobody = nobody.address().to_string();
    assert_problems(&format!("{all},{nobody}"), &[&nobody]);
    assert_problems(&format!("{all},{}", other.address()), &["2 clusters"]);
}

#[test]
fn doctor_finds_an_unverified_certificate_and_a_denied_prefix() {
    let files = Certificates::generate();
    let space = Store::Etcd.with_tls(&files);
    let url = format!("etcds://{}?{}", space.address(), files.url_options());
    assert!(assert_problems(&url, &[]).contains("verified"));
    let unverified = url.replace(&format!("ca={}", files.ca()), "tls_verify=off");
    assert_problems(&unverified, &["not verified"]);

    for line in [
        "user add root:root",
        "user grant-role root root",
        "user add client:secret",
        "auth enable",
    ] {
        space.etcdctl(&Vec::from_iter(line.split(' ')));
    }
    let (code, report, err) = output_of(&url, &["doctor"]);
    assert_eq!(code, 1, "{report}{err}");
    assert!(report.contains("role grant-permission"), "{report}");
}

#[test]
fn doctor_finds_a_long_shortest_lease_and_a_full_database() {
    let space = Store::Etcd.alone();
    space.restart_etcd_with(&["--election-timeout", "2000"]);
    assert_problems(&space.url(), &["shortest lease"]);
    space.restart_etcd_with(&["--quota-backend-bytes", "1"]);
    let (code, report, err) = output_of(&space.url(), &["doctor"]);
    assert_eq!(code, 1, "{report}{err}");
    assert!(report.contains("etcdctl alarm disarm"), "{report}");
}
