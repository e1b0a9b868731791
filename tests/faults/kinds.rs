//! Readers, permits, several keys and `min_hold`, when holders die or keys vanish.

use std::time::Duration;

use distlock::ErrorKind;
use distlock_test_support::{
    LONG, RedisServer, assert_busy, assert_fails, assert_free, assert_freed, eventually, soon,
    waiters_reach,
};

use crate::rig::{KEY, Rig, SHORT_TTL, STORED, connect, server_empties};
use crate::worker;

#[tokio::test]
async fn a_killed_reader_expires_alone() {
    let server = RedisServer::start();
    let locker = connect(&server.url()).await;
    let mut dead = worker::holder_with(&server.url(), SHORT_TTL, "shared");
    dead.says("holding").await;
    let alive = locker.lock(KEY).shared().ttl(SHORT_TTL).await.unwrap();
    dead.process.kill();

    assert_fails(locker.lock(KEY).wait(SHORT_TTL * 2).await, ErrorKind::Busy);
    alive.release().await.unwrap();
    // The living reader's renewals did not keep the dead one's lease.
    assert_free(&locker, KEY).await;
    server_empties(&server).await;
}

#[tokio::test]
async fn a_killed_holders_permit_comes_back() {
    let server = RedisServer::start();
    let locker = connect(&server.url()).await;
    let mut dead = worker::holder_with(&server.url(), SHORT_TTL, "permits");
    dead.says("holding").await;
    let take = || locker.lock(KEY).permits(worker::PERMITS);
    let alive = take().await.unwrap();
    assert_fails(take().wait(Duration::ZERO).await, ErrorKind::Busy);

    dead.process.kill();
    let next = take().await.unwrap();
    assert_fails(take().wait(Duration::ZERO).await, ErrorKind::Busy);
    assert!(alive.is_held() && next.is_held());
}

#[tokio::test]
async fn a_killed_or_frozen_writer_in_the_queue_does_not_keep_readers_out() {
    let server = RedisServer::start();
    let locker = connect(&server.url()).await;
    let _first = locker.lock(KEY).shared().await.unwrap();
    let frozen = worker::holder(&server.url(), LONG);
    let mut dead = worker::holder(&server.url(), LONG);
    waiters_reach(&locker, KEY, 2).await;
    let read = || locker.lock(KEY).shared();
    assert_fails(read().wait(Duration::ZERO).await, ErrorKind::Busy);

    frozen.process.freeze();
    dead.process.kill();
    assert!(read().await.unwrap().is_held());
}

#[tokio::test]
async fn min_hold_outlasts_a_killed_process_and_its_ttl() {
    let server = RedisServer::start();
    let dir = tempfile::tempdir().unwrap();
    for url in [server.url(), format!("file://{}", dir.path().display())] {
        let mut job = worker::holder_with(&url, SHORT_TTL, "min_hold");
        job.says("holding").await;
        job.process.kill();
        let late = connect(&url).await.lock(KEY).wait(SHORT_TTL * 2);
        assert_fails(late.await, ErrorKind::Busy);
    }
}

#[tokio::test]
async fn a_renewal_does_not_shorten_min_hold() {
    let rig = Rig::start().await;
    let guard = rig.direct.lock(KEY).ttl(SHORT_TTL).min_hold(LONG).await;
    let before = rig.server.script_calls();
    eventually("it is renewed", async || rig.server.script_calls() > before).await;
    let status = rig.direct.status(KEY).await.unwrap().unwrap();
    assert!(status.time_left.unwrap() > LONG / 2, "{status:?}");
    guard.unwrap().release().await.unwrap();
    assert_busy(&rig.faulty, KEY).await;
}

#[tokio::test]
async fn the_loss_of_one_key_is_the_loss_of_the_lease_and_frees_the_rest() {
    let rig = Rig::start().await;
    let request = rig.direct.lock_all(["a", "b", "c"]).ttl(SHORT_TTL);
    let call = request.run(|_| async {
        rig.server.run(&["DEL", "lock:b"]);
        std::future::pending::<()>().await;
    });
    let error = assert_fails(soon("the call ends", call).await, ErrorKind::Lost);
    assert_eq!(error.key(), Some("b"));
    assert!(!rig.server.exists("lock:a") && !rig.server.exists("lock:c"));
}

#[tokio::test]
async fn a_call_dropped_between_two_keys_frees_the_first() {
    let rig = Rig::start().await;
    let _second = rig.direct.lock("b").await.unwrap();
    let call = tokio::spawn(rig.faulty.lock_all(["b", "a"]).into_future());
    waiters_reach(&rig.direct, "b", 1).await;
    assert_busy(&rig.direct, "a").await;
    call.abort();
    assert_freed(&rig.direct, "a").await;
}

#[tokio::test]
async fn a_reader_renews_on_a_full_server() {
    let rig = Rig::start().await;
    let reader = rig.direct.lock(KEY).shared().ttl(SHORT_TTL).await.unwrap();
    rig.server.run(&["CONFIG", "SET", "maxmemory", "1"]);
    let loss = tokio::time::timeout(SHORT_TTL * 3 / 2, reader.lost()).await;
    assert!(loss.is_err(), "the lease was lost");
    reader.release().await.unwrap();
}

#[tokio::test]
async fn a_key_that_came_free_unannounced_is_taken_at_the_end_of_the_wait() {
    let rig = Rig::start().await;
    let _holder = rig.direct.lock(KEY).await.unwrap();
    // The refusal is kept back until the key is gone. The wait ends before the next poll.
    rig.proxy.hold_replies();
    let call = rig
        .faulty
        .lock(KEY)
        .shared()
        .wait(Duration::from_millis(400));
    let call = tokio::spawn(call.into_future());
    waiters_reach(&rig.direct, KEY, 1).await;
    rig.server.run(&["DEL", STORED]);
    rig.proxy.heal();
    assert!(call.await.unwrap().unwrap().is_held());
}

#[tokio::test]
async fn the_min_hold_of_several_keys_is_stored_once_all_are_held_and_not_before() {
    let rig = Rig::start().await;
    let second = rig.direct.lock("b").await.unwrap();
    let request = rig
        .faulty
        .lock_all(["a", "b"])
        .ttl(SHORT_TTL)
        .min_hold(LONG);
    let call = tokio::spawn(request.into_future());
    let left = || Duration::from_millis(rig.server.pttl("lock:a").try_into().unwrap_or(u64::MAX));
    eventually("the first is held", async || rig.server.exists("lock:a")).await;
    assert!(left() <= SHORT_TTL);
    second.release().await.unwrap();
    let _both = call.await.unwrap().unwrap();
    assert!(left() > LONG / 2);
}
