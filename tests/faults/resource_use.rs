//! What locks cost the server: keys, requests, connections and subscriptions.

use distlock::Locker;
use distlock_test_support::{LONG, RedisServer, assert_free, eventually, queue_up, waiters_reach};
use tokio::task::{JoinSet, yield_now};

use crate::fixture::{
    Fixture, KEY, SHORT_TTL, STORED_KEY, connect, wait_for_empty_server, wait_until_renewals_stop,
};

#[tokio::test]
async fn a_lock_is_one_string_under_the_prefix() {
    let server = RedisServer::start();
    for (query, stored) in [
        ("", STORED_KEY),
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
async fn auxiliary_keys_have_the_prefix_and_an_expiry_and_are_not_utf8() {
    let fx = Fixture::start().await;
    let guard = fx.direct.lock(KEY).await.unwrap();
    guard.fence().await.unwrap();
    let _waiter = queue_up(&fx.faulty, KEY);
    waiters_reach(&fx.direct, KEY, 1).await;

    let mut auxiliary = fx.server.raw_keys();
    auxiliary.retain(|key| key != STORED_KEY.as_bytes());
    assert!(!auxiliary.is_empty());
    for key in auxiliary {
        let shown = key.escape_ascii();
        assert!(key.starts_with(STORED_KEY.as_bytes()), "{shown}");
        assert!(fx.server.pttl(&key) > 0, "{shown}");
        assert!(str::from_utf8(&key).is_err(), "{shown} could be a lock");
    }
}

#[tokio::test]
async fn an_uncontended_call_is_two_requests_and_re_entry_is_none() {
    let fx = Fixture::start().await;
    // Each request is one read on the server, and so is the `INFO` that returns the count.
    let reads = || {
        let stats: redis::InfoDict = fx.server.query(&["INFO", "stats"]);
        stats.get::<usize>("total_reads_processed").unwrap()
    };
    let before = reads();
    let body = |_| assert_free(&fx.faulty, KEY);
    fx.faulty.lock(KEY).run(body).await.unwrap();
    assert_eq!(reads() - before - 1, 2);
}

#[tokio::test]
async fn many_tasks_of_one_process_are_one_waiter_on_the_server() {
    let fx = Fixture::start().await;
    let _guard = fx.direct.lock(KEY).await.unwrap();
    let _waiters = [(); 20].map(|()| queue_up(&fx.faulty, KEY));
    waiters_reach(&fx.faulty, KEY, 20).await;
    waiters_reach(&fx.direct, KEY, 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn thousands_of_calls_aborted_at_random_leave_no_key_and_no_traffic() {
    let fx = Fixture::start().await;
    let mut random = fastrand::Rng::with_seed(2714);
    let mut finished = 0;
    for _ in 0..30 {
        let mut tasks = JoinSet::new();
        for _ in 0..100 {
            let locker = [&fx.faulty, &fx.direct][random.usize(..2)].clone();
            let key = format!("job:{}", random.u8(..30));
            // A key that is left behind shows only with the long `ttl`, and a renewal that goes on
            // shows only with the short one.
            let ttl = if random.bool() { LONG } else { SHORT_TTL };
            tasks.spawn(async move {
                let call = locker.lock(key).ttl(ttl).run(|_| yield_now());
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
    wait_for_empty_server(&fx.server).await;
    wait_until_renewals_stop(&fx.server).await;
}

#[tokio::test]
async fn a_dropped_locker_closes_its_connections() {
    let server = RedisServer::start();
    let locker = connect(&server.url()).await;
    drop(locker.lock(KEY).await.unwrap());
    drop(locker);
    wait_for_empty_server(&server).await;
    eventually("all are closed", async || server.connections() == 0).await;
}
