//! What locks cost the server: keys, requests, connections and subscriptions.

use distlock::Locker;
use distlock_test_support::{RedisServer, assert_free, eventually, queue_up, waiters_reach};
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

#[tokio::test]
async fn a_dropped_locker_closes_its_connections() {
    let server = RedisServer::start();
    let locker = connect(&server.url()).await;
    drop(locker.lock(KEY).await.unwrap());
    drop(locker);
    server_empties(&server).await;
    eventually("all are closed", async || server.connections() == 0).await;
}
