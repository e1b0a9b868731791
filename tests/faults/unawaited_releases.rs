//! With `await_release(false)`, a call does not wait for its release, and the release still happens.

use distlock::Locker;
use distlock_test_support::{
    Flavor, Proxy, RedisServer, RequestFault, TestProcess, builder, eventually_blocking, is_child,
    queue_up, soon, waiters_reach,
};

use crate::fixture::{KEY, STORED_KEY, connect, wait_for_empty_server};

fn without_waiting(url: &str) -> Locker {
    builder(url).await_release(false).connect_lazy().unwrap()
}

#[tokio::test]
async fn the_call_returns_before_the_reply_and_a_drain_waits_for_it() {
    let server = RedisServer::start();
    let proxy = Proxy::start(server.address());
    let locker = without_waiting(&format!("redis://{}", proxy.address()));
    let call = locker.lock(KEY).run(|_| async { proxy.hold_replies() });
    soon("the call returns", call).await.unwrap();
    wait_for_empty_server(&server).await;
    assert_eq!(locker.drain(Default::default()).await, 1);
    proxy.heal();
    assert_eq!(
        soon("it drains", locker.drain(std::time::Duration::MAX)).await,
        0
    );
}

#[tokio::test]
async fn a_process_that_queued_during_the_body_gets_the_lock() {
    let server = RedisServer::start();
    let (locker, other) = (without_waiting(&server.url()), connect(&server.url()).await);
    let mut waiter = None;
    let body = async |_| {
        waiter = Some(queue_up(&other, KEY));
        waiters_reach(&locker, KEY, 1).await;
    };
    locker.lock(KEY).run(body).await.unwrap();
    let next = soon("the waiter acquires", waiter.unwrap()).await.unwrap();
    next.release().await.unwrap();
    wait_for_empty_server(&server).await;
}

#[tokio::test]
async fn a_release_that_is_lost_is_sent_again() {
    let server = RedisServer::start();
    let proxy = Proxy::start(server.address());
    let locker = without_waiting(&format!("redis://{}", proxy.address()));
    let body = |_| async { proxy.fault_on_request("EVAL", RequestFault::Stall) };
    locker.lock(KEY).run(body).await.unwrap();
    proxy.wait_for_fault().await;
    assert!(server.exists(STORED_KEY));
    proxy.cut();
    wait_for_empty_server(&server).await;
}

#[test]
fn the_key_is_released_although_its_runtime_is_idle_or_dropped() {
    let server = RedisServer::start();
    let locker = without_waiting(&server.url());
    for is_dropped in [false, true] {
        let runtime = Flavor::CurrentThread.runtime();
        let call = locker.lock(KEY).run(|_| async {});
        runtime.block_on(call).unwrap();
        let _idle = (!is_dropped).then_some(runtime);
        eventually_blocking("the key is gone", || !server.exists(STORED_KEY));
    }
}

#[test]
fn a_blocking_call_releases() {
    let server = RedisServer::start();
    let locker = without_waiting(&server.url());
    locker.lock(KEY).run_blocking(|_| ()).unwrap();
    eventually_blocking("the key is gone", || !server.exists(STORED_KEY));
}

#[tokio::test]
#[ignore = "not a test: the entry point of a process that exits as soon as its call returns"]
async fn main() {
    if is_child() {
        let locker = without_waiting(&std::env::var("SERVER_URL").unwrap());
        locker.lock(KEY).run(|_| async {}).await.unwrap();
        std::process::exit(0);
    }
}

#[test]
fn a_process_that_exits_at_once_leaves_no_key() {
    let server = RedisServer::start();
    let env = [("SERVER_URL", &*server.url())];
    let mut child = TestProcess::start("unawaited_releases::main", &env);
    eventually_blocking("it exits", || child.process.exit_status().is_some());
    assert!(child.process.exit_status().unwrap().success());
    assert_eq!(server.keys(), [""; 0]);
}
