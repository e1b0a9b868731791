//! `distlock doctor`.

use distlock_test_support::{Cluster, Quorum, RedisServer, Replicated, as_acl_user, with_option};

use crate::rig::*;

/// The lines of a report that names no remedy but, on a loaded machine, that for a slow trip.
fn assert_well(url: &str) -> String {
    let (_, report, err) = finish(url, &["doctor"]);
    let ill = report.lines().filter(|line| line.starts_with("FIX"));
    assert!(
        ill.filter(|line| !line.contains("round trip")).count() == 0,
        "{report}"
    );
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
fn a_sound_setup_passes_in_every_form() {
    let (server, cluster) = (RedisServer::start(), Cluster::start());
    let report = assert_well(&server.url());
    assert!(report.contains(&server.address().to_string()), "{report}");
    assert_eq!(assert_well(&cluster.url()).matches("version").count(), 3);
    assert_well(&Quorum::start(3).url());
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
        assert_well(&with_option(&as_acl_user(&server.url()), option));
    }
    assert!(
        server.raw_keys().iter().all(|key| key.contains(&0xFF)),
        "only counters are left"
    );
}

#[test]
fn kvrocks_passes_under_its_own_name() {
    let server = RedisServer::kvrocks();
    assert!(assert_well(&server.url()).contains("Kvrocks 2."));
}

#[test]
fn the_trial_lock_fits_a_restart_grace_below_the_default_ttl() {
    let server = RedisServer::start();
    assert_well(&with_option(&server.url(), "restart_grace=2s"));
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
    let (code, report, _) = finish(&as_acl_user(&group.url()), &["doctor"]);
    assert_eq!(code, 1);
    for remedy in [
        "set maxmemory-policy noeviction",
        "add replicas=N",
        "ACL SETUSER <user> +scan +eval +lpos +subscribe",
    ] {
        assert!(report.contains(remedy), "{report}");
    }
}
