//! `distlock doctor`.

use distlock_test_support::{
    Certificates, Cluster, Ensemble, Envoy, RedisServer, RedlockGroup, Replicated, ReservedPort,
    Store, Twemproxy, as_acl_user, eventually_blocking, with_option,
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

/// Asserts that `doctor` exits with 1, and that its report has each of `texts`.
fn assert_finds(url: &str, texts: &[&str]) -> String {
    let (code, report, err) = output_of(url, &["doctor"]);
    assert_eq!(code, 1, "{report}{err}");
    for text in texts {
        assert!(report.contains(text), "no {text:?} in {report}");
    }
    report
}

#[test]
fn a_sharding_proxy_is_named_with_what_it_loses_and_its_shards_are_checked() {
    for (proxy, name) in [
        (Twemproxy::start(2), "twemproxy"),
        (Envoy::Resp2.start(2), "Envoy"),
    ] {
        proxy.shards[1].run(&["CONFIG", "SET", "maxmemory", "1gb"]);
        proxy.shards[1].run(&["CONFIG", "SET", "maxmemory-policy", "allkeys-lru"]);
        let texts = [
            name,
            "fenced and released",
            "two holders",
            "not served in order",
            "noeviction",
        ];
        let report = assert_finds(&proxy.url(), &texts);
        assert_eq!(report.matches("a held lock can be evicted").count(), 1);
        assert_eq!(report.matches("version").count(), 2, "{report}");
    }
}

#[test]
fn a_server_without_hello_is_healthy_unless_it_hides_its_role_too() {
    let builder = RedisServer::builder().without("HELLO");
    assert!(assert_healthy(&builder.clone().start().url()).contains("RESP2"));
    assert_finds(
        &builder.without("ROLE").start().url(),
        &["allow HELLO or ROLE"],
    );
}

#[test]
fn a_replica_and_unverified_tls_are_named() {
    let group = Replicated::start(1);
    assert_finds(&group.servers[1].url(), &["this is a replica"]);

    let files = Certificates::self_signed();
    let server = RedisServer::builder().tls(&files).start();
    assert!(assert_healthy(&server.url()).contains("verified"));
    let url = server
        .url()
        .replace(&format!("ca={}", files.ca()), "tls_verify=off");
    assert_finds(&url, &["not verified", "replace tls_verify=off with ca="]);
}

#[test]
fn zookeeper_is_told_to_name_every_server_and_a_denied_root_is_examined() {
    let ensemble = Ensemble::start();
    let first = ensemble.addresses()[0];
    assert_finds(
        &format!("zookeeper://{first}"),
        &["3 servers, 1 in the URL"],
    );

    let space = Store::ZooKeeper.shared();
    let url = |login: &str| format!("zookeeper://{login}{}/{}", space.address(), space.name);
    let (_, report, err) = output_of(&url("app:secret@"), &["doctor"]);
    assert!(report.contains("is open to some users"), "{report}{err}");
    assert!(report.contains("30s granted"), "{report}");
    assert_finds(&url(""), &["not authorized", "log in as a user"]);
}

#[test]
fn a_store_that_cannot_be_examined_gives_the_exit_code_of_its_error() {
    let (nobody, server) = (
        ReservedPort::any(),
        RedisServer::builder().password("hunter2").start(),
    );
    for scheme in ["redis", "redlock", "postgres", "mysql", "zookeeper", "etcd"] {
        let url = format!("{scheme}://app@{}", nobody.address());
        assert_eq!(output_of(&url, &["doctor"]).0, 69, "{url}");
    }
    assert_eq!(
        output_of(&format!("redis://{}", server.address()), &["doctor"]).0,
        78
    );
}
