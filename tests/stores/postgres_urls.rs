//! The URLs that psql accepts, and those that hosting services print.

use std::net::TcpListener;

use distlock::ErrorKind::{Config, Unavailable};
use distlock_test_support::{
    Proxy, ReservedPort, Store, assert_busy, assert_fails_with, builder, with_option,
};

use crate::fixture::*;

/// Each URL must reach the same database, where the key is held.
#[tokio::test]
async fn every_form_of_a_url_finds_the_same_lock() {
    let (space, nobody) = (Store::Postgres.shared(), ReservedPort::any());
    let _held = connect(&space.url()).await.lock(KEY).await.unwrap();
    let (name, port, closed) = (&space.name, space.address().port(), nobody.address().port());
    let sockets = space.sql("SHOW unix_socket_directories").remove(0);
    let (login, escaped) = (format!("{name}:secret"), sockets.replace('/', "%2F"));
    for rest in [
        // Release 0.1.0 accepts these.
        format!("{login}@127.0.0.1:{port}"),
        format!("{login}@127.0.0.1:{port}/{name}/?target_session_attrs=standby&application_name=x"),
        format!("a:b@127.0.0.1:{port}/{name}?user={name}&password=secret"),
        format!("{name}@{escaped}:{port}/{name}"),
        format!("{name}@localhost:{port},localhost:{closed}/{name}?host={sockets}"),
        // It refuses these.
        format!("{name}@/{name}?host={sockets}&port={port}&sslmode=require"),
        format!("{login}@:{port}/{name}?hostaddr=127.0.0.1"),
        format!("{login}@db.invalid:{port}/{name}?hostaddr=127.0.0.1"),
        format!("?host=127.0.0.1,127.0.0.1&port={closed},{port}&user={name}&password=secret"),
        format!("{login}@127.0.0.1,localhost/{name}?port={port}"),
        format!("{login}@127.0.0.1:{closed}/other?dbname=wrong&dbname={name}&port={port}"),
        format!("{name}@127.0.0.1:{port}?password=wrong&password=secret"),
    ] {
        assert_busy(&connect(&format!("postgresql://{rest}")).await, KEY).await;
    }
    for options in [
        "connect_timeout=5&sslmode=prefer&channel_binding=prefer&gssencmode=prefer",
        "keepalives=1&keepalives_idle=30&keepalives_interval=10&keepalives_count=3",
        "keepalives=0&tcp_user_timeout=60000&connect_timeout=0&replication=false",
        "client_encoding=LATIN1&fallback_application_name=x&load_balance_hosts=random",
        "krbsrvname=x&gsslib=gssapi&gssdelegation=0&sslcompression=1&requirepeer=postgres",
        "min_protocol_version=3.0&max_protocol_version=latest&sslnegotiation=postgres",
        "require_auth=scram-sha-256,md5",
        "require_auth=!password,!none",
        "schema=public&connection_limit=1&pool_timeout=0&pgbouncer=true&supa=base-pooler.x",
        "currentSchema=app&ApplicationName=x&reWriteBatchedInserts=true&connectTimeout=10&ssl=false",
    ] {
        assert_busy(&connect(&with_option(&space.url(), options)).await, KEY).await;
    }
}

#[tokio::test]
async fn what_cannot_be_honoured_is_refused_with_its_cause() {
    let space = Store::Postgres.shared();
    let sockets = space.sql("SHOW unix_socket_directories").remove(0);
    for (options, cause) in [
        ("conect_timeout=5", "\"conect_timeout\""),
        ("password=my&secret", "%26"),
        ("user=app;password=secret", "separate them with `&`"),
        ("dbname=db;password=secret", "separate them with `&`"),
        ("prefix=a&prefix=b", "repeated"),
        ("connect_timeout=5s", "whole number"),
        ("host=", "names no host"),
        ("port=1,2", "one for each host"),
        ("port=secret", "number"),
        ("hostaddr=localhost", "IP address"),
        ("dbname=a%00b", "NUL"),
        ("sslmode=", "one of"),
        ("ssl=true", "does not support TLS"),
        ("requiressl=1", "does not support TLS"),
        ("sslcertmode=require", "no client certificate"),
        ("channel_binding=require", "needs TLS"),
        ("channelBinding=require", "needs TLS"),
        ("gssencmode=require", "GSSAPI"),
        ("replication=database", "remove it"),
        ("min_protocol_version=3.2", "3.0"),
        ("oauth_client_id=secret", "OAuth"),
        ("scram_client_key=secret", "give the password"),
        ("sslkeylogfile=keys", "remove it"),
        ("require_auth=md5", "method scram-sha-256"),
        ("require_auth=!scram-sha-256", "method scram-sha-256"),
        ("require_auth=md5,!password", "all of them or none"),
        (
            &format!("host={sockets}&require_auth=scram-sha-256"),
            "method none",
        ),
        (
            &format!("host={sockets}&requirepeer=postgres"),
            "requirepeer",
        ),
        (
            "socketFactory=com.google.cloud.sql.postgres.SocketFactory",
            "proxy",
        ),
        ("sslidentity=client.p12", "openssl pkcs12"),
        (
            "options=-c%20no_such_setting%3D1",
            "check URL option options",
        ),
    ] {
        assert_connect_fails(&with_option(&space.url(), options), Config, cause).await;
    }
}

#[tokio::test]
async fn options_reach_the_server() {
    let space = Store::Postgres.shared();
    let url = |value| {
        let option = format!("options=-c%20default_transaction_read_only%3D{value}");
        with_option(&space.url(), &option)
    };
    connect(&url("off")).await;
    assert_connect_fails(&url("on"), Unavailable, "does not allow writes").await;
}

/// The system accepts connections on a listener's port, and nobody reads from them.
#[tokio::test]
async fn a_host_that_never_answers_leaves_time_for_the_next() {
    let space = Store::Postgres.shared();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let silent = listener.local_addr().unwrap();
    let url = space.url_via(format!("{silent},{}", space.address()));
    let _held = connect(&space.url()).await.lock(KEY).await.unwrap();
    let limited = with_option(&url, "connect_timeout=2");
    let (first, second) = tokio::join!(connect(&url), connect(&limited));
    assert_busy(&first, KEY).await;
    assert_busy(&second, KEY).await;

    let alone = with_option(&space.url_via(silent), "connect_timeout=1");
    let cause = format!("{silent} did not answer within 1s");
    assert_fails_with(builder(&alone).connect().await, Unavailable, &cause);
}

#[tokio::test]
async fn a_slow_first_host_is_still_used_after_the_next_was_tried() {
    let space = Store::Postgres.shared();
    let slow = Proxy::start(space.address());
    slow.hold_requests();
    let next = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = space.url_via(format!("{},{}", slow.address(), next.local_addr().unwrap()));
    let heal = async {
        drop(next.accept().await.unwrap());
        slow.heal();
    };
    let (locker, ()) = tokio::join!(connect(&url), heal);
    let _held = locker.lock(KEY).await.unwrap();
    assert_eq!(space.locks().len(), 1);
}
