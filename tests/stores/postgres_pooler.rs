//! PostgreSQL behind a real PgBouncer, whose pool an application uses too.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use distlock::ErrorKind::Config;
use distlock_test_support::{
    PgBouncer, Proxy, RequestFault, Space, Store, assert_busy, assert_fails_with, assert_free,
    assert_freed, builder, eventually, queue_up, soon, waiters_reach, with_option,
};
use futures_util::future::join_all;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use crate::fixture::*;

const NO_LOCKS: [&str; 0] = [];

/// A connection of the application.
async fn application(url: &str) -> Client {
    let (client, socket) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(socket);
    client
}

async fn value(client: &Client, statement: &str) -> String {
    let messages = client.simple_query(statement).await.unwrap();
    let first = messages.iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => row.get(0),
        _ => None,
    });
    first.unwrap().to_owned()
}

/// The process id and all the settings of each session in the pool. To reach every session, `size`
/// statements are made to block at once.
async fn pooled_sessions(space: &Space, url: &str, size: usize) -> Vec<String> {
    let direct = application(&space.url()).await;
    value(&direct, "SELECT pg_advisory_lock(1)").await;
    let statement = "SELECT concat_ws(' ', pg_backend_pid(), \
        'marker=' || nullif(current_setting('distlock.session', true), ''), \
        (SELECT string_agg(name || '=' || setting, ' ') FROM pg_settings)) \
        FROM pg_advisory_xact_lock_shared(1)";
    let read = async |_| value(&application(url).await, statement).await;
    let unblock = async {
        let waiting = "SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid) \
                       WHERE NOT granted AND datname = current_database()";
        let all_block = async || value(&direct, waiting).await == size.to_string();
        eventually("each session blocks", all_block).await;
        value(&direct, "SELECT pg_advisory_unlock(1)").await;
    };
    let (mut sessions, ()) = tokio::join!(join_all((0..size).map(read)), unblock);
    sessions.sort();
    sessions
}

fn sessions_named_distlock(space: &Space) -> Vec<String> {
    space.sql(
        "SELECT pid FROM pg_stat_activity \
         WHERE datname = current_database() AND application_name LIKE 'distlock%'",
    )
}

/// Unlike `Space::locks`, this includes the lock that identifies each of distlock's sessions.
fn advisory_locks(space: &Space) -> Vec<String> {
    space.sql(
        "SELECT objid FROM pg_locks JOIN pg_database ON oid = database \
         WHERE locktype = 'advisory' AND datname = current_database()",
    )
}

/// A session's own lock lasts until the server has seen its client leave.
async fn assert_no_lock_is_left(space: &Space) {
    assert_eq!(space.locks(), NO_LOCKS);
    let is_clean = async || advisory_locks(space).is_empty();
    eventually("no session's own lock is left", is_clean).await;
}

/// Runs `work` while `clients` connections of the application send statements without a pause.
async fn under_load(url: &str, clients: usize, work: impl Future<Output = ()>) {
    let is_done = AtomicBool::new(false);
    let clients = join_all((0..clients).map(|_| application(url))).await;
    let load = join_all(clients.iter().map(async |client| {
        while !is_done.load(Relaxed) {
            let timeout = value(client, "SELECT current_setting('statement_timeout')").await;
            assert_eq!(timeout, "7min");
        }
    }));
    tokio::join!(load, async {
        work.await;
        is_done.store(true, Relaxed);
    });
}

/// A space whose role has timeouts, so that it shows if distlock turns them off.
fn space_with_timeouts() -> Space {
    let space = Store::Postgres.shared();
    for setting in ["statement_timeout", "lock_timeout"] {
        space.sql(&format!("ALTER ROLE {} SET {setting} = '7min'", space.name));
    }
    space
}

async fn assert_refused_without_a_trace(mode: &str, size: usize, settings: &str) {
    let space = space_with_timeouts();
    let pooler = PgBouncer::start(&space, mode, size, settings);
    let url = space.url_via(pooler.address());
    let before = pooled_sessions(&space, &url, size).await;
    for clients in [0, 1, 4] {
        under_load(&url, clients, async {
            for _ in 0..5 {
                let locker = builder(&with_option(&url, "pgbouncer=true")).connect_lazy();
                assert_fails_with(locker.unwrap().lock(KEY).await, Config, "session mode");
            }
        })
        .await;
        assert_eq!(advisory_locks(&space), NO_LOCKS);
        assert_eq!(sessions_named_distlock(&space), [""; 0]);
        assert_eq!(pooled_sessions(&space, &url, size).await, before);
    }
    assert_free(&connect(&space.url()).await, KEY).await;
}

#[tokio::test]
async fn transaction_mode_is_refused_and_nothing_is_left() {
    assert_refused_without_a_trace("transaction", 3, "").await;
}

#[tokio::test]
async fn transaction_mode_with_one_session_is_refused_and_nothing_is_left() {
    assert_refused_without_a_trace("transaction", 1, "").await;
}

#[tokio::test]
async fn transaction_mode_in_round_robin_is_refused_and_nothing_is_left() {
    assert_refused_without_a_trace("transaction", 2, "server_round_robin = 1").await;
}

#[tokio::test]
async fn statement_mode_is_refused_and_nothing_is_left() {
    assert_refused_without_a_trace("statement", 1, "").await;
    assert_refused_without_a_trace("statement", 3, "").await;
}

#[tokio::test]
async fn session_mode_works_and_nothing_is_left() {
    let space = space_with_timeouts();
    let pooler = PgBouncer::start(&space, "session", 4, "");
    let url = space.url_via(pooler.address());
    let before = pooled_sessions(&space, &url, 4).await;
    let proxy = Proxy::start(pooler.address());
    under_load(&url, 1, async {
        let pooled = connect(&space.url_via(proxy.address())).await;
        let direct = connect(&space.url()).await;
        let held = direct.lock(KEY).await.unwrap();
        let waiter = queue_up(&pooled, KEY);
        waiters_reach(&direct, KEY, 1).await;
        held.release().await.unwrap();
        let next = soon("the waiter acquires", waiter).await.unwrap();
        assert_busy(&direct, KEY).await;
        let holder = direct.status(KEY).await.unwrap().unwrap().holder.unwrap();
        assert_eq!(holder.pid, std::process::id());

        // The connections end while the lock is held, as they do in a crash.
        proxy.refuse();
        soon("the lease is lost", next.lost()).await;
        assert_freed(&direct, KEY).await;
    })
    .await;
    assert_no_lock_is_left(&space).await;
    // PgBouncer replaces a session whose client leaves in the middle of a statement.
    let settings = |sessions: &[String]| {
        Vec::from_iter(
            sessions
                .iter()
                .map(|it| it.split_once(' ').unwrap().1.to_owned()),
        )
    };
    let after = pooled_sessions(&space, &url, 4).await;
    assert_eq!(settings(&after), settings(&before));
}

#[tokio::test]
async fn session_mode_works_with_one_session() {
    let space = Store::Postgres.shared();
    let pooler = PgBouncer::start(&space, "session", 1, "");
    let url = space.url_via(pooler.address());
    let (pooled, direct) = (connect(&url).await, connect(&space.url()).await);
    let held = pooled.lock(KEY).await.unwrap();
    assert_busy(&direct, KEY).await;
    held.release().await.unwrap();
    drop((pooled, direct));
    assert_eq!(pooled_sessions(&space, &url, 1).await.len(), 1);
    assert_no_lock_is_left(&space).await;
}

#[tokio::test]
async fn a_late_termination_spares_the_next_client_of_that_session() {
    let space = Store::Postgres.shared();
    let pooler = PgBouncer::start(&space, "session", 4, "");
    let proxy = Proxy::start(pooler.address());
    let pooled = builder(&space.url_via(proxy.address())).request_timeout(Duration::from_secs(4));
    let (pooled, direct) = (pooled.connect_lazy().unwrap(), connect(&space.url()).await);
    // This lock keeps the multiplexed session open while it stalls.
    let other = pooled.lock("other").await.unwrap();
    let held = direct.lock(KEY).await.unwrap();
    // Only the waiter's own session gets no reply. The multiplexed one must get the replies to its
    // tries and pings, or it would never go on to send the termination.
    proxy.fault_on_request("pg_advisory_lock(", RequestFault::WithholdReplies);
    let waiter = queue_up(&pooled, KEY);
    proxy.wait_for_fault().await;
    waiters_reach(&direct, KEY, 1).await;
    let sessions_where = |condition: &str| {
        space.sql(&format!(
            "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND {condition}"
        ))
    };
    let pid = sessions_where("wait_event = 'advisory'").remove(0);

    // The waiter gives up without learning of its grant, so PgBouncer finds its session idle and keeps it.
    held.release().await.unwrap();
    let is_idle = async || sessions_where("state = 'idle'").contains(&pid);
    eventually("the wait is granted", is_idle).await;
    proxy.fault_on_request("pg_terminate_backend", RequestFault::Stall);
    waiter.abort();
    proxy.wait_for_fault().await;
    let is_in_use = || sessions_named_distlock(&space).contains(&pid);
    eventually("the pool has the session back", async || !is_in_use()).await;

    let mut next = Vec::new();
    while !is_in_use() {
        let key = format!("next:{}", next.len());
        let locker = connect(&space.url_via(pooler.address())).await;
        next.push((locker.lock(&key).await.unwrap(), key));
    }
    proxy.heal();
    // This release follows the termination on the multiplexed session.
    other.release().await.unwrap();
    for (guard, key) in &next {
        assert_busy(&direct, key).await;
        guard.fence().await.unwrap();
    }
}

#[tokio::test]
async fn connect_timeout_does_not_limit_the_check_of_a_full_pool() {
    let space = Store::Postgres.shared();
    let pooler = PgBouncer::start(&space, "session", 1, "");
    let url = with_option(&space.url_via(pooler.address()), "connect_timeout=1");
    // The check always takes over a second here. A login may too, but only on a busy machine.
    let connects = async || {
        let builder = builder(&url).request_timeout(Duration::from_secs(10));
        builder.connect().await.is_ok()
    };
    eventually("it connects", connects).await;
}

#[tokio::test]
async fn a_distant_pooler_is_checked_beyond_the_request_timeout() {
    let space = Store::Postgres.shared();
    let pooler = PgBouncer::start(&space, "session", 2, "");
    let proxy = Proxy::start(pooler.address());
    // With the check there are more than twelve round trips, and before it there are at most five.
    proxy.delay(Duration::from_millis(250));
    let builder = builder(&space.url_via(proxy.address()));
    let connecting = builder.request_timeout(Duration::from_secs(6)).connect();
    assert_free(&connecting.await.unwrap(), KEY).await;
}

#[tokio::test]
async fn a_tcp_proxy_gets_no_second_connection() {
    let space = Store::Postgres.shared();
    // The server would refuse a second one.
    space.sql(&format!("ALTER ROLE {} CONNECTION LIMIT 1", space.name));
    let proxy = Proxy::start(space.address());
    assert_free(&connect(&space.url_via(proxy.address())).await, KEY).await;
}

#[tokio::test]
async fn the_poolers_refusals_are_config_errors() {
    let space = Store::Postgres.shared();
    let pooler = PgBouncer::start(&space, "session", 2, "");
    let url = space.url_via(pooler.address());
    assert_connect_fails(&url.replace("secret", "secret2"), Config, "authentication").await;
    let options = with_option(&url, "options=-c%20work_mem%3D8MB");
    assert_connect_fails(&options, Config, "remove URL option options").await;
}
