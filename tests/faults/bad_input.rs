//! Bad input gets a quick error that names the cause, and leaves nothing on the server.

use std::time::Duration;

use distlock::{Error, ErrorKind, Locker};
use distlock_test_support::{
    RedisServer, ReservedPort, TEST_TIMEOUT, assert_fails, assert_fails_with, assert_free,
    error_chain, soon,
};

use crate::fixture::{KEY, SHORT_TIMEOUT, connect};
use crate::logs::Logs;

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
const TOO_LONG: [Duration; 2] = [Duration::from_secs(YEAR.as_secs() + 1), Duration::MAX];
/// A wait of `Duration::MAX` itself has no limit.
const TOO_LONG_TO_WAIT: [Duration; 2] = [TOO_LONG[0], Duration::from_secs(u64::MAX)];
const TOO_SHORT: [Duration; 2] = [Duration::ZERO, Duration::from_millis(9)];

async fn try_connect(url: &str) -> Result<Locker, Error> {
    let builder = Locker::builder(url).request_timeout(TEST_TIMEOUT * 2);
    soon("connect returns", builder.connect()).await
}

/// The number of commands that could have acquired a lock.
fn acquire_commands(server: &RedisServer) -> usize {
    server.script_calls() + server.calls("set")
}

#[tokio::test]
async fn a_wrong_url_is_a_config_error() {
    let port = ReservedPort::any();
    let address = port.address();
    for (url, cause) in [
        (String::new(), "url"),
        ("not a url".to_owned(), "url"),
        (address.to_string(), "url"),
        (format!("reddis://{address}"), "reddis"),
        (format!("http://{address}"), "http"),
        ("redis://127.0.0.1:99999".to_owned(), "port"),
        (format!("redis://{address}/seven"), "database"),
        (format!("redis://{address}?prefx=a"), "prefx"),
        ("memory://?colour=red".to_owned(), "colour"),
    ] {
        println!("{url:?}");
        assert_fails_with(try_connect(&url).await, ErrorKind::Config, cause);
    }
}

#[tokio::test]
async fn a_file_url_that_is_not_a_directory_names_the_path() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    let result = try_connect(&format!("file://{path}")).await;
    assert_fails_with(result, ErrorKind::Config, path);
}

#[tokio::test]
async fn an_unreachable_server_is_unavailable() {
    let port = ReservedPort::any();
    let address = port.address().to_string();
    let result = try_connect(&format!("redis://{address}")).await;
    assert_fails_with(result, ErrorKind::Unavailable, &address);
}

#[tokio::test]
async fn a_server_that_never_answers_is_unavailable() {
    let server = RedisServer::start();
    server.pause();
    let builder = Locker::builder(server.url()).request_timeout(SHORT_TIMEOUT);
    let result = soon("connect returns", builder.connect()).await;
    let address = server.address();
    assert_fails_with(result, ErrorKind::Unavailable, &address.to_string());
}

#[tokio::test]
async fn a_wrong_or_missing_password_is_a_config_error() {
    let server = RedisServer::builder().password("right").start();
    for credentials in [":wrong@", "nobody:right@", ""] {
        let result = try_connect(&format!("redis://{credentials}{}", server.address())).await;
        assert_fails_with(result, ErrorKind::Config, "password");
    }
    assert_free(&connect(&server.url()).await, KEY).await;
    assert_eq!(server.keys(), [""; 0]);
}

#[tokio::test]
async fn a_database_that_the_server_lacks_is_a_config_error() {
    let server = RedisServer::builder().args(&["--databases", "2"]).start();
    let result = try_connect(&format!("{}/2", server.url())).await;
    assert_fails(result, ErrorKind::Config);
}

#[tokio::test]
async fn no_error_log_or_debug_output_shows_the_password() {
    const SECRET: &str = "hunter2";
    let logs = Logs::collect();
    let mut server = RedisServer::builder().password(SECRET).start();
    let (address, closed) = (server.address(), ReservedPort::any());
    let mut shown = Vec::new();
    let mut errors = Vec::new();

    for url in [
        format!("redis://:{SECRET}-not@{address}"),
        format!("redis://:{SECRET}@{}", closed.address()),
        format!("redis://:p@ss?{SECRET}@{address}"),
        format!("reddis://:{SECRET}@{address}"),
        format!("redis://:{SECRET}@{address}?colour=red"),
        format!("redis://:{SECRET}@127.0.0.1:99999"),
        format!("redis://{address}?password={SECRET}"),
        format!(":{SECRET}@{address}"),
    ] {
        shown.push(format!("{:?}", Locker::builder(&url)));
        errors.push(try_connect(&url).await.unwrap_err());
    }

    let locker = Locker::builder(server.url()).request_timeout(SHORT_TIMEOUT);
    let locker = locker.wait(TEST_TIMEOUT).connect().await.unwrap();
    // A lost lock is logged, which shows that this locker's events are being collected.
    let delete = |_| async { server.run(&["DEL", "lock:logged-loss"]) };
    locker.lock("logged-loss").run(delete).await.unwrap();
    logs.wait_for_warning("logged-loss").await;
    let guard = locker.lock(KEY).await.unwrap();
    shown.push(format!("{locker:?} {guard:?} {:?}", locker.lock(KEY)));
    server.stop();
    errors.push(guard.release().await.unwrap_err());
    errors.push(locker.lock(KEY).wait(Duration::ZERO).await.unwrap_err());

    shown.extend(errors.iter().map(|e| format!("{} {e:?}", error_chain(e))));
    for text in shown {
        assert!(!text.contains(SECRET), "{text}");
    }
    assert!(logs.levels_of(SECRET).is_empty());
}

#[tokio::test]
async fn a_bad_key_is_invalid_and_never_sent() {
    let server = RedisServer::start();
    let locker = connect(&server.url()).await;
    let before = acquire_commands(&server);
    assert_fails_with(locker.lock("").await, ErrorKind::Invalid, "empty");

    let oversized = locker.lock("k".repeat(1 << 20)).await;
    let message = assert_fails_with(oversized, ErrorKind::Invalid, "bytes");
    assert!(message.len() < 500, "it quotes the whole key");
    assert_eq!(
        (acquire_commands(&server), server.keys().len()),
        (before, 0)
    );
}

#[tokio::test]
async fn a_zero_or_absurd_duration_is_invalid_and_never_sent() {
    let server = RedisServer::start();
    let locker = connect(&server.url()).await;
    let before = acquire_commands(&server);
    let lock = || locker.lock(KEY);
    for bad in [TOO_SHORT, TOO_LONG].concat() {
        assert_fails_with(lock().ttl(bad).await, ErrorKind::Invalid, "ttl");
        assert_fails_with(lock().max_hold(bad).await, ErrorKind::Invalid, "max_hold");
    }
    for bad in TOO_LONG_TO_WAIT {
        assert_fails_with(lock().wait(bad).await, ErrorKind::Invalid, "wait");
    }
    assert_eq!(
        (acquire_commands(&server), server.keys().len()),
        (before, 0)
    );
}

#[tokio::test]
async fn the_longest_durations_work() {
    let server = RedisServer::start();
    let locker = connect(&server.url()).await;
    let request = locker.lock(KEY).ttl(YEAR).wait(YEAR).max_hold(YEAR);
    let guard = request.await.unwrap();
    let status = locker.status(KEY).await.unwrap().unwrap();
    assert!(status.time_left.unwrap() > YEAR * 99 / 100);
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_bad_default_is_invalid_at_connect() {
    let builder = || Locker::builder("memory://");
    for (builder, cause) in [
        (builder().ttl(Duration::ZERO), "ttl"),
        (builder().ttl(Duration::MAX), "ttl"),
        (builder().wait(TOO_LONG_TO_WAIT[0]), "wait"),
        (builder().outage_wait(TOO_LONG_TO_WAIT[1]), "outage_wait"),
        (builder().request_timeout(Duration::ZERO), "timeout"),
        (builder().request_timeout(Duration::MAX), "timeout"),
        (builder().local_handoff(Duration::MAX), "handoff"),
    ] {
        assert_fails_with(builder.connect().await, ErrorKind::Invalid, cause);
    }
}

#[tokio::test]
async fn a_report_with_causes_shows_each_cause_once() {
    let port = ReservedPort::any();
    let error = try_connect(&format!("redis://{}", port.address()))
        .await
        .unwrap_err();
    assert!(error.to_string().contains("refused"), "{error}");
    let error = anyhow::Error::from(error);
    for report in [format!("{error:#}"), format!("{error:?}")] {
        assert_eq!(report.matches("refused").count(), 1, "{report}");
    }
}

#[tokio::test]
async fn an_empty_or_overlong_key_names_the_fix() {
    let locker = connect("memory://").await;
    assert_fails_with(locker.lock("").await, ErrorKind::Invalid, "put fixed text");
    assert_fails_with(
        locker.lock("k".repeat(4097)).await,
        ErrorKind::Invalid,
        "a hash",
    );
}
