//! `distlock status`, `distlock list` and `distlock release`.

use distlock_test_support::{
    Cluster, LONG, RedisServer, queue_up, soon, waiters_reach, with_option,
};
use serde_json::{Value, json};

use crate::fixture::*;

/// Runs the program with `--json`, and parses its output.
fn json_of(url: &str, arguments: &[&str]) -> Value {
    serde_json::from_str(&stdout_of(url, &[arguments, &["--json"]].concat())).unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn status_shows_the_holder_and_release_hands_the_lock_to_the_waiter() {
    let server = RedisServer::start();
    let url = &server.url();
    assert_eq!(stdout_of(url, &["status", "job"]), "\"job\" is free\n");
    assert_eq!(json_of(url, &["status", "job"]), Value::Null);

    let locker = connect(url).await;
    let held = locker.lock("job").await.unwrap();
    let waiter = queue_up(&connect(url).await, "job");
    waiters_reach(&locker, "job", 1).await;
    let status = json_of(url, &["status", "job"]);
    let seen = ["key", "pid", "waiters"].map(|field| status[field].clone());
    assert_eq!(seen, [json!("job"), json!(std::process::id()), json!(1)]);
    assert!(status["time_left_ms"].as_u64() > Some(60_000) && status["held_for_ms"].is_u64());
    let table = stdout_of("", &["--url", url, "status", "job"]);
    assert!(table.starts_with("KEY  HOST") && table.contains(status["host"].as_str().unwrap()));

    assert!(stdout_of(url, &["release", "job", "--force"]).starts_with("evicted"));
    let _next = soon("the waiter acquires", waiter).await.unwrap();
    assert_eq!(
        held.fence().await.unwrap_err().kind(),
        distlock::ErrorKind::Lost
    );
}

#[tokio::test]
async fn status_and_list_show_every_reader_and_permit_holder() {
    let server = RedisServer::start();
    let (url, pid) = (&server.url(), std::process::id());
    let locker = connect(url).await;
    let mut held = Vec::new();
    for _ in 0..2 {
        held.push(locker.lock("permits").permits(3).await.unwrap());
        held.push(locker.lock("readers").shared().await.unwrap());
    }

    let listed = json_of(url, &["list"]);
    for (index, key) in ["permits", "readers"].into_iter().enumerate() {
        for status in [&json_of(url, &["status", key]), &listed[index]] {
            let holder = json!({ "host": status["host"], "pid": pid });
            assert_eq!(status["holders"], json!([holder, holder]));
            assert_eq!(status["is_released"], false);
        }
        for table in [stdout_of(url, &["status", key]), stdout_of(url, &["list"])] {
            let is_holder = |row: &&str| row.starts_with(key) && row.contains(&format!(" {pid} "));
            assert_eq!(table.lines().filter(is_holder).count(), 2, "{table}");
        }
    }
}

#[tokio::test]
async fn a_key_that_is_kept_for_min_hold_is_shown_as_released() {
    let server = RedisServer::start();
    let url = &server.url();
    let held = connect(url).await.lock("job").min_hold(LONG).await.unwrap();
    assert!(stdout_of(url, &["status", "job"]).ends_with("  held\n"));
    held.release().await.unwrap();
    for command in ["status", "list"] {
        let table = stdout_of(url, &[command, "job"]);
        assert!(table.ends_with("released, kept for min_hold\n"), "{table}");
    }
    assert_eq!(json_of(url, &["status", "job"])["is_released"], true);
    assert_eq!(json_of(url, &["list"])[0]["is_released"], true);
}

#[test]
fn a_key_whose_holder_is_unknown_has_a_row_and_no_holders() {
    let server = RedisServer::start();
    server.run(&["SET", "lock:job", "theirs~@1", "PX", "120000"]);
    let status = json_of(&server.url(), &["status", "job"]);
    assert_eq!(status["holders"], json!([]));
    assert_eq!(status["is_released"], false);
    assert!(stdout_of(&server.url(), &["list"]).contains("\njob  -  "));
}

#[tokio::test]
async fn list_covers_every_shard_and_escapes_control_characters() {
    let cluster = Cluster::start();
    let control_key = "job:\x1b[2J\t\n\u{9b}券";
    let keys = (0..40)
        .map(|n| format!("job:{n}"))
        .chain([control_key.into(), "other".into()]);
    let _held = connect(&cluster.url()).await.lock_all(keys).await.unwrap();
    assert!(
        cluster
            .servers
            .iter()
            .all(|server| !server.keys().is_empty())
    );

    let table = stdout_of(&cluster.url(), &["list", "job:"]);
    // The header and 41 keys.
    assert_eq!(table.lines().count(), 42);
    assert!(table.contains(r"job:\u{1b}[2J\t\n\u{9b}券"), "{table}");
    let text = stdout_of(&cluster.url(), &["list", "--json"]);
    assert!(!(table + &text).contains(|c: char| c.is_control() && c != '\n'));
    assert_eq!(
        serde_json::from_str::<Value>(&text).unwrap()[0]["key"],
        control_key
    );
    assert_eq!(json_of(&cluster.url(), &["list", "job*"]), json!([]));
}

#[test]
fn the_applications_data_is_neither_listed_nor_deleted() {
    let server = RedisServer::start();
    server.run(&["HSET", "user:1", "name", "A"]);
    server.run(&["SET", "stock:7", "100"]);
    for option in ["prefix=", "prefix=&scripts=off", "layout=redisson"] {
        let url = &with_option(&server.url(), option);
        assert_eq!(json_of(url, &["list"]), json!([]));
        for key in ["user:1", "stock:7"] {
            let (code, _, err) = output_of(url, &["release", key, "--force"]);
            assert!(
                code == 2 && err.contains("may be data") && server.exists(key),
                "{err}"
            );
        }
    }
}
