//! Sharing a key with programs that do not use distlock.

use std::time::Duration;

use distlock::ErrorKind;
use distlock_test_support::{assert_busy, assert_fails, eventually, queue_up, soon};

use crate::fixture::{Fixture, KEY, STORED_KEY, wait_for_empty_server};

const SET_NX: [&str; 6] = ["SET", STORED_KEY, "theirs", "NX", "PX", "120000"];

#[tokio::test]
async fn a_hand_written_lock_is_kept_out() {
    let fx = Fixture::start().await;
    let guard = fx.direct.lock(KEY).await.unwrap();
    assert_eq!(fx.server.query::<Option<String>>(&SET_NX), None);
    guard.release().await.unwrap();
    assert!(fx.server.query::<Option<String>>(&SET_NX).is_some());
}

#[tokio::test]
async fn a_hand_written_lock_is_waited_for() {
    let fx = Fixture::start().await;
    fx.server.run(&SET_NX);
    let before = fx.server.script_calls();
    let waiter = queue_up(&fx.direct, KEY);
    eventually("it polls", async || fx.server.script_calls() > before + 2).await;
    assert_eq!(fx.server.get(STORED_KEY).unwrap(), b"theirs");

    fx.server.run(&["DEL", STORED_KEY]);
    let guard = soon("the waiter acquires", waiter).await.unwrap();
    guard.release().await.unwrap();
    wait_for_empty_server(&fx.server).await;
}

#[tokio::test]
async fn any_foreign_value_is_busy_and_has_no_known_holder() {
    let fx = Fixture::start().await;
    let writes: [&[&str]; 5] = [
        &["SET", STORED_KEY, "theirs"],
        &["SET", STORED_KEY, ""],
        &["SET", STORED_KEY, "dl1:"],
        &["HSET", STORED_KEY, "thread", "1"],
        &["RPUSH", STORED_KEY, "item"],
    ];
    for write in writes {
        fx.server.run(write);
        assert_busy(&fx.direct, KEY).await;
        let waited = fx.direct.lock(KEY).wait(Duration::from_millis(50)).await;
        assert_fails(waited, ErrorKind::Busy);

        let status = fx.direct.status(KEY).await.unwrap().unwrap();
        assert!(status.holder.is_none(), "{write:?}");
        assert_eq!(status.time_left, None, "{write:?}");
        assert_eq!(fx.server.query::<u8>(&["DEL", STORED_KEY]), 1);
    }
    wait_for_empty_server(&fx.server).await;
}

#[tokio::test]
async fn a_key_replaced_by_another_type_is_lost_and_left_alone() {
    let fx = Fixture::start().await;
    let guard = fx.direct.lock(KEY).await.unwrap();
    fx.server.run(&["DEL", STORED_KEY]);
    fx.server.run(&["HSET", STORED_KEY, "thread", "1"]);
    assert_fails(guard.release().await, ErrorKind::Lost);
    assert!(fx.server.exists(STORED_KEY));
}
