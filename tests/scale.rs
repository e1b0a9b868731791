//! Ten thousand locks at once.
//!
//! These tests are in a binary of their own because a process has only one background thread. In a
//! debug build they keep it so busy that it would renew the short leases of other tests too late.

use std::time::Duration;

use distlock::{ErrorKind, Guard, Locker};
use distlock_test_support::{
    LONG, RedisServer, SLOW_WORK_TIMEOUT, assert_fails, builder, eventually_slow, past, soon,
    waiters_reach, within,
};
use futures_util::future::join_all;
use tokio::task::JoinHandle;
use tokio::time::sleep;

/// The `ttl` is above every time limit here, so that no test can pass because its keys expired.
async fn connect(url: &str) -> Locker {
    let builder = Locker::builder(url).ttl(SLOW_WORK_TIMEOUT * 10);
    builder.request_timeout(LONG).connect().await.unwrap()
}

fn spawn_acquire(locker: &Locker, key: &str) -> JoinHandle<Result<Guard, distlock::Error>> {
    tokio::spawn(locker.lock(key).wait_forever().into_future())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn waiting_on_ten_thousand_keys_takes_no_more_connections_and_leaves_nothing() {
    const KEYS: usize = 10_000;
    // Each of the two lockers has one for this runtime, and one for the background thread.
    const CONNECTIONS: usize = 4;
    let server = RedisServer::start();
    let (holder, waiting) = (connect(&server.url()).await, connect(&server.url()).await);
    // `DBSIZE` would also count expired keys that the server has not removed yet.
    let size = || server.query::<usize>(&["EVAL", "return #redis.call('KEYS', '*')", "0"]);
    let assert_bounded = || {
        assert!(server.connections() <= CONNECTIONS);
        assert!(server.channels() <= CONNECTIONS);
    };
    let size_reaches = async |expected| {
        let what = format!("the server has {expected} keys");
        eventually_slow(&what, async || size() == expected).await;
    };

    let keys = Vec::from_iter((0..KEYS).map(|n| format!("job:{n}")));
    let guards = join_all(keys.iter().map(|key| spawn_acquire(&holder, key))).await;
    let guards = Vec::from_iter(guards.into_iter().map(|it| it.unwrap().unwrap()));

    // The number of auxiliary keys of one wait queue is measured, so that the test does not fix it.
    let mut waiters = vec![spawn_acquire(&waiting, &keys[0])];
    waiters_reach(&holder, &keys[0], 1).await;
    eventually_slow("the wait queue is stored", async || size() > KEYS).await;
    let per_queue = size() - KEYS;
    waiters.extend(keys[1..].iter().map(|key| spawn_acquire(&waiting, key)));
    size_reaches(KEYS + KEYS * per_queue).await;
    assert_bounded();

    for cancelled in waiters.split_off(KEYS / 2) {
        cancelled.abort();
    }
    size_reaches(KEYS + KEYS / 2 * per_queue).await;
    assert_bounded();

    drop(guards);
    for acquired in within(
        "the other half acquires",
        SLOW_WORK_TIMEOUT,
        join_all(waiters),
    )
    .await
    {
        assert!(acquired.unwrap().unwrap().is_held());
    }
    size_reaches(0).await;
    assert_bounded();
}

#[tokio::test]
async fn ten_thousand_keys_are_acquired_and_one_more_is_invalid() {
    let server = RedisServer::start();
    let locker = connect(&server.url()).await;
    let keys = |count| (0..count).map(|n: u32| n.to_string());
    let error = assert_fails(locker.lock_all(keys(10_001)).await, ErrorKind::Invalid);
    assert!(error.to_string().contains("10000"), "{error}");
    assert_fails(locker.lock_all(keys(u32::MAX)).await, ErrorKind::Invalid);
    assert_fails(locker.lock_all(keys(0)).await, ErrorKind::Invalid);

    let all = locker.lock_all(keys(10_000)).wait_forever().await.unwrap();
    assert_eq!(server.query::<usize>(&["DBSIZE"]), 10_000);
    all.release().await.unwrap();
    assert_eq!(server.query::<usize>(&["DBSIZE"]), 0);
}

#[tokio::test]
async fn a_call_past_max_hold_does_not_wait_behind_ten_thousand_releases_in_an_outage() {
    const MAX_HOLD: Duration = Duration::from_secs(8);
    let server = RedisServer::start();
    let locker = builder(&server.url()).request_timeout(Duration::from_secs(2));
    let locker = locker.connect().await.unwrap();
    let mut guards = Vec::new();
    for batch in 0..100 {
        let lock = |n| locker.lock(format!("job:{batch}:{n}")).max_hold(MAX_HOLD);
        guards.extend(join_all((0..100).map(|n| lock(n).wait(LONG).into_future())).await);
    }
    server.pause();
    sleep(past(MAX_HOLD)).await;

    // The timers have begun the releases, which time out 512 at a time. The last one would get its
    // turn after about 40 s.
    let last = guards.pop().unwrap().unwrap();
    let result = soon("the release returns", last.release()).await;
    assert_fails(result, ErrorKind::Lost);
}
