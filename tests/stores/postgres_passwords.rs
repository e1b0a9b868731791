//! Passwords that change, on PostgreSQL.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use distlock::ErrorKind::{Config, Unavailable};
use distlock::{Credentials, Locker, LockerBuilder};
use distlock_test_support::{
    PgBouncer, ReservedPort, Space, Store, assert_busy, assert_fails_with, assert_free, builder,
    eventually, queue_up, soon, waiters_reach, with_option,
};

use crate::fixture::*;

fn without_password(url: &str) -> String {
    url.replace(":secret", "")
}

/// Changes the password on the server, and then calls `publish` with it.
async fn assert_survives_a_change(space: &Space, locker: Locker, publish: impl Fn(&str)) {
    let peer = connect(&space.url()).await;
    let held = locker.lock(KEY).await.unwrap();
    let theirs = peer.lock("other").await.unwrap();
    space.sql(&format!("ALTER ROLE {} PASSWORD 'second'", space.name));
    publish("second");

    // A waiter needs a new connection.
    let waiter = queue_up(&locker, "other");
    waiters_reach(&peer, "other", 1).await;
    theirs.release().await.unwrap();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    next.release().await.unwrap();
    assert_busy(&peer, KEY).await;
    held.release().await.unwrap();

    // While the source lags behind the server, a refused login counts as an outage.
    space.sql(&format!("ALTER ROLE {} PASSWORD 'third'", space.name));
    space.kill_sessions();
    eventually("they are gone", async || space.sessions().is_empty()).await;
    let refused = locker.lock(KEY).wait(Duration::ZERO).await;
    assert_fails_with(refused, Unavailable, "password authentication failed");
    publish("third");
    assert_free(&locker, KEY).await;
}

#[tokio::test]
async fn a_password_file_is_read_for_each_connection() {
    let space = Store::Postgres.shared();
    let file = tempfile::NamedTempFile::new().unwrap();
    let publish = |password: &str| std::fs::write(&file, format!("{password}\n")).unwrap();
    let option = format!("password_file={}", file.path().display());
    let url = with_option(&without_password(&space.url()), &option);
    publish("wrong");
    assert_connect_fails(&url, Config, "password authentication failed").await;
    publish("secret");
    assert_survives_a_change(&space, connect(&url).await, publish).await;
}

#[tokio::test]
async fn a_provider_is_asked_for_each_connection() {
    let space = Store::Postgres.shared();
    let password = Arc::new(Mutex::new("secret".to_owned()));
    let current = password.clone();
    let builder = builder(&without_password(&space.url())).credentials(move || {
        let password = current.lock().unwrap().clone();
        async { Ok(Credentials::new("", password)) }
    });
    let publish = |new: &str| *password.lock().unwrap() = new.to_owned();
    assert_survives_a_change(&space, builder.connect().await.unwrap(), publish).await;
}

fn with_provider(url: &str, user: &str, calls: &Arc<AtomicUsize>) -> LockerBuilder {
    let (credentials, calls) = (Credentials::new(user, "secret"), calls.clone());
    builder(url).credentials(move || {
        calls.fetch_add(1, Relaxed);
        std::future::ready(Ok(credentials.clone()))
    })
}

#[tokio::test]
async fn a_provider_is_asked_once_for_several_hosts_and_a_pooler() {
    let (space, nobody) = (Store::Postgres.shared(), ReservedPort::any());
    let pooler = PgBouncer::start(&space, "session", 2, "");
    let (nobody, pooler) = (nobody.address(), pooler.address());
    let url = format!("postgres://{nobody},{pooler}/{}", space.name);
    let calls = Arc::default();
    let builder = with_provider(&url, &space.name, &calls);
    assert_free(&builder.connect().await.unwrap(), KEY).await;
    assert_eq!(calls.load(Relaxed), 1);
}

#[tokio::test]
async fn a_providers_user_does_not_choose_the_database() {
    let space = Store::Postgres.shared();
    let url = format!("postgres://someone@{}", space.address());
    let builder = with_provider(&url, &space.name, &Arc::default());
    assert_fails_with(
        builder.connect().await,
        Config,
        "put the database in the URL",
    );
}

#[tokio::test]
async fn a_stalled_provider_is_not_blamed_on_a_host() {
    let space = Store::Postgres.shared();
    let url = space.url_via(format!("{0},{0}", space.address()));
    let builder = builder(&with_option(&url, "connect_timeout=1"));
    let builder = builder.request_timeout(SHORT_TIMEOUT);
    let stalled = builder.credentials(std::future::pending).connect().await;
    let message = assert_fails_with(stalled, Unavailable, "credentials provider");
    assert!(!message.contains("127.0.0.1"), "{message}");
}
