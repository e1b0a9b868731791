//! What locks cost the server: keys, requests, connections and subscriptions.

use std::time::Duration;

use distlock::Locker;
use distlock_test_support::{RedisServer, assert_free, eventually, queue_up, soon, waiters_reach};
use futures_util::future::join_all;
use tokio::task::{JoinSet, yield_now};

use crate::rig::{KEY, Rig, SHORT_TTL, STORED, connect, server_empties, traffic_stops};

#[tokio::test]
async fn a_lock_is_one_string_under_the_prefix() {
    let server = RedisServer::start();
    for (query, stored) in [
        ("", STORED),
        ("?prefix=a:", "a:coupon:7"),
        ("?prefix=", KEY),
    ] {
        let locker = Locker::connect(format!("{}{query}", server.url())).await;
        let guard = locker.unwrap().lock(KEY).await.unwrap();
        assert_eq!(server.keys(), [stored]);
        assert!(server.get(stored).unwrap().starts_with(b"dl1:"));
        assert!((1..=30_000).contains(&server.pttl(stored)));
        guard.release().await.unwrap();
    }
}

#[tokio::test]
async fn helper_keys_have_the_prefix_expire_and_are_no_text() {
    let rig = Rig::start().await;
    let guard = rig.direct.lock(KEY).await.unwrap();
    guard.fence().await.unwrap();
    let _waiter = queue_up(&rig.faulty, KEY);
    waiters_reach(&rig.direct, KEY, 1).await;

    let mut helpers = rig.server.raw_keys();
    helpers.retain(|key| key != STORED.as_bytes());
    assert!(!helpers.is_empty());
    for key in helpers {
        let shown = key.escape_ascii();
        assert!(key.starts_with(STORED.as_bytes()), "{shown}");
        assert!(rig.server.pttl(&key) > 0, "{shown}");
        assert!(str::from_utf8(&key).is_err(), "{shown} could be a lock");
    }
}

#[tokio::test]
async fn an_uncontended_call_is_two_requests_and_re_entry_is_none() {
    let rig = Rig::start().await;
    // Each request is one read on the server, and so is the question.
    let reads = || {
        let stats: redis::InfoDict = rig.server.query(&["INFO", "stats"]);
        stats.get::<usize>("total_reads_processed").unwrap()
    };
    let before = reads();
    let body = |_| assert_free(&rig.faulty, KEY);
    rig.faulty.lock(KEY).run(body).await.unwrap();
    assert_eq!(reads() - before - 1, 2);
}

#[tokio::test]
async fn many_tasks_of_one_process_are_one_waiter_on_the_server() {
    let rig = Rig::start().await;
    let _guard = rig.direct.lock(KEY).await.unwrap();
    let _waiters = [(); 20].map(|()| queue_up(&rig.faulty, KEY));
    waiters_reach(&rig.faulty, KEY, 20).await;
    waiters_reach(&rig.direct, KEY, 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn thousands_of_calls_aborted_at_random_leave_no_key_and_no_traffic() {
    let rig = Rig::start().await;
    let mut random = fastrand::Rng::with_seed(2714);
    let mut finished = 0;
    for _ in 0..30 {
        let mut tasks = JoinSet::new();
        for _ in 0..100 {
            let locker = [&rig.faulty, &rig.direct][random.usize(..2)].clone();
            let key = format!("job:{}", random.u8(..30));
            tasks.spawn(async move {
                let call = locker.lock(key).ttl(SHORT_TTL).run(|_| yield_now());
                call.await.unwrap();
            });
        }
        // The rest are then waiting, acquiring, running or releasing.
        for _ in 0..random.usize(..100) {
            tasks.join_next().await.unwrap().unwrap();
            finished += 1;
        }
        tasks.shutdown().await;
    }
    assert!(finished > 1000);
    server_empties(&rig.server).await;
    traffic_stops(&rig.server).await;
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
async fn a_dropped_locker_closes_its_connections() {
    let server = RedisServer::start();
    let locker = connect(&server.url()).await;
    drop(locker.lock(KEY).await.unwrap());
    drop(locker);
    server_empties(&server).await;
    eventually("all are closed", async || server.connections() == 0).await;
}
