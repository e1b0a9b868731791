//! `redlock://` needs a majority, and no more than that.

use distlock::ErrorKind;
use distlock_test_support::{
    LONG, PATIENCE, Quorum, RedisServer, assert_busy, assert_fails, assert_free, eventually,
    queue_up, soon, waiters_reach,
};

use crate::common::*;

fn hold_by_hand(server: &RedisServer) {
    server.run(&["SET", STORED, "theirs", "PX", &LONG.as_millis().to_string()]);
}

async fn copies_reach(quorum: &Quorum, count: usize) {
    let what = format!("{count} servers have the key");
    eventually(&what, async || quorum.copies(STORED) == count).await;
}

/// Everything works, on lockers that would wait for ever on a request.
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
async fn one_dead_server_of_three_is_not_missed_even_at_start_up() {
    let mut quorum = Quorum::start(3);
    quorum.servers[0].stop();
    assert_works(&quorum.url()).await;
}

#[tokio::test]
async fn one_hung_server_of_three_is_not_waited_for_even_at_start_up() {
    let quorum = Quorum::start(3);
    quorum.servers[0].pause();
    assert_works(&quorum.url()).await;
}

#[tokio::test]
async fn a_server_that_hung_for_a_while_is_left_with_no_key() {
    let quorum = Quorum::start(3);
    let locker = connect(&quorum.url()).await;
    let guard = locker.lock(KEY).await.unwrap();
    copies_reach(&quorum, 3).await;
    quorum.servers[0].pause();
    soon("the release ends", guard.release()).await.unwrap();
    for _ in 0..10 {
        soon("a lock is taken and freed", assert_free(&locker, KEY)).await;
    }
    quorum.servers[0].resume();
    empties(|| quorum.keys()).await;
}

#[tokio::test]
async fn with_no_majority_it_is_unavailable_and_leaves_no_key() {
    let mut quorum = Quorum::start(3);
    let locker = connect_impatient(&quorum.url()).await;
    quorum.servers[0].stop();
    quorum.servers[1].pause();
    assert_fails(try_once(&locker, KEY).await, ErrorKind::Unavailable);
    quorum.servers[1].stop();
    let attempt = try_once(&locker, KEY).await;
    assert_names(attempt, ErrorKind::Unavailable, "majority");
    assert_fails(locker.status(KEY).await, ErrorKind::Unavailable);
    let late = try_connect(&quorum.url(), PATIENCE).await;
    assert_names(late, ErrorKind::Unavailable, "majority");
    empties(|| quorum.keys()).await;

    quorum.servers[1].restart();
    assert_free(&locker, KEY).await;
}

#[tokio::test]
async fn a_minority_of_grants_is_busy_and_is_given_back() {
    let quorum = Quorum::start(3);
    quorum.servers[..2].iter().for_each(hold_by_hand);
    assert_busy(&connect(&quorum.url()).await, KEY).await;
    empties(|| quorum.servers[2].keys()).await;
    assert_eq!(quorum.copies(STORED), 2);
}

#[tokio::test]
async fn half_of_an_even_number_is_no_majority() {
    let quorum = Quorum::start(4);
    quorum.servers[..2].iter().for_each(hold_by_hand);
    assert_busy(&connect(&quorum.url()).await, KEY).await;
}

#[tokio::test]
async fn a_stray_key_on_a_minority_neither_blocks_nor_is_touched() {
    let quorum = Quorum::start(3);
    hold_by_hand(&quorum.servers[0]);
    assert_works(&quorum.url()).await;
    assert_eq!(quorum.servers[0].get(STORED).unwrap(), b"theirs");
}

#[tokio::test]
async fn a_holder_that_loses_its_majority_to_an_outage_is_told() {
    let mut quorum = Quorum::start(3);
    let locker = connect(&quorum.url()).await;
    let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    quorum.servers[0].stop();
    quorum.servers[1].pause();
    soon("the loss is told", guard.lost()).await;
}

#[tokio::test]
async fn a_holder_of_three_in_five_is_told_when_one_is_wiped_and_taken() {
    let quorum = Quorum::start(5);
    quorum.servers[3..].iter().for_each(hold_by_hand);
    let locker = connect(&quorum.url()).await;
    let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    hold_by_hand(&quorum.servers[0]);

    soon("the loss is told", guard.lost()).await;
    assert_fails(guard.release().await, ErrorKind::Lost);
    copies_reach(&quorum, 3).await;
    assert_eq!(quorum.servers[0].get(STORED).unwrap(), b"theirs");
}

#[tokio::test]
async fn a_holder_of_three_in_five_restores_one_that_is_wiped_while_two_are_down() {
    let mut quorum = Quorum::start(5);
    quorum.servers[3..].iter_mut().for_each(RedisServer::stop);
    let locker = connect(&quorum.url()).await;
    let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    quorum.servers[0].run(&["FLUSHALL"]);

    copies_reach(&quorum, 3).await;
    assert_outlasts_its_ttl(&guard).await;
    guard.release().await.unwrap();
    empties(|| quorum.keys()).await;
}

#[tokio::test]
async fn a_lock_lives_through_a_rolling_restart() {
    let mut quorum = Quorum::start(3);
    let locker = connect(&quorum.url()).await;
    let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    for index in 0..3 {
        copies_reach(&quorum, 3).await;
        quorum.servers[index].restart();
    }
    assert_outlasts_its_ttl(&guard).await;
    assert_busy(&connect(&quorum.url()).await, KEY).await;
}

#[tokio::test]
async fn a_key_that_a_majority_has_forgotten_is_not_brought_back() {
    let quorum = Quorum::start(3);
    let locker = connect(&quorum.url()).await;
    let guard = locker.lock(KEY).ttl(FAILOVER_TTL).await.unwrap();
    copies_reach(&quorum, 3).await;
    for server in &quorum.servers[..2] {
        server.run(&["FLUSHALL"]);
    }
    soon("the loss is told", guard.lost()).await;
    assert!(quorum.copies(STORED) < 2);
}

#[tokio::test]
async fn fencing_numbers_rise_when_the_server_with_the_fastest_clock_goes() {
    let mut quorum = Quorum::start(3);
    quorum.servers[2].stop();
    let locker = connect(&quorum.url()).await;
    let fence = async || {
        locker
            .lock(KEY)
            .run(|lease| async move { lease.fence().await })
            .await
    };
    let first = fence().await.unwrap().unwrap();

    // What a clock that is an hour ahead would leave in the counter, the only key there.
    let ahead = first + 3_600_000_000;
    let [counter] = &quorum.servers[0].raw_keys()[..] else {
        panic!("expected one key: {:?}", quorum.keys());
    };
    quorum.servers[0].execute::<()>(redis::cmd("SET").arg(counter).arg(ahead));
    let second = fence().await.unwrap().unwrap();
    assert!(second > ahead);

    quorum.servers[0].stop();
    quorum.servers[2].restart();
    assert!(fence().await.unwrap().unwrap() > second);
}

#[tokio::test]
async fn a_wrong_password_is_a_config_error_once_it_rules_out_a_majority() {
    let quorum = Quorum::start_with(&RedisServer::builder().password("right"), 3);
    let change = |index: usize| quorum.servers[index].run(&["CONFIG", "SET", "requirepass", "new"]);
    change(0);
    assert_free(&connect(&quorum.url()).await, KEY).await;
    change(1);
    assert_refused(&quorum.url(), "WRONGPASS").await;
}
