//! `redlock://` works while a majority of its servers does, and grants nothing without one.

use distlock::ErrorKind;
use distlock_test_support::{
    LONG, RedisServer, RedlockGroup, TEST_TIMEOUT, assert_busy, assert_fails, assert_free,
    eventually, queue_up, soon, waiters_reach,
};

use crate::fixture::*;

fn set_foreign_lock(server: &RedisServer) {
    server.run(&[
        "SET",
        STORED_KEY,
        "theirs",
        "PX",
        &LONG.as_millis().to_string(),
    ]);
}

async fn wait_for_copies(redlock: &RedlockGroup, count: usize) {
    let what = format!("{count} servers have the key");
    eventually(&what, async || redlock.copies(STORED_KEY) == count).await;
}

/// Asserts that acquiring, waiting, renewing, fencing and releasing all work, and that none of them
/// waits for a request to time out.
async fn assert_works(url: &str) {
    let (locker, peer) = (connect(url).await, connect(url).await);
    soon("the work is done", async {
        let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
        let fence = guard.fence().await.unwrap();
        assert_busy(&peer, KEY).await;
        let waiter = queue_up(&peer, KEY);
        waiters_reach(&peer, KEY, 1).await;
        assert_outlasts_its_ttl(&guard).await;
        guard.release().await.unwrap();
        let next = waiter.await.unwrap();
        assert!(next.fence().await.unwrap() > fence);
        next.release().await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn locks_work_with_one_server_of_three_stopped_from_the_start() {
    let mut redlock = RedlockGroup::start(3);
    redlock.servers[0].stop();
    assert_works(&redlock.url()).await;
}

#[tokio::test]
async fn locks_do_not_wait_for_one_server_of_three_that_hangs_from_the_start() {
    let redlock = RedlockGroup::start(3);
    redlock.servers[0].pause();
    assert_works(&redlock.url()).await;
}

#[tokio::test]
async fn a_server_that_hung_for_a_while_is_left_with_no_key() {
    let redlock = RedlockGroup::start(3);
    let locker = connect(&redlock.url()).await;
    let guard = locker.lock(KEY).await.unwrap();
    wait_for_copies(&redlock, 3).await;
    redlock.servers[0].pause();
    soon("the release ends", guard.release()).await.unwrap();
    for _ in 0..10 {
        soon("a lock is acquired and released", assert_free(&locker, KEY)).await;
    }
    redlock.servers[0].resume();
    wait_until_empty(|| redlock.keys()).await;
}

#[tokio::test]
async fn with_no_majority_it_is_unavailable_and_leaves_no_key() {
    let mut redlock = RedlockGroup::start(3);
    let locker = connect_with_short_timeout(&redlock.url()).await;
    redlock.servers[0].stop();
    redlock.servers[1].pause();
    assert_fails(try_once(&locker, KEY).await, ErrorKind::Unavailable);
    redlock.servers[1].stop();
    let attempt = try_once(&locker, KEY).await;
    assert_fails_with(attempt, ErrorKind::Unavailable, "majority");
    assert_fails(locker.status(KEY).await, ErrorKind::Unavailable);
    let late = try_connect(&redlock.url(), TEST_TIMEOUT).await;
    assert_fails_with(late, ErrorKind::Unavailable, "majority");
    wait_until_empty(|| redlock.keys()).await;

    redlock.servers[1].restart();
    assert_free(&locker, KEY).await;
}

#[tokio::test]
async fn a_minority_of_grants_is_busy_and_is_released() {
    let redlock = RedlockGroup::start(3);
    redlock.servers[..2].iter().for_each(set_foreign_lock);
    assert_busy(&connect(&redlock.url()).await, KEY).await;
    wait_until_empty(|| redlock.servers[2].keys()).await;
    assert_eq!(redlock.copies(STORED_KEY), 2);
}

#[tokio::test]
async fn half_of_an_even_number_is_not_a_majority() {
    let redlock = RedlockGroup::start(4);
    redlock.servers[..2].iter().for_each(set_foreign_lock);
    assert_busy(&connect(&redlock.url()).await, KEY).await;
}

#[tokio::test]
async fn a_stray_key_on_a_minority_neither_blocks_nor_is_touched() {
    let redlock = RedlockGroup::start(3);
    set_foreign_lock(&redlock.servers[0]);
    assert_works(&redlock.url()).await;
    assert_eq!(redlock.servers[0].get(STORED_KEY).unwrap(), b"theirs");
}

#[tokio::test]
async fn a_lease_is_lost_when_an_outage_takes_its_majority() {
    let mut redlock = RedlockGroup::start(3);
    let locker = connect(&redlock.url()).await;
    let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    redlock.servers[0].stop();
    redlock.servers[1].pause();
    soon("the lease is lost", guard.lost()).await;
}

#[tokio::test]
async fn a_lease_on_three_of_five_servers_is_lost_when_one_gets_another_holder() {
    let redlock = RedlockGroup::start(5);
    redlock.servers[3..].iter().for_each(set_foreign_lock);
    let locker = connect(&redlock.url()).await;
    let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    set_foreign_lock(&redlock.servers[0]);

    soon("the lease is lost", guard.lost()).await;
    assert_fails(guard.release().await, ErrorKind::Lost);
    wait_for_copies(&redlock, 3).await;
    assert_eq!(redlock.servers[0].get(STORED_KEY).unwrap(), b"theirs");
}

#[tokio::test]
async fn a_holder_of_three_in_five_restores_one_that_is_wiped_while_two_are_down() {
    let mut redlock = RedlockGroup::start(5);
    redlock.servers[3..].iter_mut().for_each(RedisServer::stop);
    let locker = connect(&redlock.url()).await;
    let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    redlock.servers[0].run(&["FLUSHALL"]);

    wait_for_copies(&redlock, 3).await;
    assert_outlasts_its_ttl(&guard).await;
    guard.release().await.unwrap();
    wait_until_empty(|| redlock.keys()).await;
}

#[tokio::test]
async fn a_lock_survives_a_rolling_restart() {
    let mut redlock = RedlockGroup::start(3);
    let locker = connect(&redlock.url()).await;
    let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    for index in 0..3 {
        wait_for_copies(&redlock, 3).await;
        redlock.servers[index].restart();
    }
    assert_outlasts_its_ttl(&guard).await;
    assert_busy(&connect(&redlock.url()).await, KEY).await;
}

#[tokio::test]
async fn a_key_that_a_majority_has_lost_is_not_restored() {
    let redlock = RedlockGroup::start(3);
    let locker = connect(&redlock.url()).await;
    let guard = locker.lock(KEY).ttl(FAILOVER_TTL).await.unwrap();
    wait_for_copies(&redlock, 3).await;
    for server in &redlock.servers[..2] {
        server.run(&["FLUSHALL"]);
    }
    soon("the lease is lost", guard.lost()).await;
    assert!(redlock.copies(STORED_KEY) < 2);
}

#[tokio::test]
async fn fencing_numbers_rise_when_the_server_with_the_fastest_clock_goes() {
    let mut redlock = RedlockGroup::start(3);
    redlock.servers[2].stop();
    let locker = connect(&redlock.url()).await;
    let fence = async || {
        locker
            .lock(KEY)
            .run(|lease| async move { lease.fence().await })
            .await
    };
    let first = fence().await.unwrap().unwrap();

    // Set the fence counter, which is the only key left, as a clock an hour ahead would have.
    let ahead = first + 3_600_000_000;
    let [counter] = &redlock.servers[0].raw_keys()[..] else {
        panic!("expected one key: {:?}", redlock.keys());
    };
    redlock.servers[0].execute::<()>(redis::cmd("SET").arg(counter).arg(ahead));
    let second = fence().await.unwrap().unwrap();
    assert!(second > ahead);

    redlock.servers[0].stop();
    redlock.servers[2].restart();
    assert!(fence().await.unwrap().unwrap() > second);
}

#[tokio::test]
async fn a_wrong_password_is_a_config_error_once_it_rules_out_a_majority() {
    let redlock = RedlockGroup::start_with(&RedisServer::builder().password("right"), 3);
    let change =
        |index: usize| redlock.servers[index].run(&["CONFIG", "SET", "requirepass", "new"]);
    change(0);
    assert_free(&connect(&redlock.url()).await, KEY).await;
    change(1);
    assert_config_error(&redlock.url(), "WRONGPASS").await;
}

/// Stores one more reader on `server`, which expires `later_ms` after the first of those that it has.
fn add_reader(server: &RedisServer, pid: u32, later_ms: i64) {
    let add = "for _, name in ipairs(redis.call('KEYS', '*')) do \
               if redis.call('TYPE', name).ok == 'zset' then \
               local first = redis.call('ZRANGE', name, 0, 0, 'WITHSCORES')[2] \
               redis.call('ZADD', name, first + ARGV[2], ARGV[1]) end end";
    let token = format!("dl1:a:{pid}:{pid}:host");
    server.run(&["EVAL", add, "0", &token, &later_ms.to_string()]);
}

#[tokio::test]
async fn status_lists_each_reader_that_a_majority_has_and_no_other() {
    let redlock = RedlockGroup::start(3);
    let locker = connect(&redlock.url()).await;
    let _first = locker.lock(KEY).shared().await.unwrap();
    wait_for_copies(&redlock, 3).await;
    // No server has all of the readers 1 to 3, and the readers 4 to 6 are on one server each.
    for (server, pids) in redlock
        .servers
        .iter()
        .zip([[1, 2, 4], [2, 3, 5], [3, 1, 6]])
    {
        for pid in pids {
            add_reader(server, pid, 3_600_000);
        }
    }
    let status = locker.status(KEY).await.unwrap().unwrap();
    let mut pids = Vec::from_iter(status.holders.iter().map(|holder| holder.pid));
    pids.sort_unstable();
    assert_eq!(pids, [1, 2, 3, std::process::id()]);
}

#[tokio::test]
async fn status_does_not_take_a_writer_on_one_server_for_the_holder_of_a_shared_lock() {
    let redlock = RedlockGroup::start(3);
    let locker = connect(&redlock.url()).await;
    let _reader = locker.lock(KEY).shared().await.unwrap();
    wait_for_copies(&redlock, 3).await;
    // The two servers name different readers, because a different one expires first on each.
    add_reader(&redlock.servers[0], 1, -1);
    redlock.servers[2].run(&["FLUSHALL"]);
    redlock.servers[2].run(&["SET", STORED_KEY, "dl1:a:2:2:host", "PX", "600000"]);
    let holders = locker.status(KEY).await.unwrap().unwrap().holders;
    assert_eq!(
        Vec::from_iter(holders.iter().map(|it| it.pid)),
        [std::process::id()]
    );
}

#[tokio::test]
async fn a_permit_is_renewed_and_released_on_servers_that_are_out_of_memory() {
    let redlock = RedlockGroup::start(3);
    let locker = connect(&redlock.url()).await;
    let guard = locker.lock(KEY).permits(2).ttl(LONG).await.unwrap();
    let renewed = locker
        .lock("other")
        .permits(2)
        .ttl(SHORT_TTL)
        .await
        .unwrap();
    wait_for_copies(&redlock, 3).await;
    for server in &redlock.servers {
        server.run(&["CONFIG", "SET", "maxmemory", "1"]);
    }
    assert_outlasts_its_ttl(&renewed).await;
    guard.release().await.unwrap();
    wait_for_copies(&redlock, 0).await;
}

#[tokio::test]
async fn a_call_with_several_keys_leaves_a_free_one_to_a_waiting_writer() {
    let redlock = RedlockGroup::start(3);
    let (locker, peer) = (connect(&redlock.url()).await, connect(&redlock.url()).await);
    let reader = locker.lock(KEY).shared().await.unwrap();
    let writer = queue_up(&peer, KEY);
    let mut intent = None;
    eventually("the writer stores its intent", async || {
        let mut keys = redlock.servers[0].raw_keys().into_iter();
        intent = keys.find(|key| matches!(key[..], [.., 0xFF, b'w', _, _]));
        intent.is_some()
    })
    .await;
    reader.release().await.unwrap();
    writer.await.unwrap().release().await.unwrap();
    peer.shutdown().await;
    wait_for_copies(&redlock, 0).await;

    // This intent has no expiry, as if its writer were always about to poll again.
    for server in &redlock.servers {
        server.execute::<()>(redis::cmd("SET").arg(&intent).arg("x"));
    }
    let calls = redlock.servers[0].script_calls();
    let request = locker.lock_all(["a", KEY, "z"]).shared();
    let readers = tokio::spawn(request.wait_forever().into_future());
    let has_tried =
        async || readers.is_finished() || redlock.servers[0].script_calls() > calls + 10;
    eventually("the readers try", has_tried).await;
    assert!(!readers.is_finished(), "the readers went first");
}
