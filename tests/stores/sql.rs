//! Tests that run on both MySQL and PostgreSQL.

use std::time::Duration;

use distlock::{ErrorKind, Locker};
use distlock_test_support::{
    Proxy, RequestFault, Store, TEST_TIMEOUT, assert_busy, assert_fails, assert_free, eventually,
    queue_up, soon, waiters_reach, with_option,
};
use futures_util::FutureExt;
use tokio::task::unconstrained;

use crate::fixture::*;
use crate::logs::Logs;

on_stores!([mysql: MySql, postgres: Postgres], [
    a_killed_session_ends_the_lease_long_before_its_next_renewal,
    a_single_try_succeeds_after_the_idle_session_was_killed,
    a_waiter_whose_session_is_killed_goes_on_waiting,
    a_waiter_that_gives_up_ends_its_session_from_another,
    a_late_termination_of_a_session_that_has_ended_harms_no_other,
    a_full_pool_neither_deadlocks_nor_blocks_a_release,
    a_wait_that_is_dropped_as_it_is_granted_leaves_no_lock,
    a_lock_whose_release_is_stalled_is_not_acquired_twice,
    a_dropped_guard_whose_release_gets_no_reply_logs_a_warning,
    a_short_ttl_does_not_shorten_a_long_one_on_its_session,
    a_wrong_login_is_a_config_error,
    a_burst_of_fences_on_one_key_holds_up_no_other_request,
]);

/// A proxy can then find a statement by its text.
async fn connect_without_tls(store: Store, url: &str) -> Locker {
    let options = match store {
        Store::MySql => "ssl-mode=DISABLED&allowPublicKeyRetrieval=true",
        _ => "sslmode=disable",
    };
    connect(&with_option(url, options)).await
}

async fn a_killed_session_ends_the_lease_long_before_its_next_renewal(store: Store) {
    let space = store.shared();
    let locker = connect(&space.url()).await;
    let body = |_| async {
        space.kill_sessions();
        std::future::pending::<()>().await
    };
    let outcome = soon("the body is cancelled", locker.lock(KEY).run(body)).await;
    assert_fails(outcome, ErrorKind::Lost);
    assert_free(&locker, KEY).await;
}

async fn a_single_try_succeeds_after_the_idle_session_was_killed(store: Store) {
    let space = store.shared();
    let locker = connect(&space.url()).await;
    assert_ne!(space.sessions(), [""; 0]);
    space.kill_sessions();
    eventually("it is gone", async || space.sessions().is_empty()).await;
    assert_free(&locker, KEY).await;
}

async fn a_waiter_whose_session_is_killed_goes_on_waiting(store: Store) {
    let space = store.shared();
    let proxy = Proxy::start(space.address());
    let direct = connect(&space.url()).await;
    let held = direct.lock(KEY).await.unwrap();
    let waiter = queue_up(&connect(&space.url_via(proxy.address())).await, KEY);
    waiters_reach(&direct, KEY, 1).await;
    proxy.cut();
    held.release().await.unwrap();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    assert_busy(&direct, KEY).await;
    next.release().await.unwrap();
}

async fn a_waiter_that_gives_up_ends_its_session_from_another(store: Store) {
    let space = store.shared();
    let proxy = Proxy::start(space.address());
    let _held = connect(&space.url()).await.lock(KEY).await.unwrap();
    let locker = connect_without_tls(store, &space.url_via(proxy.address())).await;
    let _other = locker.lock("other").await.unwrap();
    // The server gets neither the waiter's blocking statement nor the end of its connection.
    let blocking_statement = match store {
        Store::MySql => ", 31536000)",
        _ => "pg_advisory_lock(",
    };
    proxy.fault_on_request(blocking_statement, RequestFault::Stall);
    let waiter = queue_up(&locker, KEY);
    proxy.wait_for_fault().await;
    assert_eq!(space.sessions().len(), 3);
    waiter.abort();
    eventually("its session ends", async || space.sessions().len() == 2).await;
    assert_eq!(space.locks().len(), 2);
}

async fn a_late_termination_of_a_session_that_has_ended_harms_no_other(store: Store) {
    let space = store.shared();
    let proxy = Proxy::start(space.address());
    let direct = connect(&space.url()).await;
    let _held = direct.lock(KEY).await.unwrap();
    let locker = connect_without_tls(store, &space.url_via(proxy.address())).await;
    let other = locker.lock("other").await.unwrap();
    let waiter = queue_up(&locker, KEY);
    waiters_reach(&direct, KEY, 1).await;
    let termination = match store {
        Store::MySql => "KILL",
        _ => "pg_terminate_backend",
    };
    proxy.fault_on_request(termination, RequestFault::Stall);
    waiter.abort();
    proxy.wait_for_fault().await;
    let id = |id: &String| id.parse::<u64>().unwrap();
    space.sql(&match store {
        Store::MySql => format!("KILL {}", space.sessions().iter().map(id).max().unwrap()),
        _ => "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
              WHERE datname = current_database() AND wait_event = 'advisory'"
            .to_owned(),
    });
    eventually("its session ends", async || space.sessions().len() == 2).await;
    proxy.heal();
    // This request follows the termination on the multiplexed session.
    other.fence().await.unwrap();
    assert_busy(&direct, "other").await;
    assert_busy(&locker, KEY).await;
}

async fn a_full_pool_neither_deadlocks_nor_blocks_a_release(store: Store) {
    let space = store.shared();
    let url = with_option(&space.url(), "connections=4");
    let (locker, peer) = (connect(&url).await, connect(&url).await);
    let keys = Vec::from_iter((0..20).map(|n| format!("job:{n}")));
    let own = locker.lock(KEY).await.unwrap();
    let theirs = peer.lock_all(&keys).await.unwrap();
    let waiters = Vec::from_iter(keys.iter().map(|key| queue_up(&locker, key)));
    for key in &keys {
        waiters_reach(&locker, key, 1).await;
    }
    // `peer` has one session. `locker` has its multiplexed one, and two dedicated ones that block.
    eventually("the pool is full", async || space.sessions().len() == 4).await;
    own.release().await.unwrap();
    assert_free(&locker, KEY).await;

    theirs.release().await.unwrap();
    let mut guards = Vec::new();
    for waiter in waiters {
        guards.push(soon("each waiter acquires", waiter).await.unwrap());
    }
    assert_eq!((space.locks().len(), space.sessions().len()), (20, 4));
}

async fn a_wait_that_is_dropped_as_it_is_granted_leaves_no_lock(store: Store) {
    let space = store.shared();
    let (locker, peer) = (connect(&space.url()).await, connect(&space.url()).await);
    let mut rng = fastrand::Rng::with_seed(6);
    for _ in 0..30 {
        let held = peer.lock(KEY).await.unwrap();
        let waiter = queue_up(&locker, KEY);
        waiters_reach(&peer, KEY, 1).await;
        drop(held);
        std::thread::sleep(Duration::from_micros(rng.u64(..1500)));
        waiter.abort();
        drop(waiter.await);
        // A session that went back to the pool with the lock would keep it for ever.
        wait_for_empty_store(&space).await;
    }
}

/// The server lets a session acquire a lock that it already holds. If distlock did so, the late
/// release would free the new holder's lock.
async fn a_lock_whose_release_is_stalled_is_not_acquired_twice(store: Store) {
    let space = store.shared();
    let proxy = Proxy::start(space.address());
    let faulty = connect(&space.url_via(proxy.address())).await;
    let first = faulty.lock(KEY).await.unwrap();
    proxy.hold_requests();
    drop(first);
    let mut second = queue_up(&faulty, KEY);
    // This gives the second call time to start while the release is still stalled.
    let early = tokio::time::timeout(Duration::from_millis(300), &mut second).await;
    assert!(early.is_err(), "it acquired without the server");
    proxy.heal();
    let second = soon("it acquires again", second).await.unwrap();
    let direct = connect(&space.url()).await;
    assert_busy(&direct, KEY).await;
    second.release().await.unwrap();
    assert_free(&direct, KEY).await;
}

async fn a_dropped_guard_whose_release_gets_no_reply_logs_a_warning(store: Store) {
    let (space, logs) = (store.shared(), Logs::collect());
    let proxy = Proxy::start(space.address());
    let faulty = connect_with_short_timeout(&space.url_via(proxy.address())).await;
    let key = format!("unanswered release on {store:?}");
    let held = faulty.lock(&key).await.unwrap();
    proxy.hold_requests();
    drop(held);
    let warning = format!("the lock is left to expire key={key:?}");
    logs.wait_for_warning(&warning).await;
    assert_eq!(faulty.drain(TEST_TIMEOUT).await, 0);
}

async fn a_short_ttl_does_not_shorten_a_long_one_on_its_session(store: Store) {
    let space = store.shared();
    let proxy = Proxy::start(space.address());
    let faulty = connect(&space.url_via(proxy.address())).await;
    let long = faulty.lock(KEY).await.unwrap();
    let short = faulty.lock("short").ttl(SHORT_TTL).await.unwrap();
    proxy.hold_requests();
    soon("the short lease ends", short.lost()).await;
    // After this, the server would have ended a session whose timeout was the short `ttl`.
    tokio::time::sleep(SHORT_TTL).await;
    assert_busy(&connect(&space.url()).await, KEY).await;
    proxy.heal();
    long.release().await.unwrap();
}

async fn a_wrong_login_is_a_config_error(store: Store) {
    let space = store.shared();
    let url = space.url();
    assert_connect_fails(
        &url.replace("secret", "secret2"),
        ErrorKind::Config,
        &space.name,
    )
    .await;
    let elsewhere = url.replace(&format!("/{}", space.name), "/nowhere");
    let elsewhere = elsewhere.replacen("/nowhere", &format!("/{}", space.name), 1);
    assert_connect_fails(&elsewhere, ErrorKind::Config, "nowhere").await;
    assert_connect_fails(
        &with_option(&url, "connections=1"),
        ErrorKind::Config,
        "at least 2",
    )
    .await;
}

async fn a_burst_of_fences_on_one_key_holds_up_no_other_request(store: Store) {
    let space = store.shared();
    let locker = connect(&space.url()).await;
    let (held, other) = (
        locker.lock(KEY).await.unwrap(),
        locker.lock("other").await.unwrap(),
    );
    let mut fences = Vec::from_iter((0..20_000).map(|_| Box::pin(unconstrained(held.fence()))));
    // The first poll of each future sends its request.
    fences.retain_mut(|fence| fence.now_or_never().is_none());

    other.release().await.unwrap();
    let last = fences.pop().unwrap();
    assert!(last.now_or_never().is_none(), "it waited for them all");
    drop(fences);
    held.fence().await.unwrap();
}
