//! A URL that cannot work makes `connect` fail, with an error that names the fault.

use distlock::ErrorKind;
use distlock_test_support::{RedisServer, ReservedPort, TEST_TIMEOUT, assert_fails};

use crate::fixture::*;

#[tokio::test]
async fn a_malformed_url_of_any_scheme_names_its_fault_and_not_its_password() {
    let ports = [ReservedPort::any(), ReservedPort::any()];
    let [a, b] = [0, 1].map(|index| ports[index].address());
    for (scheme, rest, cause) in [
        ("redis", format!("{a},{b}"), "one host"),
        ("redis", format!("{a}?replicas=all"), "replicas"),
        ("redis", format!("{a}?replicas=-1"), "replicas"),
        ("redis", format!("{a}?scripts=no"), "on or off"),
        ("redis", format!("{a}?ca=ca.pem"), "\"ca\""),
        (
            "redis",
            format!("{a}?sentinel_password=hunter2"),
            "sentinel_password",
        ),
        ("redis+ring", format!("{a}"), "redis+ring"),
        ("redis+sentinel", format!("{a},{b}"), "name the primary"),
        ("redis+sentinel", format!("{a}/main/x"), "database"),
        (
            "redis+sentinel",
            format!("{a}/main?sentinel_pasword=hunter2"),
            "sentinel_pasword",
        ),
        ("redis+sentinel", format!("{a},{a},{b}/main"), "twice"),
        ("redis+sentinel", format!("{a},/main"), "host"),
        ("redis+cluster", format!("{a},127.0.0.1:x"), "port"),
        ("redis+cluster", format!("{a}?replica=1"), "\"replica\""),
        ("redlock", format!("{a},{b},{a}"), "twice"),
        ("redlock", format!("{a},,{b}"), "host"),
        ("redlock+cluster", format!("{a}"), "redlock+cluster"),
        ("rediss+unix", format!("{a}"), "rediss+unix"),
        ("redis+unix", format!("{a}"), "absolute path"),
    ] {
        let message = assert_config_error(&format!("{scheme}://:hunter2@{rest}"), cause).await;
        assert!(!message.contains("hunter2"), "{message}");
    }
}

#[tokio::test]
async fn scripts_off_is_unsupported_with_replicas_or_redlock() {
    let port = ReservedPort::any();
    let address = port.address();
    for (url, cause) in [
        (
            format!("redis://{address}?scripts=off&replicas=1"),
            "replicas",
        ),
        (format!("redlock://{address}?scripts=off"), "redlock"),
    ] {
        let result = try_connect(&url, TEST_TIMEOUT).await;
        assert_fails_with(result, ErrorKind::Unsupported, cause);
    }
}

#[tokio::test]
async fn every_deployment_is_unavailable_when_nobody_listens() {
    let ports = [ReservedPort::any(), ReservedPort::any()];
    let [a, b] = [0, 1].map(|index| ports[index].address());
    let dir = tempfile::tempdir().unwrap();
    for url in [
        format!("redis+sentinel://{a},{b}/main"),
        format!("valkey+cluster://{a},{b}"),
        format!("redlock://{a},{b}"),
        format!("redis+unix://{}/none.sock", dir.path().display()),
    ] {
        println!("{url}");
        assert_fails(
            try_connect(&url, TEST_TIMEOUT).await,
            ErrorKind::Unavailable,
        );
    }
}

#[tokio::test]
async fn a_sentinel_or_cluster_url_for_a_plain_server_is_a_config_error() {
    let (server, dead) = (RedisServer::start(), ReservedPort::any());
    let (address, dead) = (server.address(), dead.address());
    // The seeds are tried in no fixed order, so each URL is tested several times.
    for hosts in [format!("{address}"), format!("{address},{dead}")]
        .iter()
        .cycle()
        .take(10)
    {
        assert_config_error(&format!("redis+sentinel://{hosts}/main"), "sentinel").await;
        assert_config_error(&format!("redis+cluster://{hosts}"), "cluster support").await;
    }
}
