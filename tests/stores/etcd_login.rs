//! Logins to etcd, their tokens, and TLS.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use distlock::{Credentials, ErrorKind};
use distlock_test_support::{
    Certificates, Space, Store, assert_busy, assert_fails_with, assert_free, assert_outlasts,
    builder, eventually_slow, queue_up, soon, waiters_reach,
};
use futures_util::future::join_all;

use crate::fixture::*;

const AS_ROOT: &str = "--user=root:root";

/// Turns logins on. `user` has the password `secret`, and the rights that docs/etcd.md names.
fn require_login(space: &Space, user: &str) {
    let prefix = format!("{}:", space.name);
    for line in [
        "user add root:root",
        "user grant-role root root",
        &format!("user add {user}:secret"),
        "role add locks",
        &format!("role grant-permission locks --prefix=true readwrite {prefix}"),
        &format!("user grant-role {user} locks"),
        "auth enable",
    ] {
        space.etcdctl(&Vec::from_iter(line.split(' ')));
    }
}

fn with_logins() -> Space {
    let space = Store::Etcd.alone();
    require_login(&space, "app");
    space
}

fn url_as(space: &Space, login: &str) -> String {
    space.url_via(format!("{login}@{}", space.address()))
}

#[tokio::test]
async fn a_user_with_the_documented_rights_can_do_everything() {
    let space = with_logins();
    let url = url_as(&space, "app:secret");
    let (locker, peer) = (connect(&url).await, connect(&url).await);
    let held = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    let waiter = queue_up(&peer, KEY);
    waiters_reach(&locker, KEY, 1).await;
    assert_outlasts(&held, SHORT_TTL).await;
    held.fence().await.unwrap();
    assert_eq!(peer.list("").await.unwrap().len(), 1);
    peer.force_release(KEY).await.unwrap().unwrap();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    next.release().await.unwrap();
    drop(held);
    locker.shutdown().await;
}

#[tokio::test]
async fn a_wrong_login_is_a_config_error_that_names_its_cause() {
    let space = with_logins();
    let elsewhere = format!("etcd://app:secret@{}?prefix=other:", space.address());
    for (url, cause) in [
        (space.url(), "needs a login"),
        (url_as(&space, "app:secret2"), "authentication failed"),
        (url_as(&space, "nobody:secret"), "authentication failed"),
        (url_as(&space, "app"), "both a user and a password"),
        (url_as(&space, ":secret"), "both a user and a password"),
        (elsewhere, "readwrite on every key under the prefix"),
    ] {
        assert_connect_fails(&url, ErrorKind::Config, cause).await;
    }
}

#[tokio::test]
async fn a_user_who_may_only_read_gets_no_lock_even_in_a_batch() {
    let space = with_logins();
    let prefix = format!("{}:", space.name);
    let grant = ["role", "grant-permission", "locks", "--prefix=true", "read"];
    space.etcdctl(&[&[AS_ROOT], &grant[..], &[&prefix]].concat());
    let locker = connect(&url_as(&space, "app:secret")).await;
    assert_eq!(locker.status(KEY).await.unwrap(), None);
    for result in join_all((0..50).map(|n| locker.lock(format!("{n}")).into_future())).await {
        assert_fails_with(result, ErrorKind::Config, "permission denied");
    }
    locker.shutdown().await;
}

#[tokio::test]
async fn an_expired_token_is_replaced_without_an_error() {
    let space = with_logins();
    let logins = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&logins);
    let locker = builder(&space.url()).credentials(move || {
        counted.fetch_add(1, SeqCst);
        async { Ok(Credentials::new("app", "secret")) }
    });
    let locker = locker.connect().await.unwrap();
    for _ in 0..20 {
        assert_free(&locker, KEY).await;
    }
    assert!(logins.load(SeqCst) < 10, "it logs in for every request");
    let mut held = Some(locker.lock(KEY).await.unwrap());
    logins.store(0, SeqCst);
    // The server's tokens last for 2 s after their last use, so only a pause lets one expire.
    eventually_slow("the locker logs in again", async || {
        tokio::time::sleep(Duration::from_secs(4)).await;
        held.take().unwrap().release().await.unwrap();
        held = Some(locker.lock(KEY).wait(Duration::ZERO).await.unwrap());
        logins.load(SeqCst) > 0
    })
    .await;
    held.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn a_holder_and_a_waiter_go_on_when_the_password_in_the_file_changes() {
    let space = with_logins();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "secret\n").unwrap();
    let url = url_as(&space, "app") + &format!("&password_file={}", file.path().display());
    let locker = connect(&url).await;
    let held = locker.lock(KEY).ttl(SHORT_TTL * 2).await.unwrap();
    let waiter = queue_up(&connect(&url).await, KEY);
    waiters_reach(&locker, KEY, 1).await;

    // This ends every token of the user.
    let mut change = space.etcdctl_command();
    change.args([AS_ROOT, "user", "passwd", "app", "--interactive=false"]);
    let mut change = distlock_test_support::TestProcess::of(&mut change);
    change.tell("changed");
    change.says("Password updated").await;
    std::fs::write(&file, "changed\n").unwrap();
    assert_outlasts(&held, SHORT_TTL * 2).await;
    held.release().await.unwrap();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    next.release().await.unwrap();
}

#[tokio::test]
async fn a_login_can_be_set_up_before_the_server_demands_it() {
    let space = Store::Etcd.alone();
    let locker = connect(&url_as(&space, "app:secret")).await;
    let held = locker.lock(KEY).await.unwrap();
    require_login(&space, "app");
    held.release().await.unwrap();
}

fn tls_url(space: &Space, host: &str, options: &str) -> String {
    let (port, name) = (space.address().port(), &space.name);
    format!("etcds://{host}:{port}?prefix={name}:&{options}")
}

#[tokio::test]
async fn tls_carries_locks_and_watches_and_a_certificate_can_be_the_login() {
    let files = Certificates::generate();
    let space = Store::Etcd.with_tls(&files);
    require_login(&space, "client");
    let url = tls_url(&space, "127.0.0.1", &files.url_options());
    let (locker, peer) = (connect(&url).await, connect(&url).await);
    let held = locker.lock(KEY).await.unwrap();
    assert_busy(&peer, KEY).await;
    let waiter = queue_up(&peer, KEY);
    waiters_reach(&locker, KEY, 1).await;
    held.release().await.unwrap();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    next.release().await.unwrap();
}

#[tokio::test]
async fn tls_checks_the_issuer_and_the_name_unless_it_is_told_not_to() {
    let (files, other) = (Certificates::generate(), Certificates::generate());
    let space = Store::Etcd.with_tls(&files);
    let own = format!("cert={}&key={}", files.cert("client"), files.key("client"));
    let trusted = files.url_options();
    for (host, options) in [
        ("localhost", format!("{trusted}&tls_name=127.0.0.1")),
        ("localhost", format!("{own}&tls_verify=off")),
    ] {
        assert_free(&connect(&tls_url(&space, host, &options)).await, KEY).await;
    }
    for (host, options, cause) in [
        ("localhost", trusted, "tls_name"),
        (
            "127.0.0.1",
            format!("{own}&ca={}", other.ca()),
            "certificate",
        ),
        ("127.0.0.1", own, "certificate"),
        ("127.0.0.1", format!("ca={}", files.ca()), "cert= and key="),
    ] {
        assert_connect_fails(&tls_url(&space, host, &options), ErrorKind::Config, cause).await;
    }
    assert_connect_fails(&space.url(), ErrorKind::Unavailable, "write etcds://").await;
}
