//! Separate OS processes that contend for a lock, are killed or are frozen.

use std::time::Duration;

use distlock::ErrorKind;
use distlock_test_support::{
    LONG, RedisServer, assert_busy, assert_fails, assert_freed, eventually, queue_up, soon,
    waiters_reach,
};
use tempfile::TempDir;

use crate::fixture::{Fixture, KEY, SHORT_TTL, connect, wait_for_empty_server};
use crate::worker::{self, INCREMENTS};

fn directory() -> (TempDir, String) {
    let dir = tempfile::tempdir().unwrap();
    let url = format!("file://{}", dir.path().display());
    (dir, url)
}

async fn four_processes_lose_no_update(url: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "0").unwrap();
    let mut workers = [(); 4].map(|()| worker::counter(url, file.path()));
    for worker in &workers {
        worker.says("ready").await;
    }
    for worker in &mut workers {
        worker.tell("go");
    }
    for worker in &workers {
        worker.says("done").await;
    }
    let total = std::fs::read_to_string(&file).unwrap();
    assert_eq!(total, (4 * INCREMENTS).to_string());
}

#[tokio::test]
async fn four_processes_lose_no_update_on_redis() {
    let server = RedisServer::start();
    four_processes_lose_no_update(&server.url()).await;
    wait_for_empty_server(&server).await;
}

#[tokio::test]
async fn four_processes_lose_no_update_on_files() {
    let (_dir, url) = directory();
    four_processes_lose_no_update(&url).await;
}

async fn a_killed_holders_lock_goes_to_the_waiter(url: &str, ttl: Duration) {
    let locker = connect(url).await;
    let mut holder = worker::holder(url, ttl);
    holder.says("holding").await;
    assert_busy(&locker, KEY).await;
    let status = locker.status(KEY).await.unwrap().unwrap();
    assert_eq!(status.holder.unwrap().pid, holder.process.pid());
    assert!(status.time_left.is_none_or(|left| left <= ttl));

    let waiter = queue_up(&locker, KEY);
    waiters_reach(&locker, KEY, 1).await;
    holder.process.kill();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    next.release().await.unwrap();
}

#[tokio::test]
async fn a_killed_holders_lock_expires_on_redis() {
    let server = RedisServer::start();
    a_killed_holders_lock_goes_to_the_waiter(&server.url(), SHORT_TTL).await;
    wait_for_empty_server(&server).await;
}

#[tokio::test]
async fn a_killed_holders_file_lock_is_free_without_waiting_for_the_ttl() {
    let (_dir, url) = directory();
    a_killed_holders_lock_goes_to_the_waiter(&url, LONG).await;
}

#[tokio::test]
async fn a_killed_holders_file_does_not_count_as_a_lock() {
    let (_dir, url) = directory();
    let mut holder = worker::holder(&url, LONG);
    holder.says("holding").await;
    holder.process.kill();
    assert!(connect(&url).await.status(KEY).await.unwrap().is_none());
}

#[tokio::test]
async fn a_holder_frozen_past_its_ttl_does_not_go_on() {
    let fx = Fixture::start().await;
    let mut holder = worker::holder(&fx.server.url(), SHORT_TTL);
    holder.says("holding").await;
    holder.process.freeze();
    let successor = fx.acquire_next().await;

    // The input that its body waits for is already there when the process resumes.
    holder.tell("go");
    holder.process.thaw();
    holder.says("shut down").await;
    assert!(holder.has_said("failed Lost"));
    assert!(!holder.has_said("went on"));
    successor.assert_untouched(&fx.server).await;
}

#[tokio::test]
async fn a_frozen_holder_keeps_its_file_lock() {
    let ttl = Duration::from_millis(200);
    let (_dir, url) = directory();
    let locker = connect(&url).await;
    let mut holder = worker::holder(&url, ttl);
    holder.says("holding").await;
    holder.process.freeze();
    assert_fails(locker.lock(KEY).wait(ttl * 3).await, ErrorKind::Busy);

    holder.process.thaw();
    holder.tell("go");
    holder.says("done").await;
    assert_freed(&locker, KEY).await;
}

#[tokio::test]
async fn a_killed_waiter_does_not_delay_the_next() {
    let server = RedisServer::start();
    let locker = connect(&server.url()).await;
    let guard = locker.lock(KEY).await.unwrap();
    let mut dead = worker::holder(&server.url(), LONG);
    waiters_reach(&locker, KEY, 1).await;
    let next = worker::holder(&server.url(), LONG);
    waiters_reach(&locker, KEY, 2).await;

    let channels = server.channels();
    dead.process.kill();
    eventually("the server notices", async || server.channels() < channels).await;

    // The release itself must skip the dead waiter, without waiting for anything to expire.
    guard.release().await.unwrap();
    let status = locker.status(KEY).await.unwrap().unwrap();
    assert_eq!(status.holder.unwrap().pid, next.process.pid());
    next.says("holding").await;
}

#[tokio::test]
async fn a_frozen_waiter_is_skipped_and_does_not_act_on_its_old_grant() {
    let fx = Fixture::start().await;
    let guard = fx.direct.lock(KEY).await.unwrap();
    let frozen = worker::holder(&fx.server.url(), LONG);
    waiters_reach(&fx.direct, KEY, 1).await;
    frozen.process.freeze();
    guard.release().await.unwrap();
    let successor = fx.acquire_next().await;

    frozen.process.thaw();
    waiters_reach(&fx.direct, KEY, 1).await;
    assert!(!frozen.has_said("holding"));
    successor.assert_untouched(&fx.server).await;
    frozen.says("holding").await;
}

#[tokio::test]
async fn a_killed_holder_and_its_killed_waiter_leave_only_keys_that_expire() {
    let server = RedisServer::start();
    let locker = connect(&server.url()).await;
    let holder = worker::holder(&server.url(), SHORT_TTL);
    holder.says("holding").await;
    let waiter = worker::holder(&server.url(), SHORT_TTL);
    waiters_reach(&locker, KEY, 1).await;

    let mut keys = server.raw_keys();
    assert!(keys.len() > 1, "expected the lock and its wait queue");
    drop((waiter, holder));
    keys.extend(server.raw_keys());
    for key in keys {
        assert_ne!(server.pttl(&key), -1, "{}", key.escape_ascii());
    }
    assert_freed(&locker, KEY).await;
}
