//! Ten thousand locks at once. They have a process of their own because there is one lease thread:
//! in a debug build they would keep it from the short leases of other tests.

use std::time::Duration;

use distlock::{ErrorKind, Locker};
use distlock_test_support::{LONG, RedisServer, assert_fails, queue_up, soon, waiters_reach};
use futures_util::future::join_all;

async fn connect(url: &str) -> Locker {
    let builder = Locker::builder(url).ttl(LONG).request_timeout(LONG);
    builder.connect().await.unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn waiting_on_ten_thousand_keys_takes_no_more_connections_and_leaves_nothing() {
    const KEYS: usize = 10_000;
    // Each of the two lockers has one for this runtime, and one for the lease thread.
    const CONNECTIONS: usize = 4;
    let server = RedisServer::start();
    let (holder, waiting) = (connect(&server.url()).await, connect(&server.url()).await);
    // Not DBSIZE, which counts expired keys until the server gets round to them.
    let size = || server.query::<usize>(&["EVAL", "return #redis.call('KEYS', '*')", "0"]);
    let assert_bounded = || {
        assert!(server.connections() <= CONNECTIONS);
        assert!(server.channels() <= CONNECTIONS);
    };
    // So many polls are slow to answer in a debug build, and this test is not about speed.
    let size_reaches = async |expected| {
        let poll = async {
            while size() != expected {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        let reached = tokio::time::timeout(Duration::from_secs(60), poll).await;
        assert!(reached.is_ok(), "{} keys, not {expected}", size());
    };

    let keys = Vec::from_iter((0..KEYS).map(|n| format!("job:{n}")));
    let guards = join_all(keys.iter().map(|key| queue_up(&holder, key))).await;

    // How many helper keys one queue takes is the library's business.
    let mut waiters = vec![queue_up(&waiting, &keys[0])];
    waiters_reach(&holder, &keys[0], 1).await;
    let per_queue = size() - KEYS;
    waiters.extend(keys[1..].iter().map(|key| queue_up(&waiting, key)));
    size_reaches(KEYS + KEYS * per_queue).await;
    assert_bounded();

    for cancelled in waiters.split_off(KEYS / 2) {
        cancelled.abort();
    }
    size_reaches(KEYS + KEYS / 2 * per_queue).await;
    assert_bounded();

    drop(guards);
    for acquired in soon("the other half acquires", join_all(waiters)).await {
        assert!(acquired.unwrap().is_held());
    }
    size_reaches(0).await;
    assert_bounded();
}

#[tokio::test]
async fn ten_thousand_keys_are_taken_and_one_more_is_refused() {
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
