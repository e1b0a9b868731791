//! PostgreSQL.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use distlock::ErrorKind::{Config, Unavailable};
use distlock_test_support::{
    Certificates, ReservedPort, Space, Store, assert_busy, assert_fails, assert_free, eventually,
    eventually_slow, queue_up, soon, waiters_reach, with_option,
};

use crate::fixture::*;
use crate::postgres_doctor::assert_one_problem;

/// Other releases of distlock rely on this number, and docs/postgresql.md gives this expression.
#[tokio::test]
async fn the_number_is_the_documented_digest() {
    let space = Store::Postgres.shared();
    let locker = connect(&space.url()).await;
    let id = "('x' || left(encode(sha256('lock:coupon:7'), 'hex'), 16))::bit(64)::int8";
    let is_free = || space.sql(&format!("SELECT pg_try_advisory_xact_lock({id})"));
    assert_eq!(is_free(), ["t"]);
    let _held = locker.lock(KEY).await.unwrap();
    assert_eq!(is_free(), ["f"]);
}

/// The process id and the start time of each statement that waits for an advisory lock.
fn blocked(space: &Space) -> Vec<String> {
    let user = format!("usename = '{}'", space.name);
    let is_blocked = "wait_event = 'advisory'";
    space.sql(&format!(
        "SELECT pid || ' ' || query_start FROM pg_stat_activity WHERE {user} AND {is_blocked}"
    ))
}

#[tokio::test]
async fn a_wait_outlasts_the_roles_timeouts_and_a_cancel() {
    let space = Store::Postgres.shared();
    for setting in ["statement_timeout", "lock_timeout"] {
        space.sql(&format!("ALTER ROLE {} SET {setting} = '1s'", space.name));
    }
    let (locker, peer) = (connect(&space.url()).await, connect(&space.url()).await);
    let held = peer.lock(KEY).await.unwrap();
    let waiter = queue_up(&locker, KEY);
    waiters_reach(&peer, KEY, 1).await;
    let first = blocked(&space);
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!((first.len(), &blocked(&space)), (1, &first));

    let pid = first[0].split(' ').next().unwrap();
    space.sql(&format!("SELECT pg_cancel_backend({pid})"));
    eventually("it blocks again", async || {
        blocked(&space).iter().any(|it| *it != first[0])
    })
    .await;
    held.release().await.unwrap();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    assert_busy(&peer, KEY).await;
    next.release().await.unwrap();
    assert_eq!(space.locks(), [""; 0]);
}

#[tokio::test]
async fn a_session_that_another_client_has_marked_is_refused() {
    let space = Store::Postgres.shared();
    space.sql(&format!(
        "ALTER ROLE {} SET distlock.session = '1'",
        space.name
    ));
    assert_connect_fails(&space.url(), Config, "pooler").await;
}

#[tokio::test]
async fn of_several_hosts_the_one_that_answers_is_used() {
    let (space, nobody) = (Store::Postgres.shared(), ReservedPort::any());
    let url = space.url_via(format!("{},{}", nobody.address(), space.address()));
    assert_free(
        &connect(&url.replace("postgres:", "postgresql:")).await,
        KEY,
    )
    .await;
}

/// The server restarts by itself when one of its processes is killed, and then finds the signal
/// file.
#[tokio::test]
async fn a_server_that_comes_back_as_a_standby_is_refused() {
    let space = Store::Postgres.alone();
    let locker = connect(&space.url()).await;
    let held = locker.lock(KEY).await.unwrap();
    space.sql("CHECKPOINT");
    let data = space.sql("SHOW data_directory").remove(0);
    std::fs::write(Path::new(&data).join("standby.signal"), "").unwrap();
    let kill = format!("kill -s KILL {}", space.sessions()[0]);
    let killed = Command::new("sh").args(["-c", &kill]).status();
    assert!(killed.unwrap().success());
    soon("the lease is lost", held.lost()).await;

    eventually_slow("the standby answers", async || {
        let error = try_connect(&space.url()).await.err();
        error.is_some_and(|error| error.to_string().contains("does not allow writes"))
    })
    .await;
    assert_eq!(space.sql("SELECT pg_is_in_recovery()"), ["t"]);
    assert_fails(locker.lock(KEY).wait(SHORT_TTL / 4).await, Unavailable);
    assert_one_problem(&space.url(), "replication", "standby", "primary").await;
}

#[tokio::test]
async fn tls_follows_the_usual_options() {
    let plain = Store::Postgres.shared();
    assert_connect_fails(&with_option(&plain.url(), "sslmode=require"), Config, "TLS").await;

    let (tls, other_tls) = (Certificates::generate(), Certificates::generate());
    let space = Store::Postgres.with_tls(&tls);
    let url = |options: &str| with_option(&space.url(), options);
    let by_name = |options: &str| url(options).replace("127.0.0.1", "localhost");
    let (ca, other_ca) = (tls.ca(), other_tls.ca());
    let identity = format!(
        "sslcert={}&sslkey={}",
        tls.cert("client"),
        tls.key("client")
    );
    for (url, seen) in [
        (url("sslmode=disable"), "false"),
        (url(""), "true"),
        (url("sslmode=require"), "true"),
        (
            url(&format!("sslmode=verify-full&sslrootcert={ca}")),
            "true",
        ),
        (
            by_name(&format!("sslmode=verify-ca&sslrootcert={ca}")),
            "true",
        ),
        (url(&identity), "true/CN=client"),
    ] {
        let _held = connect(&url).await.lock(KEY).await.unwrap();
        let holder = "pg_stat_ssl JOIN pg_locks USING (pid) WHERE locktype = 'advisory' AND objsubid = 1 AND granted";
        let statement = format!("SELECT ssl || coalesce(client_dn, '') FROM {holder}");
        assert_eq!(space.sql(&statement), [seen], "{url}");
    }
    for url in [
        url("sslmode=verify-full"),
        url("sslrootcert=system"),
        url(&format!("sslmode=require&sslrootcert={other_ca}")),
        by_name(&format!("sslmode=verify-full&sslrootcert={ca}")),
    ] {
        assert_connect_fails(&url, Config, "certificate").await;
    }
    assert_connect_fails(&url("sslmode=yes"), Config, "sslmode").await;
}

#[tokio::test]
async fn a_reader_whose_statement_fails_leaves_the_others_and_no_lock_of_its_own() {
    let space = Store::Postgres.shared();
    let locker = connect(&space.url()).await;
    let read = || locker.lock(KEY).shared().wait(Duration::ZERO);
    let mut readers = vec![read().await.unwrap(), read().await.unwrap()];
    let privilege = "EXECUTE ON FUNCTION pg_try_advisory_lock_shared(int4, int4)";
    space.sql(&format!("REVOKE {privilege} FROM PUBLIC"));
    assert_fails(read().await, Config);
    space.sql(&format!("GRANT {privilege} TO PUBLIC"));

    readers.push(read().await.unwrap());
    assert_eq!(locker.status(KEY).await.unwrap().unwrap().holders.len(), 3);
    for reader in readers {
        reader.release().await.unwrap();
    }
    assert_eq!(space.locks(), [""; 0]);
}
