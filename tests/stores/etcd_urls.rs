//! The URLs of etcd, and the choice among their endpoints.

use std::time::Duration;

use distlock::{ErrorKind, Locker};
use distlock_test_support::{
    Proxy, RedisServer, ReservedPort, Store, assert_busy, assert_fails_with, assert_free,
    assert_outlasts,
};

use crate::fixture::*;

#[test]
fn a_bad_url_is_refused_with_its_cause_and_without_a_connection() {
    for (url, cause) in [
        ("etcd://", "names no host"),
        ("etcd://h1,", "names no host"),
        ("etcd://h1:port", "not valid"),
        ("etcd://h1/locks", "has no path"),
        ("etcd://http://h1:2379", "no http://"),
        ("etcd://h1:2379,http://h2:2379", "no http://"),
        ("etcd://h1?table=locks", "unknown URL option \"table\""),
        ("etcd://h1?ca=ca.crt", "write etcds://"),
        ("etcds://h1?cacert=ca.crt", "unknown URL option \"cacert\""),
        ("etcds://h1?ca=/nowhere/ca.crt", "cannot be read"),
        ("etcds://h1?tls_verify=no", "on or off"),
        ("etcd://app:secret@h1?password_file=f", "remove one"),
        ("etcd://app:secret/x@h1", "%2F"),
        ("etcd+tls://h1", "etcd, etcds"),
    ] {
        let locker = Locker::builder(url).connect_lazy();
        let message = assert_fails_with(locker, ErrorKind::Config, cause);
        assert!(!message.contains("secret"), "{message}");
    }
}

#[tokio::test]
async fn a_url_may_be_typed_with_capitals_spaces_and_a_final_slash() {
    let space = Store::Etcd.shared();
    let _held = connect(&space.url()).await.lock(KEY).await.unwrap();
    let (port, name) = (space.address().port(), &space.name);
    let url = format!(" ETCD://localhost:{port}, 127.0.0.1:{port}/?prefix={name}:\n");
    assert_busy(&connect(&url).await, KEY).await;
}

#[tokio::test]
async fn a_server_that_is_down_or_is_not_etcd_is_named() {
    let (nobody, redis) = (ReservedPort::any(), RedisServer::start());
    for address in [nobody.address(), redis.address()] {
        let (url, cause) = (format!("etcd://{address}"), format!("etcd at {address}"));
        assert_connect_fails(&url, ErrorKind::Unavailable, &cause).await;
    }
}

#[tokio::test]
async fn endpoints_that_refuse_or_do_not_answer_are_passed_over() {
    let space = Store::Etcd.shared();
    let (nobody, silent) = (ReservedPort::any(), Proxy::start(space.address()));
    silent.hold_requests();
    let hosts = [nobody.address(), silent.address(), space.address()].map(|it| it.to_string());
    assert_free(&connect(&space.url_via(hosts.join(","))).await, KEY).await;
}

#[tokio::test]
async fn a_holder_moves_to_the_next_endpoint_long_before_a_request_times_out() {
    let space = Store::Etcd.shared();
    let proxies = [(); 2].map(|()| Proxy::start(space.address()));
    let hosts = format!("{},{}", proxies[0].address(), proxies[1].address());
    proxies[1].refuse();
    let locker = connect(&space.url_via(hosts)).await;
    let ttl = Duration::from_secs(6);
    let held = locker.lock(KEY).ttl(ttl).await.unwrap();
    proxies[1].heal();
    proxies[0].hold_requests();
    assert_outlasts(&held, ttl).await;
    held.release().await.unwrap();
}
