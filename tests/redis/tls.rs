//! TLS in each deployment, on servers that have a private CA and require client certificates.

use distlock::ErrorKind;
use distlock_test_support::{
    Certificates, RedisServer, RedlockGroup, ReservedPort, TEST_TIMEOUT, assert_busy, assert_fails,
    assert_free,
};

use crate::fixture::*;

fn start() -> (RedisServer, Certificates) {
    let certificates = Certificates::generate();
    (
        RedisServer::builder().tls(&certificates).start(),
        certificates,
    )
}

#[tokio::test]
async fn a_server_that_asks_for_no_certificate_needs_only_the_ca() {
    let (server, certificates) = start();
    server.run(&["CONFIG", "SET", "tls-auth-clients", "no"]);
    let url = format!("rediss://{}?ca={}", server.address(), certificates.ca());
    assert_free(&connect(&url).await, KEY).await;
}

#[tokio::test]
async fn a_server_from_another_ca_is_a_config_error() {
    let ((server, right), wrong) = (start(), Certificates::generate());
    let url = server.url().replace(&right.ca(), &wrong.ca());
    assert_config_error(&url, "UnknownIssuer").await;
    assert_config_error(&format!("rediss://{}", server.address()), "certificate").await;
}

#[tokio::test]
async fn a_certificate_for_another_name_is_a_config_error() {
    let (server, _) = start();
    let url = server.url().replace("127.0.0.1", "localhost");
    assert_config_error(&url, "not valid for name").await;
}

#[tokio::test]
async fn a_missing_or_foreign_client_certificate_is_a_config_error_every_time() {
    let ((server, right), wrong) = (start(), Certificates::generate());
    let bare = format!("rediss://{}?ca={}", server.address(), right.ca());
    let foreign = format!(
        "{bare}&cert={}&key={}",
        wrong.cert("client"),
        wrong.key("client")
    );
    // The server's TLS alert races with its closing of the connection, so try many times.
    for _ in 0..50 {
        assert_config_error(&bare, "certificate").await;
        assert_config_error(&foreign, "UnknownCA").await;
    }
}

#[tokio::test]
async fn a_file_that_is_missing_or_of_the_wrong_kind_is_named() {
    let (files, port) = (Certificates::generate(), ReservedPort::any());
    let (ca, cert, key) = (files.ca(), files.cert("client"), files.key("client"));
    for (options, cause) in [
        (format!("ca={ca}.gone"), "ca.crt.gone"),
        (format!("ca={key}"), "no PEM certificate"),
        (format!("ca={ca}&cert={cert}"), "go together"),
        (format!("ca={ca}&key={key}"), "go together"),
        (format!("ca={ca}&cert={cert}&key={cert}"), "option key"),
        (
            format!("ca={ca}&cert={cert}&key={}", files.key("server")),
            "mismatch",
        ),
    ] {
        assert_config_error(&format!("rediss://{}?{options}", port.address()), cause).await;
    }
}

#[tokio::test]
async fn a_mix_up_of_tls_and_plain_ports_fails_at_connect() {
    let ((secure, files), plain) = (start(), RedisServer::start());
    let url = format!("redis://{}", secure.address());
    assert_fails(
        try_connect(&url, TEST_TIMEOUT).await,
        ErrorKind::Unavailable,
    );

    // The server may reply to the TLS handshake with an error, or go on waiting for the end of a
    // line.
    let url = format!("rediss://{}?ca={}", plain.address(), files.ca());
    assert!(try_connect(&url, SHORT_TIMEOUT).await.is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sentinel_failover_is_followed() {
    assert_follows_a_failover(RedisServer::builder().tls(&Certificates::generate())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_slot_is_followed() {
    assert_follows_a_moved_slot(RedisServer::builder().tls(&Certificates::generate())).await;
}

#[tokio::test]
async fn redlock_excludes_a_second_holder() {
    let server = RedisServer::builder().tls(&Certificates::generate());
    let redlock = RedlockGroup::start_with(&server, 3);
    let guard = connect(&redlock.url()).await.lock(KEY).await.unwrap();
    assert_busy(&connect(&redlock.url()).await, KEY).await;
    guard.release().await.unwrap();
}
