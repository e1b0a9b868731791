//! `distlock doctor`.

use distlock_test_support::{
    Cluster, RedisServer, RedlockGroup, Replicated, as_acl_user, eventually_blocking, with_option,
};

use crate::fixture::*;

/// Asserts that `doctor` checks every topic and finds no problem, and returns its report. It may
/// find the round trip slow, because that depends on the machine's load.
fn assert_healthy(url: &str) -> String {
    let (code, report, err) = output_of(url, &["doctor"]);
    let is_slow = report.contains("move closer to the store");
    let problems = report.lines().filter(|line| line.starts_with("FIX"));
    assert_eq!(problems.count(), usize::from(is_slow), "{report}");
    assert_eq!(code, i32::from(is_slow), "{report}{err}");
    for topic in [
        "round trip",
        "trial lock",
        "version",
        "eviction",
        "replication",
        "permissions",
    ] {
        assert!(report.contains(topic), "{report}{err}");
    }
    report
}

#[test]
fn a_healthy_setup_passes_on_every_deployment() {
    let (server, cluster) = (RedisServer::start(), Cluster::start());
    let report = assert_healthy(&server.url());
    assert!(report.contains(&server.address().to_string()), "{report}");
    assert_eq!(assert_healthy(&cluster.url()).matches("version").count(), 3);
    assert_healthy(&RedlockGroup::start(3).url());
    for (line, option) in [
        ("With scripts", "scripts=on"),
        ("With scripts=off", "scripts=off"),
        ("With layout=redisson", "layout=redisson"),
    ] {
        server.run(&["ACL", "DELUSER", "locks"]);
        for line in [
            line,
            "Also for list",
            "Also for restart_grace and the eviction warning",
        ] {
            server.grant(line);
        }
        assert_healthy(&with_option(&as_acl_user(&server.url()), option));
    }
    // Only fencing counters may be left. Their names contain the byte 0xFF, which a lock's cannot.
    let has_only_counters = server.raw_keys().iter().all(|key| key.contains(&0xFF));
    assert!(has_only_counters, "{:?}", server.keys());
}

#[test]
fn kvrocks_passes_under_its_own_name() {
    let server = RedisServer::kvrocks();
    assert!(assert_healthy(&server.url()).contains("Kvrocks 2."));
}

#[test]
fn the_trial_lock_fits_a_restart_grace_below_the_default_ttl() {
    let server = RedisServer::start();
    eventually_blocking("the grace has passed", || {
        server.info("uptime_in_seconds").parse::<u64>().unwrap() > 2
    });
    assert_healthy(&with_option(&server.url(), "restart_grace=2s"));
}

#[test]
fn each_risk_comes_with_its_remedy() {
    let group = Replicated::start(1);
    let server = group.primary();
    server.run(&["CONFIG", "SET", "maxmemory", "1gb"]);
    server.run(&["CONFIG", "SET", "maxmemory-policy", "allkeys-lru"]);
    server.grant("With scripts");
    server.run(&[
        "ACL",
        "SETUSER",
        "locks",
        "+info",
        "-lpos",
        "-subscribe",
        "-eval",
    ]);
    let (code, report, _) = output_of(&as_acl_user(&group.url()), &["doctor"]);
    assert_eq!(code, 1);
    for remedy in [
        "set maxmemory-policy noeviction",
        "add replicas=N",
        "ACL SETUSER <user> +scan +eval +lpos +subscribe",
    ] {
        assert!(report.contains(remedy), "{report}");
    }
}
