//! MySQL and MariaDB.

use std::io::Write;
use std::time::Duration;

use distlock::ErrorKind::{Config, Unavailable};
use distlock_test_support::{
    Certificates, Store, assert_busy, assert_free, relay, soon, with_option,
};

use crate::fixture::*;

/// Other releases of distlock rely on this name, and docs/mysql.md gives operators this
/// statement.
#[tokio::test]
async fn the_name_is_the_documented_digest() {
    let space = Store::MySql.shared();
    let _held = connect(&space.url()).await.lock("Coupon:券").await.unwrap();
    let name = format!(
        "CONCAT('dl1:', LEFT(SHA2(_utf8mb4'{}:Coupon:券', 256), 60))",
        space.name
    );
    assert_eq!(
        space.sql(&format!("SELECT IS_USED_LOCK({name})")),
        space.sessions()
    );
}

#[tokio::test]
async fn a_lock_outlasts_wait_timeout_and_a_replica_is_refused() {
    let space = Store::MySql.alone();
    space.sql("SET GLOBAL wait_timeout = 4");
    let locker = connect(&space.url()).await;
    let held = locker.lock(KEY).await.unwrap();
    tokio::time::sleep(Duration::from_secs(6)).await;
    assert_busy(&connect(&space.url()).await, KEY).await;
    assert!(held.is_held());
    space.kill_sessions();
    soon("the lease is lost", held.lost()).await;

    let held = locker.lock(KEY).await.unwrap();
    space.sql("SET GLOBAL read_only = ON");
    soon("the demotion ends the lease", held.lost()).await;
    assert_connect_fails(&space.url(), Unavailable, "replica").await;
}

/// From MariaDB 12, `@@read_only` is one of these strings. The relay replaces the variable by
/// each of them in the query.
#[tokio::test]
async fn a_replica_is_refused_where_read_only_is_an_enum() {
    let space = Store::MySql.shared();
    let url_where_it_is = |value: &'static str| {
        let address = relay::start(space.address(), move |client, mut server| {
            loop {
                let length = |[a, b, c, _]: [u8; 4]| u32::from_le_bytes([a, b, c, 0]);
                let (mut header, mut body) = relay::packet(client, length)?;
                if let Ok(text) = str::from_utf8(&body) {
                    body = text.replace("@@read_only", &format!("'{value}'")).into();
                }
                header[..3].copy_from_slice(&body.len().to_le_bytes()[..3]);
                server.write_all(&[&header[..], &body].concat())?;
            }
        });
        with_option(&space.url_via(address), "ssl-mode=DISABLED")
    };
    assert_free(&connect(&url_where_it_is("OFF")).await, KEY).await;
    for value in ["ON", "NO_LOCK", "NO_LOCK_NO_ADMIN"] {
        assert_connect_fails(&url_where_it_is(value), Unavailable, "replica").await;
    }
}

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
    assert_connect_fails(&by_name("VERIFY_CA"), Config, "certificate").await;

    space.sql(&format!("ALTER USER '{}'@'%' REQUIRE X509", space.name));
    assert_connect_fails(&url("ssl-mode=REQUIRED"), Config, "denied").await;
    let identity = format!(
        "ssl-cert={}&ssl-key={}",
        tls.cert("client"),
        tls.key("client")
    );
    assert_free(&connect(&url(&identity)).await, KEY).await;
}
