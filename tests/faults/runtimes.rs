//! A connection dies with its runtime, and a `Locker` must not.

use distlock::ErrorKind;
use distlock_test_support::{
    Flavor, RedisServer, assert_fails, assert_free, eventually, eventually_blocking,
    on_new_runtime, queue_up, waiters_reach,
};

use crate::rig::{KEY, Rig, SHORT_TTL, STORED, connect, server_empties};

#[tokio::test]
async fn runtimes_that_come_and_go_leave_no_connections() {
    let server = RedisServer::start();
    let url = server.url();
    let locker = on_new_runtime(Flavor::CurrentThread, async move { connect(&url).await }).await;
    for flavor in Flavor::ALL.repeat(5) {
        let locker = locker.clone();
        on_new_runtime(flavor, async move { assert_free(&locker, KEY).await }).await;
    }
    eventually("only the lease thread's is left", async || {
        server.connections() <= 1
    })
    .await;
}

#[test]
fn a_runtime_that_is_idle_does_not_stall_another() {
    let server = RedisServer::start();
    let [idle, active] = [(); 2].map(|()| Flavor::CurrentThread.runtime());
    let locker = idle.block_on(connect(&server.url()));
    let guard = idle.block_on(async { locker.lock(KEY).await.unwrap() });
    active.block_on(async {
        guard.release().await.unwrap();
        assert_free(&locker, KEY).await;
    });
}

#[tokio::test]
async fn a_lease_is_renewed_after_its_runtime_is_gone() {
    let rig = Rig::start().await;
    let locker = rig.faulty.clone();
    let acquire = async move { locker.lock(KEY).ttl(SHORT_TTL).await.unwrap() };
    let guard = on_new_runtime(Flavor::CurrentThread, acquire).await;
    let rival = rig.direct.lock(KEY).wait(SHORT_TTL * 3 / 2).await;
    assert_fails(rival, ErrorKind::Busy);
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_runtime_dropped_while_waiting_leaves_the_queue() {
    let rig = Rig::start().await;
    let guard = rig.direct.lock(KEY).await.unwrap();
    let (waiting, observer) = (rig.faulty.clone(), rig.direct.clone());
    on_new_runtime(Flavor::CurrentThread, async move {
        queue_up(&waiting, KEY);
        waiters_reach(&observer, KEY, 1).await;
    })
    .await;
    waiters_reach(&rig.direct, KEY, 0).await;
    guard.release().await.unwrap();
    server_empties(&rig.server).await;
}

#[test]
fn a_runtime_dropped_between_grant_and_reply_frees_the_key() {
    let runtime = Flavor::CurrentThread.runtime();
    let rig = runtime.block_on(async {
        let rig = Rig::start().await;
        rig.proxy.hold_replies();
        queue_up(&rig.faulty, KEY);
        rig.key_appears().await;
        rig
    });
    drop(runtime);
    rig.proxy.heal();
    eventually_blocking("the key is gone", || !rig.server.exists(STORED));
}
