//! The limit on the number of session locks, on MySQL and PostgreSQL.
//!
//! This is a binary of its own because a process has only one background thread. In a debug build these
//! locks keep it so busy that it would renew the short leases of other tests too late.
#![cfg(feature = "stores")]

use std::time::Duration;

use distlock::{Error, ErrorKind, Guard, Locker};
use distlock_test_support::{
    KEY, Proxy, Space, Store, assert_busy, assert_fails_with, assert_free, builder, connect,
    eventually, past, soon,
};
use futures_util::future::{join_all, try_join_all};
use futures_util::{FutureExt, StreamExt, stream};
use tokio_postgres::{Client, NoTls};

const MYSQL_LIMIT: usize = 16_000;

/// Four thirds of the nominal size of the lock table of [`small_postgres`].
const SMALL_LIMIT: usize = 4293;

const SHORT_TTL: Duration = Duration::from_secs(4);

/// The test server allows 322 processes.
fn postgres_with(max_locks_per_transaction: u32) -> Space {
    let space = Store::Postgres.alone();
    let setting = format!("max_locks_per_transaction = {max_locks_per_transaction}");
    space.sql(&format!("ALTER SYSTEM SET {setting}"));
    // Its workers would take and free entries of the lock table at times of their own.
    space.sql("ALTER SYSTEM SET autovacuum = off");
    space.restart();
    space
}

fn small_postgres() -> Space {
    postgres_with(10)
}

async fn application(space: &Space) -> Client {
    let (client, connection) = tokio_postgres::connect(&space.url(), NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

/// It waits for ever, so a refusal that was retried would never be returned.
async fn lock(locker: &Locker, key: String) -> Result<Guard, Error> {
    locker.lock(key).wait_forever().await
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>) -> String {
    assert_fails_with(result, ErrorKind::Config, "table=")
}

/// Asks for `count` keys, and returns those that were granted. The others must have been refused.
async fn take(locker: &Locker, name: &str, count: usize) -> Vec<Guard> {
    let acquires = stream::iter(0..count).map(|n| lock(locker, format!("{name}:{n}")));
    let results: Vec<_> = acquires.buffer_unordered(256).collect().await;
    let (granted, refused): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
    refused.into_iter().for_each(|it| drop(assert_refused(it)));
    granted.into_iter().flatten().collect()
}

async fn release_all(guards: impl IntoIterator<Item = Guard>) {
    let releases = guards.into_iter().map(Guard::release);
    try_join_all(releases).await.unwrap();
}

/// `held` must have used up the limit.
async fn assert_room_comes_back(space: &Space, locker: &Locker, mut held: Vec<Guard>) {
    release_all(held.drain(..100)).await;
    for n in 0..100 {
        let cancelled = lock(locker, format!("cancelled:{n}")).now_or_never();
        drop(cancelled);
    }
    eventually("the cancelled calls have left no lock", async || {
        let more = take(locker, "more", 150).await;
        let count = more.len();
        release_all(more).await;
        assert!(count <= 100, "{count} locks");
        count == 100
    })
    .await;
    assert!(held.iter().all(|guard| guard.is_held()));

    space.kill_sessions();
    soon("the leases are lost", held[0].lost()).await;
    eventually("the sessions end", async || space.sessions().is_empty()).await;
    assert_eq!(take(locker, "again", 500).await.len(), 500);
}

#[tokio::test]
async fn mysql_refuses_a_lock_past_the_limit_of_its_locker() {
    let space = Store::MySql.shared();
    let (locker, peer) = (connect(&space.url()).await, connect(&space.url()).await);
    let held = take(&locker, "job", MYSQL_LIMIT + 300).await;
    assert_eq!(held.len(), MYSQL_LIMIT);
    assert!(assert_refused(lock(&locker, KEY.into()).await).contains("16000"));
    assert_busy(&peer, "job:0").await;
    assert_free(&peer, KEY).await;
    assert_room_comes_back(&space, &locker, held).await;
}

#[tokio::test]
async fn postgres_has_one_limit_for_all_lockers_which_leaves_room_for_the_application() {
    let space = small_postgres();
    let (locker, peer) = (connect(&space.url()).await, connect(&space.url()).await);
    let of_peer = take(&peer, "peer", 2000).await;
    let held = take(&locker, "job", 3000).await;
    // Each of the two sessions also holds the lock that identifies it.
    assert_eq!((of_peer.len(), held.len()), (2000, SMALL_LIMIT - 2002));
    assert!(assert_refused(lock(&locker, KEY.into()).await).contains("4293"));

    let many_locks = "SELECT pg_advisory_xact_lock(n) FROM generate_series(1, 2000) AS n";
    let application = application(&space).await;
    application.simple_query(many_locks).await.unwrap();
    drop(application);
    assert_room_comes_back(&space, &locker, held).await;
}

#[tokio::test]
async fn postgres_has_room_after_lockers_have_raced_for_it_and_for_one_that_needs_little() {
    let space = small_postgres();
    let url = space.url();
    let lockers = join_all((0..8).map(|_| connect(&url))).await;
    let racing = lockers.iter().enumerate();
    let racing = racing.map(async |(n, locker)| take(locker, &n.to_string(), 1000).await);
    let held = join_all(racing).await;
    let count: usize = held.iter().map(Vec::len).sum();
    let expected = SMALL_LIMIT - 8..SMALL_LIMIT * 4 / 3;
    assert!(expected.contains(&count), "{count} locks");
    assert_eq!(take(&connect(&url).await, "few", 100).await.len(), 64);
}

/// With 24, the lock table is a little smaller than with the server's default settings.
#[tokio::test]
async fn postgres_has_room_for_the_largest_lock_all_and_frees_one_that_is_refused() {
    let space = postgres_with(24);
    let locker = connect(&space.url()).await;
    let keys = |name: &'static str, count| (0..count).map(move |n| format!("{name}:{n}"));
    let held = locker.lock_all(keys("job", 10_000)).wait_forever();
    let held = held.await.unwrap();
    assert_refused(locker.lock_all(keys("more", 500)).wait_forever().await);
    assert_eq!(space.locks().len(), 10_000);
    held.release().await.unwrap();
}

#[tokio::test]
async fn postgres_keeps_the_limit_for_a_user_who_may_not_count_the_locks() {
    let space = small_postgres();
    space.sql("REVOKE SELECT ON pg_locks FROM PUBLIC");
    let locker = connect(&space.url()).await;
    assert_eq!(take(&locker, "job", 4500).await.len(), SMALL_LIMIT);
}

#[tokio::test]
async fn a_lock_table_that_the_application_has_filled_gives_the_same_refusal_and_costs_no_lease() {
    let space = small_postgres();
    let locker = connect(&space.url()).await;
    let held = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    let application = application(&space).await;
    let fill = "SELECT pg_advisory_lock(n) FROM generate_series(1, 100000) AS n";
    application.simple_query(fill).await.unwrap_err();

    // The fences share their statements with acquires that fail.
    for n in 0..20 {
        let (refused, fence) = tokio::join!(lock(&locker, format!("job:{n}")), held.fence());
        assert!(assert_refused(refused).contains("out of shared memory"));
        assert_ne!(fence.unwrap(), 0);
    }
    assert_refused(builder(&space.url()).connect().await);
    tokio::time::sleep(past(SHORT_TTL)).await;
    assert!(held.is_held());

    let unlock = application.simple_query("SELECT pg_advisory_unlock_all()");
    unlock.await.unwrap();
    assert_eq!(space.locks().len(), 1);
    assert_free(&locker, "job:0").await;
    held.release().await.unwrap();
}

/// The acquires need at least 30 statements, which take longer than the `ttl` with this delay.
#[tokio::test]
async fn a_renewal_does_not_wait_behind_a_burst_of_acquires() {
    let space = Store::MySql.shared();
    let proxy = Proxy::start(space.address());
    let locker = connect(&space.url_via(proxy.address())).await;
    let held = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    proxy.delay(Duration::from_millis(80));
    let burst = (0..30 * 128).map(|n| tokio::spawn(locker.lock(format!("job:{n}")).into_future()));
    let burst = try_join_all(burst).await.unwrap();
    assert!(held.is_held() && burst.iter().all(Result::is_ok));
}
