//! What `distlock doctor` reports about PostgreSQL.

use distlock::__private::{Diagnostic, diagnose};
use distlock::ErrorKind::Unavailable;
use distlock_test_support::{
    Certificates, PgBouncer, Proxy, ReservedPort, Store, assert_fails_with, builder, with_option,
};

async fn report(url: &str) -> Vec<Diagnostic> {
    let locker = builder(url).connect_lazy().unwrap();
    diagnose(&locker).await.unwrap()
}

/// Asserts that there is no problem, and that a finding on `topic` begins with `seen`.
async fn assert_healthy(url: &str, topic: &str, seen: &str) {
    let report = report(url).await;
    assert!(report.iter().all(|it| it.remedy.is_none()), "{report:?}");
    let is_wanted = |it: &Diagnostic| it.topic == topic && it.seen.starts_with(seen);
    assert!(report.iter().any(is_wanted), "{report:?}");
}

/// Asserts that there is a problem, and that each problem is the given one.
pub async fn assert_one_problem(url: &str, topic: &str, seen: &str, remedy: &str) {
    let mut problems = report(url).await;
    problems.retain(|it| it.remedy.is_some());
    assert!(!problems.is_empty());
    for problem in problems {
        assert_eq!(problem.topic, topic);
        assert!(problem.seen.contains(seen), "{problem:?}");
        assert!(problem.remedy.unwrap().contains(remedy));
    }
}

#[tokio::test]
async fn a_plain_local_server_is_healthy() {
    let space = Store::Postgres.shared();
    let version = format!("PostgreSQL {}", space.sql("SHOW server_version")[0]);
    let sockets = space.sql("SHOW unix_socket_directories").remove(0);
    for url in [
        space.url(),
        with_option(&space.url(), &format!("host={sockets}")),
    ] {
        assert_healthy(&url, "version", &version).await;
        assert_healthy(&url, "pooler", "none").await;
        assert_healthy(&url, "replication", "primary").await;
        assert_healthy(&url, "TLS", "off").await;
    }
}

#[tokio::test]
async fn a_poolers_mode_is_reported() {
    let space = Store::Postgres.shared();
    let pooler = PgBouncer::start(&space, "session", 2, "");
    assert_healthy(&space.url_via(pooler.address()), "pooler", "session mode").await;
    for mode in ["transaction", "statement"] {
        let pooler = PgBouncer::start(&space, mode, 2, "");
        let url = space.url_via(pooler.address());
        assert_one_problem(&url, "pooler", mode, "connect directly").await;
    }
}

#[tokio::test]
async fn it_tells_whether_tls_is_verified() {
    let tls = Certificates::generate();
    let space = Store::Postgres.with_tls(&tls);
    let ca = tls.ca();
    for (options, seen) in [
        ("sslmode=disable".to_owned(), "off"),
        ("sslmode=prefer".to_owned(), "on, but not required"),
        (format!("sslrootcert={ca}"), "on, but not required"),
        (
            format!("sslmode=verify-full&sslrootcert={ca}"),
            "on, verified",
        ),
    ] {
        assert_healthy(&with_option(&space.url(), &options), "TLS", seen).await;
    }
    let required = with_option(&space.url(), "sslmode=require");
    assert_one_problem(&required, "TLS", "on, but unverified", "verify-full").await;
}

#[tokio::test]
async fn each_host_of_a_list_is_examined() {
    let space = Store::Postgres.shared();
    let beside = |other| space.url_via(format!("{},{other}", space.address()));
    let proxy = Proxy::start(space.address());
    assert_healthy(&beside(proxy.address()), "replication", "primary").await;

    let nobody = ReservedPort::any();
    let address = nobody.address();
    assert_one_problem(
        &beside(address),
        "server",
        &address.to_string(),
        "remove it",
    )
    .await;
    let locker = builder(&space.url_via(address)).connect_lazy().unwrap();
    assert_fails_with(diagnose(&locker).await, Unavailable, "refused");

    let (other, name) = (Store::Postgres.alone(), &space.name);
    other.sql(&format!("CREATE USER {name} PASSWORD 'secret'"));
    other.sql(&format!("CREATE DATABASE {name}"));
    let url = beside(other.address());
    assert_one_problem(&url, "replication", "primary", "two holders").await;
    other.sql(&format!(
        "ALTER ROLE {name} SET default_transaction_read_only = on"
    ));
    assert_healthy(&url, "replication", "read-only").await;
    let url = space.url_via(other.address());
    assert_one_problem(
        &url,
        "replication",
        "read-only",
        "default_transaction_read_only",
    )
    .await;
}
