//! MySQL and MariaDB.

use distlock::ErrorKind::{Config, Unavailable};
use distlock_test_support::{Certificates, Store, assert_busy, assert_free, soon, with_option};

use crate::rig::*;

/// Other releases rely on this name, and docs/backends.md gives operators this statement.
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
    space.sql("SET GLOBAL wait_timeout = 1");
    let locker = connect(&space.url()).await;
    let held = locker.lock(KEY).await.unwrap();
    tokio::time::sleep(SHORT_TTL + SHORT_TTL / 2).await;
    assert_busy(&connect(&space.url()).await, KEY).await;
    assert!(held.is_held());
    space.kill_sessions();
    soon("the holder is told", held.lost()).await;

    let held = locker.lock(KEY).await.unwrap();
    space.sql("SET GLOBAL read_only = ON");
    soon("the holder is told of the demotion", held.lost()).await;
    assert_refused(&space.url(), Unavailable, "replica").await;
}

#[tokio::test]
async fn tls_follows_the_usual_options() {
    let (tls, stranger) = (Certificates::generate(), Certificates::generate());
    let space = Store::MySql.with_tls(&tls);
    let url = |options: &str| with_option(&space.url(), options);
    let (ca, other_ca) = (tls.ca(), stranger.ca());
    space.sql(&format!("ALTER USER '{}'@'%' REQUIRE SSL", space.name));
    for options in [
        "",
        "ssl-mode=REQUIRED",
        &format!("ssl-ca={ca}"),
        &format!("sslmode=verify-identity&sslca={ca}"),
    ] {
        assert_free(&connect(&url(options)).await, KEY).await;
    }
    assert_refused(&url("ssl-mode=DISABLED"), Config, "denied").await;
    assert_refused(&url(&format!("ssl-ca={other_ca}")), Config, "certificate").await;
    assert_refused(&url("ssl-mode=VERIFY_IDENTITY"), Config, "certificate").await;
    assert_refused(&url("ssl-mode=yes"), Config, "ssl-mode").await;
    assert_refused(&url("ssl-ca=/nowhere"), Config, "/nowhere").await;
    let by_name =
        |mode| url(&format!("ssl-mode={mode}&ssl-ca={ca}")).replace("127.0.0.1", "localhost");
    assert_refused(&by_name("VERIFY_IDENTITY"), Config, "certificate").await;
    assert_refused(&by_name("VERIFY_CA"), Config, "certificate").await;

    space.sql(&format!("ALTER USER '{}'@'%' REQUIRE X509", space.name));
    assert_refused(&url("ssl-mode=REQUIRED"), Config, "denied").await;
    let identity = format!(
        "ssl-cert={}&ssl-key={}",
        tls.cert("client"),
        tls.key("client")
    );
    assert_free(&connect(&url(&identity)).await, KEY).await;
}
