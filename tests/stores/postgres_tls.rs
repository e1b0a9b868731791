//! TLS on PostgreSQL, with the certificates that ordinary `openssl` commands make.

use distlock::ErrorKind::{Config, Unavailable};
use distlock_test_support::{Certificates, Space, Store, eventually, with_option};

use crate::fixture::*;

/// The server's certificate is for `localhost`.
fn by_name(space: &Space, options: &str) -> String {
    with_option(&space.url(), options).replace("127.0.0.1", "localhost")
}

fn identity(tls: &Certificates) -> String {
    format!(
        "sslcert={}&sslkey={}",
        tls.cert("client"),
        tls.key("client")
    )
}

/// What the server shows in `column` of `pg_stat_ssl` for a holder that has connected with `url`.
async fn seen_by_server(space: &Space, url: &str, column: &str) -> String {
    let held = connect(url).await.lock(KEY).await.unwrap();
    let holder =
        "pg_stat_ssl JOIN pg_locks USING (pid) WHERE locktype = 'advisory' AND objsubid = 1";
    let mut seen = space.sql(&format!(
        "SELECT coalesce({column}::text, '') FROM {holder}"
    ));
    held.release().await.unwrap();
    seen.remove(0)
}

/// Replaces the rule for TCP connections, and waits until it refuses `refused_url`.
async fn set_host_rule(space: &Space, rule: &str, refused_url: &str) {
    let rules = format!("local all all trust\n{rule}\n");
    std::fs::write(&space.sql("SHOW hba_file")[0], rules).unwrap();
    space.sql("SELECT pg_reload_conf()");
    let is_refused = async || try_connect(refused_url).await.is_err();
    eventually("the rule applies", is_refused).await;
}

async fn assert_every_mode_works(make: fn() -> Certificates, client_name: &str) {
    let (tls, other) = (make(), make());
    let space = Store::Postgres.with_tls(&tls);
    let (ca, other_ca) = (tls.ca(), other.ca());
    let url = |options: &str| by_name(&space, options);
    let uses_tls = async |url: &str| seen_by_server(&space, url, "ssl").await == "true";

    assert!(!uses_tls(&url("sslmode=disable")).await);
    for mode in ["allow", "prefer", "require"] {
        assert!(uses_tls(&url(&format!("sslmode={mode}"))).await);
    }
    for mode in ["allow", "prefer", "require", "verify-ca", "verify-full"] {
        let options = format!("sslmode={mode}&channel_binding=require&{}", identity(&tls));
        let trusted = url(&format!("{options}&sslrootcert={ca}"));
        assert_eq!(
            seen_by_server(&space, &trusted, "client_dn").await,
            client_name
        );
        let untrusted = url(&format!("{options}&sslrootcert={other_ca}"));
        assert_connect_fails(&untrusted, Config, "certificate").await;
    }
    for mode in ["verify-ca", "verify-full"] {
        assert_connect_fails(&url(&format!("sslmode={mode}")), Config, "certificate").await;
    }

    let by_address = |mode| with_option(&space.url(), &format!("sslmode={mode}&sslrootcert={ca}"));
    assert!(uses_tls(&by_address("verify-ca")).await);
    assert_connect_fails(&by_address("verify-full"), Config, "not valid for name").await;
    let named = |host| {
        format!(
            "{}&host={host}&hostaddr=127.0.0.1",
            by_address("verify-full")
        )
    };
    assert!(uses_tls(&named("localhost")).await);
    assert_connect_fails(&named("db.invalid"), Config, "not valid for name").await;

    for version in ["TLSv1.2", "TLSv1.3"] {
        let limits =
            format!("ssl_min_protocol_version={version}&ssl_max_protocol_version={version}");
        let options = format!(
            "sslmode=verify-full&sslrootcert={ca}&{limits}&{}",
            identity(&tls)
        );
        assert_eq!(
            seen_by_server(&space, &url(&options), "version").await,
            version
        );
    }

    let rule = "hostssl all all 127.0.0.1/32 scram-sha-256 clientcert=verify-ca";
    set_host_rule(&space, rule, &url("")).await;
    assert!(uses_tls(&url(&identity(&tls))).await);
    assert_connect_fails(&url(""), Config, "client certificate").await;
    assert_connect_fails(&url("sslmode=disable"), Config, "with sslmode").await;
    assert!(try_connect(&url(&identity(&other))).await.is_err());
}

#[tokio::test]
async fn a_self_signed_certificate_works_in_every_mode() {
    assert_every_mode_works(Certificates::self_signed, "/CN=localhost").await;
}

#[tokio::test]
async fn a_certificate_without_extensions_works_in_every_mode() {
    assert_every_mode_works(Certificates::without_extensions, "/CN=client").await;
}

#[tokio::test]
async fn the_other_tls_options_are_honoured_or_refused() {
    let tls = Certificates::generate();
    let space = Store::Postgres.with_tls(&tls);
    let url = |options: &str| with_option(&space.url(), options);
    let (ca, identity) = (tls.ca(), identity(&tls));
    for (options, client) in [
        (format!("{identity}&sslcertmode=require"), "/CN=client"),
        (format!("{identity}&sslcertmode=disable"), ""),
        (
            format!("{identity}&sslpassword=unused&sslsni=0"),
            "/CN=client",
        ),
        (format!("sslaccept=strict&sslrootcert={ca}"), ""),
        // libpq reads a revocation list only if it verifies the server.
        ("ssl=true&sslcrl=/nowhere".to_owned(), ""),
    ] {
        assert_eq!(
            seen_by_server(&space, &url(&options), "client_dn").await,
            client
        );
    }
    let jdbc = |options: &str| format!("jdbc:{}", url(options));
    let unverified = jdbc("ssl=true&sslfactory=org.postgresql.ssl.NonValidatingFactory");
    assert_eq!(seen_by_server(&space, &unverified, "ssl").await, "true");

    tls.run("pkey -in client.key -aes256 -passout pass:secret -out locked.key");
    let locked = format!("{identity}&sslkey={}&sslpassword=secret", tls.key("locked"));
    for (url, cause) in [
        (jdbc("ssl=true"), "certificate"),
        (url("sslmode=require&sslaccept=strict"), "certificate"),
        (url("sslmode=VERIFY-FULL&ssl=true"), "certificate"),
        (url("sslcertmode=require"), "no client certificate"),
        (url("sslmode=disable&channel_binding=require"), "needs TLS"),
        (url("sslnegotiation=direct"), "sslmode=require"),
        (url("ssl_max_protocol_version=TLSv1.1"), "at least TLSv1.2"),
        (url(&format!("sslrootcert={ca}&sslcrl=list")), "revocation"),
        (url(&format!("sslcert={ca}")), "write sslrootcert"),
        (url(&locked), "remove the passphrase"),
    ] {
        assert_connect_fails(&url, Config, cause).await;
    }

    let direct = url("sslmode=require&sslnegotiation=direct");
    match space.sql("SHOW server_version_num")[0].as_str() >= "170000" {
        true => assert_eq!(seen_by_server(&space, &direct, "ssl").await, "true"),
        false => assert_connect_fails(&direct, Unavailable, "before PostgreSQL 17").await,
    }
}
