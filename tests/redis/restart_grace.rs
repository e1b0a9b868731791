//! `restart_grace=`: a server that restarts empty grants nothing until its holders have had time
//! to restore their keys.

use std::time::{Duration, Instant};

use distlock::{ErrorKind, Guard, LockRequest, Locker};
use distlock_test_support::{
    Cluster, GroupOptions, LONG, RedisServer, RedlockGroup, SentinelGroup, as_acl_user,
    assert_busy, assert_fails, assert_free, eventually, soon, with_option,
};

use crate::fixture::*;

/// The grace period, and also the `ttl`. It outlasts a restart, plus the 2 s for which a restarted
/// cluster node rejects writes.
const GRACE: Duration = Duration::from_secs(6);

async fn connect(url: &str) -> Locker {
    let builder = Locker::builder(with_option(url, "restart_grace=6s"));
    builder.ttl(GRACE).wait(LONG).connect().await.unwrap()
}

type Kind = fn(LockRequest) -> LockRequest;
const EXCLUSIVE: &[Kind] = &[|lock| lock];
const ALL_KINDS: &[Kind] = &[|lock| lock, LockRequest::shared, |lock| lock.permits(1)];

/// The keys share a hash tag, so they are all in one cluster slot.
fn key(index: usize) -> String {
    format!("{{job}}:{index}")
}

async fn holders_outlive_an_empty_restart(url: &str, kinds: &[Kind], restart: impl FnOnce()) {
    let locker = connect(url).await;
    let mut held: Vec<(Guard, u64)> = Vec::new();
    for (index, kind) in kinds.iter().enumerate() {
        let guard = soon("the first grace ends", kind(locker.lock(key(index)))).await;
        let guard = guard.unwrap();
        let fence = guard.fence().await.unwrap();
        held.push((guard, fence));
    }
    let before_the_restart = Instant::now();
    restart();

    let newcomer = connect(url).await;
    for index in 0..kinds.len() {
        assert!(try_once(&newcomer, &key(index)).await.is_err());
    }
    let free = soon("the grace ends", newcomer.lock("{job}:free")).await;
    assert!(before_the_restart.elapsed() >= GRACE);
    free.unwrap().release().await.unwrap();

    for (index, (guard, fence)) in held.into_iter().enumerate() {
        let attempt = newcomer.lock(key(index)).wait(Duration::from_secs(1));
        assert_fails(attempt.await, ErrorKind::Busy);
        assert!(guard.fence().await.unwrap() > fence);
        guard.release().await.unwrap();
        let next = soon("it is free", newcomer.lock(key(index))).await.unwrap();
        assert!(next.fence().await.unwrap() > fence);
    }
}

async fn on_one_server(acl: &str, option: &str, kinds: &[Kind]) {
    // Permissions that are set at run time would be lost in the restart, so they go in an ACL file.
    let scratch = RedisServer::start();
    scratch.grant(acl);
    scratch.grant("Also for restart_grace and the eviction warning");
    let users: Vec<String> = scratch.query(&["ACL", "LIST"]);
    let user = users.iter().find(|it| it.starts_with("user locks"));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, user.unwrap()).unwrap();

    let server = RedisServer::builder().args(&["--aclfile", file.path().to_str().unwrap()]);
    let mut server = server.start();
    let url = with_option(&as_acl_user(&server.url()), option);
    holders_outlive_an_empty_restart(&url, kinds, || server.restart()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn holders_keep_their_locks_on_one_server() {
    on_one_server("With scripts", "scripts=on", ALL_KINDS).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn holders_keep_their_locks_without_scripts() {
    on_one_server("With scripts=off", "scripts=off", EXCLUSIVE).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn holders_keep_their_locks_in_redissons_layout() {
    on_one_server("With layout=redisson", "layout=redisson", EXCLUSIVE).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn holders_keep_their_locks_under_sentinel() {
    let mut group = SentinelGroup::start_with(&GroupOptions::steady());
    let (url, primary) = (group.url(), group.primary_index());
    holders_outlive_an_empty_restart(&url, ALL_KINDS, || group.servers[primary].restart()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn holders_keep_their_locks_on_a_cluster() {
    let mut cluster = Cluster::start();
    let (url, owner) = (cluster.url(), cluster.owner(cluster.slot("job")));
    holders_outlive_an_empty_restart(&url, ALL_KINDS, || cluster.restart(owner)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn holders_keep_their_locks_when_every_redlock_server_restarts() {
    let mut redlock = RedlockGroup::start(3);
    let url = redlock.url();
    let restart = || redlock.servers.iter_mut().for_each(RedisServer::restart);
    holders_outlive_an_empty_restart(&url, ALL_KINDS, restart).await;
}

async fn fence_release_and_force_release_work_in_the_grace(option: &str) {
    let mut server = RedisServer::start();
    let url = with_option(&server.url(), &format!("prefix=lock:&{option}"));
    let locker = connect(&url).await;
    let forced = soon("the grace ends", locker.lock(KEY)).await.unwrap();
    let released = locker.lock("released").await.unwrap();
    let kept = locker.lock("kept").min_hold(LONG).await.unwrap();
    server.restart();

    released.release().await.unwrap();
    kept.release().await.unwrap();
    forced.fence().await.unwrap();
    assert!(server.pttl("lock:kept") > GRACE.as_millis() as i64);
    assert!(locker.force_release(KEY).await.unwrap().is_some());
    assert_fails(forced.fence().await, ErrorKind::Lost);
    assert!(!server.exists(STORED_KEY) && !server.exists("lock:released"));
}

#[tokio::test(flavor = "multi_thread")]
async fn every_operation_of_a_holder_works_in_the_grace_with_scripts() {
    fence_release_and_force_release_work_in_the_grace("scripts=on").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_operation_of_a_holder_works_in_the_grace_without_scripts() {
    fence_release_and_force_release_work_in_the_grace("scripts=off").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_operation_of_a_holder_works_in_the_grace_in_redissons_layout() {
    fence_release_and_force_release_work_in_the_grace("layout=redisson").await;
}

#[tokio::test]
async fn a_new_server_is_unavailable_and_says_why() {
    let server = RedisServer::start();
    let url = with_option(&server.url(), "restart_grace=10min");
    let locker = crate::fixture::connect(&url).await;
    let attempt = try_once(&locker, KEY).await;
    assert_fails_with(attempt, ErrorKind::Unavailable, "restart_grace");
    assert_eq!(locker.status(KEY).await.unwrap(), None);
    assert_eq!(server.keys(), [""; 0]);

    let off = crate::fixture::connect(&with_option(&server.url(), "restart_grace=0s")).await;
    assert_free(&off, KEY).await;
}

#[tokio::test]
async fn kvrocks_grants_once_its_grace_is_over() {
    let server = RedisServer::kvrocks();
    let url = with_option(&server.url(), "restart_grace=3s");
    let locker = Locker::builder(url).ttl(SHORT_TTL).connect().await.unwrap();
    let mut guard = None;
    eventually("it grants", async || {
        guard = try_once(&locker, KEY).await.ok();
        guard.is_some()
    })
    .await;
    assert_busy(&locker, KEY).await;
    assert!(server.info("uptime_in_seconds").parse::<u32>().unwrap() >= 3);
}

#[tokio::test]
async fn a_ttl_above_the_grace_is_invalid_on_every_backend() {
    let server = RedisServer::start();
    let address = server.address();
    for url in [
        format!("redis://{address}"),
        format!("redis://{address}?scripts=off"),
        format!("redis://{address}?layout=redisson"),
        format!("redlock://{address}"),
    ] {
        let request = connect(&url).await.lock(KEY).ttl(GRACE * 2);
        assert_fails_with(request.await, ErrorKind::Invalid, "restart_grace (6s)");
    }
}

#[tokio::test]
async fn a_grace_that_is_malformed_or_cannot_be_enforced_is_a_config_error() {
    let server = RedisServer::start();
    for (grace, cause) in [("30", "unit"), ("", "unit"), ("-5s", "unit"), ("2y", "365")] {
        let url = with_option(&server.url(), &format!("restart_grace={grace}"));
        assert_config_error(&url, cause).await;
    }
    for grace in ["30%20s", "1m30s", "1.5s", "%20500ms"] {
        crate::fixture::connect(&with_option(
            &server.url(),
            &format!("restart_grace={grace}"),
        ))
        .await;
    }
    server.grant("With scripts");
    let url = with_option(&as_acl_user(&server.url()), "restart_grace=30s");
    assert_config_error(&url, "INFO").await;
}
