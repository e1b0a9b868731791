//! What `distlock doctor` reports on MySQL and MariaDB.

use distlock::__private::{Diagnostic, diagnose};
use distlock_test_support::{Certificates, ReservedPort, Store, builder, with_option};

use crate::mysql::{is_mariadb, url_with_replacements};

async fn diagnostics(url: &str) -> Vec<Diagnostic> {
    diagnose(&builder(url).connect_lazy().unwrap())
        .await
        .unwrap()
}

/// The topic and the finding of each diagnostic that has a remedy.
async fn problems(url: &str) -> Vec<String> {
    let all = diagnostics(url).await.into_iter();
    let problems = all.filter(|it| it.remedy.is_some());
    Vec::from_iter(problems.map(|it| format!("{}: {}", it.topic, it.seen)))
}

#[tokio::test]
async fn a_plain_local_server_is_healthy() {
    let space = Store::MySql.shared();
    let socket = format!("socket={}", space.sql("SELECT @@socket")[0]);
    for options in ["", "ssl-mode=DISABLED", &socket] {
        assert_eq!(problems(&with_option(&space.url(), options)).await, [""; 0]);
    }
    let version = &diagnostics(&space.url()).await[0].seen;
    assert!(version.ends_with(&space.sql("SELECT VERSION()")[0]));
}

#[tokio::test]
async fn a_replica_and_what_tls_leaves_unchecked_are_reported() {
    let tls = Certificates::generate();
    let space = Store::MySql.with_tls(&tls);
    let with_ca = with_option(&space.url(), &format!("ssl-ca={}", tls.ca()));
    let all = diagnostics(&with_ca).await;
    let seen = &all.iter().find(|it| it.topic == "TLS").unwrap().seen;
    assert!(seen.contains("write ssl-mode=VERIFY_IDENTITY"), "{seen}");
    let unverified = problems(&with_option(&with_ca, "ssl-mode=REQUIRED")).await;
    assert_eq!(
        unverified,
        [
            "TLS: on, but unverified",
            "TLS: URL option ssl-ca has no effect"
        ]
    );

    // Replication is set up and never started, so nothing connects to this port.
    let source = ReservedPort::any();
    let (port, user) = (source.address().port(), &space.name);
    space.sql(&match is_mariadb(&space) {
        true => format!(
            "CHANGE MASTER TO master_host = '127.0.0.1', master_port = {port}; \
             GRANT SLAVE MONITOR ON *.* TO {user}"
        ),
        false => format!(
            "CHANGE REPLICATION SOURCE TO source_host = '127.0.0.1', source_port = {port}; \
             GRANT REPLICATION CLIENT ON *.* TO {user}"
        ),
    });
    assert_eq!(
        problems(&with_ca).await,
        ["replication: a replica that is writable"]
    );
    space.sql("SET GLOBAL read_only = ON");
    assert_eq!(
        problems(&with_ca).await,
        ["replication: read-only, so it may be a replica"]
    );
}

/// A relay changes the statements so that the server answers as a proxy would.
#[tokio::test]
async fn a_proxy_is_reported_with_what_it_breaks() {
    let space = Store::MySql.shared();
    for (from, to, expected) in [
        (
            "CONNECTION_ID()",
            "CONNECTION_ID() + 1",
            "proxy: the connection id is a proxy's",
        ),
        ("@@version_comment", "'(ProxySQL)'", "proxy: ProxySQL"),
        (
            "SET SESSION wait_timeout =",
            "DO",
            "ttl: SET wait_timeout has no effect",
        ),
        (
            "GET_LOCK",
            "CONCAT",
            "named locks: not kept from one statement to the next",
        ),
    ] {
        let url = url_with_replacements(&space, &[(from, to)]);
        assert_eq!(problems(&url).await, [expected]);
    }
}

/// A relay makes the server show the variables of a cluster's member.
#[tokio::test]
async fn a_cluster_with_several_primaries_is_reported() {
    let space = Store::MySql.shared();
    let group = "'group_replication_group_name', 'g' UNION SELECT \
                 'group_replication_single_primary_mode'";
    for (rows, expected) in [
        (
            "'wsrep_on', 'ON' UNION SELECT 'wsrep_provider', 'galera.so'",
            &["cluster: Galera"][..],
        ),
        (
            "'wsrep_on', 'ON' UNION SELECT 'wsrep_provider', 'none'",
            &[],
        ),
        (
            &format!("{group}, 'OFF'"),
            &["cluster: Group Replication with several primaries"],
        ),
        (&format!("{group}, 'ON'"), &[]),
    ] {
        let select = format!("SELECT {rows} -- ");
        let url = url_with_replacements(&space, &[("SHOW VARIABLES", &select)]);
        assert_eq!(problems(&url).await, expected);
    }
}
