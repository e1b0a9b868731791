//! Sharing a key with programs that do not use distlock.

use std::time::Duration;

use distlock::ErrorKind;
use distlock_test_support::{assert_busy, assert_fails, eventually, queue_up, soon};

use crate::rig::{KEY, Rig, STORED, server_empties};

const SET_NX: [&str; 6] = ["SET", STORED, "theirs", "NX", "PX", "120000"];

#[tokio::test]
async fn a_hand_written_lock_is_kept_out() {
    let rig = Rig::start().await;
    let guard = rig.direct.lock(KEY).await.unwrap();
    assert_eq!(rig.server.query::<Option<String>>(&SET_NX), None);
    guard.release().await.unwrap();
    assert!(rig.server.query::<Option<String>>(&SET_NX).is_some());
}

#[tokio::test]
async fn a_hand_written_lock_is_waited_for() {
    let rig = Rig::start().await;
    rig.server.run(&SET_NX);
    let before = rig.server.script_calls();
    let waiter = queue_up(&rig.direct, KEY);
    eventually("it spins", async || rig.server.script_calls() > before + 2).await;
    assert_eq!(rig.server.get(STORED).unwrap(), b"theirs");

    rig.server.run(&["DEL", STORED]);
    let guard = soon("the waiter acquires", waiter).await.unwrap();
    guard.release().await.unwrap();
    server_empties(&rig.server).await;
}

#[tokio::test]
async fn any_foreign_value_is_busy_and_has_no_known_holder() {
    let rig = Rig::start().await;
    let writes: [&[&str]; 5] = [
        &["SET", STORED, "theirs"],
        &["SET", STORED, ""],
        &["SET", STORED, "dl1:"],
        &["HSET", STORED, "thread", "1"],
        &["RPUSH", STORED, "item"],
    ];
    for write in writes {
        rig.server.run(write);
        assert_busy(&rig.direct, KEY).await;
        let waited = rig.direct.lock(KEY).wait(Duration::from_millis(50)).await;
        assert_fails(waited, ErrorKind::Busy);

        let status = rig.direct.status(KEY).await.unwrap().unwrap();
        assert!(status.holder.is_none(), "{write:?}");
        assert_eq!(status.time_left, None, "{write:?}");
        assert_eq!(rig.server.query::<u8>(&["DEL", STORED]), 1);
    }
    server_empties(&rig.server).await;
}

#[tokio::test]
async fn a_key_replaced_by_another_type_is_lost_and_left_alone() {
    let rig = Rig::start().await;
    let guard = rig.direct.lock(KEY).await.unwrap();
    rig.server.run(&["DEL", STORED]);
    rig.server.run(&["HSET", STORED, "thread", "1"]);
    assert_fails(guard.release().await, ErrorKind::Lost);
    assert!(rig.server.exists(STORED));
}
