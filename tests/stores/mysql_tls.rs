//! TLS to MySQL and MariaDB.

use distlock::ErrorKind::Config;
use distlock_test_support::{Certificates, Store, assert_free, with_option};

use crate::fixture::*;
use crate::mysql::is_mariadb;

#[tokio::test]
async fn tls_follows_the_usual_options() {
    let (tls, other_tls) = (Certificates::generate(), Certificates::generate());
    let space = Store::MySql.with_tls(&tls);
    let url = |options: &str| with_option(&space.url(), options);
    let (ca, other_ca) = (tls.ca(), other_tls.ca());
    space.sql(&format!("ALTER USER '{}'@'%' REQUIRE SSL", space.name));
    for options in [
        "",
        "ssl-mode=REQUIRED",
        "useSSL=true&requireSSL=true&enabledTLSProtocols=TLSv1.1,TLSv1.2",
        &format!("ssl-mode=REQUIRED&ssl-ca={other_ca}"),
        &format!(
            "ssl-mode=REQUIRED&socket={}",
            space.sql("SELECT @@socket")[0]
        ),
        &format!("ssl-ca={ca}"),
        &format!("sslmode=verify-identity&sslca={ca}"),
    ] {
        assert_free(&connect(&url(options)).await, KEY).await;
    }
    assert_connect_fails(&url("ssl-mode=DISABLED"), Config, "denied").await;
    assert_connect_fails(&url(&format!("ssl-ca={other_ca}")), Config, "certificate").await;
    assert_connect_fails(&url("ssl-mode=VERIFY_IDENTITY"), Config, "certificate").await;
    assert_connect_fails(&url("ssl-mode=yes"), Config, "ssl-mode").await;
    assert_connect_fails(&url("ssl-ca=/nowhere"), Config, "/nowhere").await;
    let by_name =
        |mode| url(&format!("ssl-mode={mode}&ssl-ca={ca}")).replace("127.0.0.1", "localhost");
    assert_connect_fails(&by_name("VERIFY_IDENTITY"), Config, "certificate").await;
    assert_free(&connect(&by_name("VERIFY_CA")).await, KEY).await;
    assert_connect_fails(&url("ssl-mode=VERIFY_CA"), Config, "certificate").await;

    // These are the options of JDBC and Prisma, and whether each checks the name.
    for (options, checks_name) in [
        ("useSSL=true&verifyServerCertificate=true&ssl-ca", false),
        ("sslMode=verify-ca&serverSslCert", false),
        (
            "useSsl=true&disableSslHostnameVerification=true&serverSslCert",
            false,
        ),
        ("useSsl=true&serverSslCert", true),
        ("sslaccept=strict&sslcert", true),
        ("sslcert", true),
    ] {
        let trusting = url(&format!("{options}={ca}"));
        assert_free(&connect(&trusting).await, KEY).await;
        assert_connect_fails(&trusting.replace(&ca, &other_ca), Config, "certificate").await;
        let by_name = try_connect(&trusting.replace("127.0.0.1", "localhost")).await;
        assert_eq!(by_name.is_err(), checks_name, "{options}");
    }

    space.sql(&format!("ALTER USER '{}'@'%' REQUIRE X509", space.name));
    assert_connect_fails(&url("ssl-mode=REQUIRED"), Config, "denied").await;
    let identity = format!(
        "ssl-cert={}&ssl-key={}",
        tls.cert("client"),
        tls.key("client")
    );
    assert_free(&connect(&url(&identity)).await, KEY).await;
}

#[tokio::test]
async fn a_self_signed_certificate_works_only_if_it_is_trusted() {
    assert_works_only_if_trusted(Certificates::self_signed).await;
}

#[tokio::test]
async fn a_certificate_without_extensions_works_only_if_it_is_trusted() {
    assert_works_only_if_trusted(Certificates::without_extensions).await;
}

/// The two sets of certificates have the same names, and differ only in their keys.
async fn assert_works_only_if_trusted(generate: fn() -> Certificates) {
    let (tls, other) = (generate(), generate());
    let space = Store::MySql.with_tls(&tls);
    space.sql(&format!("ALTER USER '{}'@'%' REQUIRE X509", space.name));
    for version in ["TLSv1.2", "TLSv1.3"] {
        let url = |host: &str, mode: &str, ca: &Certificates, client: &Certificates| {
            let (ca, cert, key) = (ca.ca(), client.cert("client"), client.key("client"));
            let options = format!(
                "tlsVersions={version}&ssl-mode={mode}&ssl-ca={ca}&ssl-cert={cert}&ssl-key={key}"
            );
            with_option(&space.url().replace("127.0.0.1", host), &options)
        };
        for (host, mode) in [
            ("127.0.0.1", "PREFERRED"),
            ("127.0.0.1", "VERIFY_CA"),
            ("localhost", "VERIFY_IDENTITY"),
        ] {
            assert_free(&connect(&url(host, mode, &tls, &tls)).await, KEY).await;
        }
        for mode in ["VERIFY_CA", "VERIFY_IDENTITY"] {
            let untrusted = url("localhost", mode, &other, &tls);
            assert_connect_fails(&untrusted, Config, "certificate").await;
        }
        let by_address = url("127.0.0.1", "VERIFY_IDENTITY", &tls, &tls);
        assert_connect_fails(&by_address, Config, "not valid for name").await;
        let stranger = url("localhost", "VERIFY_CA", &tls, &other);
        assert!(try_connect(&stranger).await.is_err());
    }
    let system_roots = with_option(
        &space.url().replace("127.0.0.1", "localhost"),
        "sslMode=VERIFY_CA",
    );
    assert_connect_fails(&system_roots, Config, "ssl-ca").await;
}

/// MySQL generates a CA and a certificate for no host. MariaDB before 11.4 then has no TLS.
#[tokio::test]
async fn a_server_that_was_given_no_certificate_uses_its_own_or_is_refused() {
    let space = Store::MySql.shared();
    let url = |options: &str| with_option(&space.url(), options);
    if is_mariadb(&space) && space.sql("SELECT @@have_ssl") != ["YES"] {
        for options in ["ssl-mode=REQUIRED", "useSSL=true", "sslaccept=strict"] {
            assert_connect_fails(&url(options), Config, "does not offer it").await;
        }
        return;
    }
    assert_free(&connect(&url("ssl-mode=REQUIRED")).await, KEY).await;
    assert_connect_fails(&url("ssl-mode=VERIFY_CA"), Config, "certificate").await;
    if !is_mariadb(&space) {
        let data = &space.sql("SELECT @@datadir")[0];
        space.sql(&format!("ALTER USER '{}'@'%' REQUIRE X509", space.name));
        let files = url(&format!(
            "ssl-ca={data}ca.pem&ssl-cert={data}client-cert.pem&ssl-key={data}client-key.pem"
        ));
        assert_free(&connect(&files).await, KEY).await;
        let by_name = with_option(&files, "ssl-mode=VERIFY_IDENTITY");
        assert_connect_fails(&by_name, Config, "not valid for name").await;
    }
}
