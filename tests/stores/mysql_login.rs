//! Logging in to MySQL and MariaDB, and passwords that change.

use std::sync::{Arc, Mutex};

use distlock::ErrorKind::{Config, Unavailable};
use distlock::{Credentials, Locker};
use distlock_test_support::{
    Space, Store, assert_busy, assert_fails_with, assert_free, builder, eventually, queue_up, soon,
    with_option,
};

use crate::fixture::*;
use crate::mysql::is_mariadb;

/// It is longer than the nonce that masks it.
const PASSWORD: &str = "secret-of-more-than-twenty-bytes";

/// A change of password also empties the account's entry in the cache of `caching_sha2_password`.
fn set_password(space: &Space, plugin: &str, password: &str) {
    let how = match is_mariadb(space) {
        true => format!("VIA {plugin} USING PASSWORD('{password}')"),
        false => format!("WITH {plugin} BY '{password}'"),
    };
    space.sql(&format!("ALTER USER '{}'@'%' IDENTIFIED {how}", space.name));
}

#[tokio::test]
async fn each_plugin_of_the_server_logs_in_over_each_channel() {
    let space = Store::MySql.shared();
    let plugins = space.sql(
        "SELECT plugin_name FROM information_schema.plugins WHERE plugin_status = 'ACTIVE' AND \
         plugin_name IN ('mysql_native_password', 'caching_sha2_password', 'sha256_password')",
    );
    assert_ne!(plugins, [""; 0]);
    let socket = format!("socket={}", space.sql("SELECT @@socket")[0]);
    for plugin in &plugins {
        for channel in ["ssl-mode=PREFERRED", "ssl-mode=DISABLED", &socket] {
            for password in [PASSWORD, ""] {
                set_password(&space, plugin, password);
                let url = with_option(&space.url(), channel);
                assert_connect_fails(&url, Config, "(28000)").await;
                // With `caching_sha2_password`, the first login is the full one and the second the fast.
                for _ in 0..2 {
                    assert_free(&connect(&url.replace("secret", password)).await, KEY).await;
                }
            }
        }
    }
}

/// MariaDB's plugin needs no RSA key, so there the options must do no harm.
#[tokio::test]
async fn the_rsa_key_is_asked_for_only_if_that_is_allowed() {
    let space = Store::MySql.shared();
    let mut url = with_option(&space.url(), "useSSL=false&allowPublicKeyRetrieval=false");
    if !is_mariadb(&space) {
        assert_connect_fails(&url, Config, "allowPublicKeyRetrieval").await;
        let data = &space.sql("SELECT @@datadir")[0];
        url = with_option(
            &url,
            &format!("serverRSAPublicKeyFile={data}public_key.pem"),
        );
    }
    assert_free(&connect(&url).await, KEY).await;
}

#[tokio::test]
async fn the_server_can_switch_the_plugin_unless_the_url_rules_that_out() {
    let space = Store::MySql.shared();
    let (plugin, other) = match is_mariadb(&space) {
        true => ("mysql_native_password", "caching_sha2_password"),
        false => ("caching_sha2_password", "mysql_native_password"),
    };
    let url = |allowed| with_option(&space.url(), &format!("restrictedAuth={allowed}"));
    assert_free(&connect(&url(plugin)).await, KEY).await;
    assert_connect_fails(&url(other), Config, &format!("{plugin}, which an option")).await;
}

#[tokio::test]
async fn a_password_file_is_read_for_each_connection() {
    let space = Store::MySql.shared();
    let file = tempfile::NamedTempFile::new().unwrap();
    let write = |password: &str| std::fs::write(&file, format!("{password}\n")).unwrap();
    let option = format!("password_file={}", file.path().display());
    let url = with_option(&space.url().replace(":secret", ""), &option);
    write("wrong-secret");
    assert_connect_fails(&url, Config, "denied").await;
    write("secret");
    assert_survives_a_new_password(&space, connect(&url).await, write).await;
}

#[tokio::test]
async fn a_provider_is_called_for_each_connection() {
    let space = Store::MySql.shared();
    let current = Arc::new(Mutex::new("secret".to_owned()));
    let write = |password: &str| *current.lock().unwrap() = password.to_owned();
    let password = current.clone();
    let locker = builder(&space.url().replace(":secret", "")).credentials(move || {
        std::future::ready(Ok(Credentials::new("", &*password.lock().unwrap())))
    });
    assert_survives_a_new_password(&space, locker.connect().await.unwrap(), write).await;
}

/// `publish` gives a password to the source that `locker` reads.
async fn assert_survives_a_new_password(space: &Space, locker: Locker, publish: impl Fn(&str)) {
    let held = locker.lock(KEY).await.unwrap();
    space.sql(&format!(
        "ALTER USER '{}'@'%' IDENTIFIED BY '{PASSWORD}'",
        space.name
    ));
    let peer = connect(&space.url().replace("secret", PASSWORD)).await;
    assert_busy(&peer, KEY).await;

    // The doctor opens a new connection. Until the source has the new password, that is an outage.
    let stale = distlock::__private::diagnose(&locker).await;
    assert_fails_with(stale, Unavailable, "denied");

    // A waiter opens a new connection too.
    publish(PASSWORD);
    let theirs = peer.lock("other").await.unwrap();
    let before = space.sessions();
    let waiter = queue_up(&locker, "other");
    let has_new_session = async || space.sessions().iter().any(|id| !before.contains(id));
    eventually("the waiter has logged in", has_new_session).await;
    theirs.release().await.unwrap();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    assert_busy(&peer, "other").await;

    assert_busy(&peer, KEY).await;
    assert!(held.is_held());
    next.release().await.unwrap();
    held.release().await.unwrap();
}
