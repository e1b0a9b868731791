//! A connection closes when its runtime is dropped, but a `Locker` must keep working.

use distlock::ErrorKind;
use distlock_test_support::{
    Flavor, RedisServer, assert_fails, assert_free, eventually, eventually_blocking,
    on_new_runtime, past, queue_up, waiters_reach,
};

use crate::fixture::{Fixture, KEY, SHORT_TTL, STORED_KEY, connect, wait_for_empty_server};

#[tokio::test]
async fn dropped_runtimes_leave_no_connections() {
    let server = RedisServer::start();
    let url = server.url();
    let locker = on_new_runtime(Flavor::CurrentThread, async move { connect(&url).await }).await;
    for flavor in Flavor::ALL.repeat(5) {
        let locker = locker.clone();
        on_new_runtime(flavor, async move { assert_free(&locker, KEY).await }).await;
    }
    eventually(
        "only the background thread's connection is left",
        async || server.connections() <= 1,
    )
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
    let fx = Fixture::start().await;
    let locker = fx.faulty.clone();
    let acquire = async move { locker.lock(KEY).ttl(SHORT_TTL).await.unwrap() };
    let guard = on_new_runtime(Flavor::CurrentThread, acquire).await;
    let other = fx.direct.lock(KEY).wait(past(SHORT_TTL)).await;
    assert_fails(other, ErrorKind::Busy);
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_runtime_dropped_while_waiting_leaves_the_queue() {
    let fx = Fixture::start().await;
    let guard = fx.direct.lock(KEY).await.unwrap();
    let (waiting, observer) = (fx.faulty.clone(), fx.direct.clone());
    on_new_runtime(Flavor::CurrentThread, async move {
        queue_up(&waiting, KEY);
        waiters_reach(&observer, KEY, 1).await;
    })
    .await;
    waiters_reach(&fx.direct, KEY, 0).await;
    guard.release().await.unwrap();
    wait_for_empty_server(&fx.server).await;
}

#[test]
fn a_runtime_dropped_between_grant_and_reply_frees_the_key() {
    let runtime = Flavor::CurrentThread.runtime();
    let fx = runtime.block_on(async {
        let fx = Fixture::start().await;
        fx.proxy.hold_replies();
        queue_up(&fx.faulty, KEY);
        fx.wait_for_key().await;
        fx
    });
    drop(runtime);
    fx.proxy.heal();
    eventually_blocking("the key is gone", || !fx.server.exists(STORED_KEY));
}
