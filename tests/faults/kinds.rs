//! Readers, permits, several keys and `min_hold`, when a holder is killed or a key is deleted.

use std::time::{Duration, Instant};

use distlock::ErrorKind;
use distlock_test_support::{
    LONG, RedisServer, assert_busy, assert_fails, assert_free, assert_freed, assert_outlasts,
    eventually, past, soon, waiters_reach,
};

use crate::fixture::{Fixture, KEY, SHORT_TTL, STORED_KEY, connect, wait_for_empty_server};
use crate::worker;

#[tokio::test]
async fn a_killed_reader_expires_alone() {
    let server = RedisServer::start();
    let locker = connect(&server.url()).await;
    let mut dead = worker::holder_with(&server.url(), SHORT_TTL, "shared");
    dead.says("holding").await;
    let alive = locker.lock(KEY).shared().ttl(SHORT_TTL).await.unwrap();
    dead.process.kill();

    // By the end of this wait the dead reader's lease has expired.
    let writer = locker.lock(KEY).wait(SHORT_TTL * 3 / 2);
    assert_fails(writer.await, ErrorKind::Busy);
    alive.release().await.unwrap();
    // The living reader's renewals did not keep the dead one's lease.
    assert_free(&locker, KEY).await;
    wait_for_empty_server(&server).await;
}

#[tokio::test]
async fn a_killed_holders_permit_comes_back() {
    let server = RedisServer::start();
    let locker = connect(&server.url()).await;
    let mut dead = worker::holder_with(&server.url(), SHORT_TTL, "permits");
    dead.says("holding").await;
    let acquire = || locker.lock(KEY).permits(worker::PERMITS);
    let alive = acquire().await.unwrap();
    assert_fails(acquire().wait(Duration::ZERO).await, ErrorKind::Busy);

    dead.process.kill();
    let next = acquire().await.unwrap();
    assert_fails(acquire().wait(Duration::ZERO).await, ErrorKind::Busy);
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
    let case = async |url: String| {
        let mut job = worker::holder_with(&url, SHORT_TTL, "min_hold");
        job.says("holding").await;
        job.process.kill();
        let late = connect(&url).await.lock(KEY).wait(past(SHORT_TTL));
        assert_fails(late.await, ErrorKind::Busy);
    };
    tokio::join!(
        case(server.url()),
        case(format!("file://{}", dir.path().display()))
    );
}

#[tokio::test]
async fn a_renewal_does_not_shorten_min_hold() {
    let fx = Fixture::start().await;
    let guard = fx.direct.lock(KEY).ttl(SHORT_TTL).min_hold(LONG).await;
    let before = fx.server.script_calls();
    eventually("it is renewed", async || fx.server.script_calls() > before).await;
    let status = fx.direct.status(KEY).await.unwrap().unwrap();
    assert!(status.time_left.unwrap() > LONG / 2, "{status:?}");
    guard.unwrap().release().await.unwrap();
    assert_busy(&fx.faulty, KEY).await;
}

#[tokio::test]
async fn the_loss_of_one_key_is_the_loss_of_the_lease_and_frees_the_rest() {
    let fx = Fixture::start().await;
    let request = fx.direct.lock_all(["a", "b", "c"]).ttl(SHORT_TTL);
    let call = request.run(|_| async {
        fx.server.run(&["DEL", "lock:b"]);
        std::future::pending::<()>().await;
    });
    let error = assert_fails(soon("the call ends", call).await, ErrorKind::Lost);
    assert_eq!(error.key(), Some("b"));
    assert!(!fx.server.exists("lock:a") && !fx.server.exists("lock:c"));
}

#[tokio::test]
async fn a_call_dropped_between_two_keys_frees_the_first() {
    let fx = Fixture::start().await;
    let _second = fx.direct.lock("b").await.unwrap();
    let call = tokio::spawn(fx.faulty.lock_all(["b", "a"]).into_future());
    waiters_reach(&fx.direct, "b", 1).await;
    assert_busy(&fx.direct, "a").await;
    call.abort();
    assert_freed(&fx.direct, "a").await;
}

#[tokio::test]
async fn a_reader_renews_on_a_full_server() {
    let fx = Fixture::start().await;
    let reader = fx.direct.lock(KEY).shared().ttl(SHORT_TTL).await.unwrap();
    fx.server.run(&["CONFIG", "SET", "maxmemory", "1"]);
    assert_outlasts(&reader, SHORT_TTL).await;
    reader.release().await.unwrap();
}

#[tokio::test]
async fn a_key_that_was_freed_without_a_notification_is_acquired_at_the_end_of_the_wait() {
    let fx = Fixture::start().await;
    let _holder = fx.direct.lock(KEY).await.unwrap();
    // The wait is shorter than the pause between two polls, so only a last try can find the key
    // free. The reply to the first try, which finds it held, is delayed until the key is gone.
    let (wait, start) = (Duration::from_millis(400), Instant::now());
    fx.proxy.hold_replies();
    let call = tokio::spawn(fx.faulty.lock(KEY).shared().wait(wait).into_future());
    waiters_reach(&fx.direct, KEY, 1).await;
    fx.server.run(&["DEL", STORED_KEY]);
    fx.proxy.heal();
    // This round trip ends after the first reply has been delivered.
    fx.faulty.status(KEY).await.unwrap();
    tokio::task::yield_now().await;
    let was_in_time = start.elapsed() < wait;

    match call.await.unwrap() {
        Ok(guard) => assert!(guard.is_held()),
        // On a stalled machine the first reply arrives after the wait, and is then the last one.
        Err(error) => assert!(error.kind() == ErrorKind::Busy && !was_in_time, "{error}"),
    }
}

#[tokio::test]
async fn the_min_hold_of_several_keys_is_stored_once_all_are_held_and_not_before() {
    let fx = Fixture::start().await;
    let second = fx.direct.lock("b").await.unwrap();
    let request = fx.faulty.lock_all(["a", "b"]).ttl(SHORT_TTL).min_hold(LONG);
    let call = tokio::spawn(request.into_future());
    let left = || Duration::from_millis(fx.server.pttl("lock:a").try_into().unwrap_or(u64::MAX));
    eventually("the first is held", async || fx.server.exists("lock:a")).await;
    assert!(left() <= SHORT_TTL);
    second.release().await.unwrap();
    let _both = call.await.unwrap().unwrap();
    assert!(left() > LONG / 2);
}
