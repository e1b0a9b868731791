//! A process that ends normally leaves no key.

use std::time::{Duration, Instant};

use distlock::Locker;
use distlock_test_support::{
    Flavor, Proxy, RedisServer, RedlockGroup, TestProcess, builder, eventually_blocking, is_child,
    soon,
};
use futures_util::future::try_join_all;

use crate::fixture::{Fixture, KEY, SHORT_TIMEOUT, connect};

/// Spawns a locked job, drops the runtime as the end of `#[tokio::main]` does, and exits.
#[test]
#[ignore = "not a test: the entry point of the processes that exit"]
fn main() {
    if !is_child() {
        return;
    }
    Flavor::MultiThread.runtime().block_on(async {
        let locker = connect(&std::env::var("SERVER_URL").unwrap()).await;
        let (has_begun, begun) = tokio::sync::oneshot::channel();
        tokio::spawn(locker.lock(KEY).run(|_| {
            has_begun.send(()).unwrap();
            std::future::pending::<()>()
        }));
        begun.await.unwrap();
        // A second job is dropped while its acquire is in flight.
        tokio::spawn(locker.lock("second").run(|_| std::future::pending::<()>()));
        tokio::task::yield_now().await;
        if std::env::var("SHUTS_DOWN").unwrap() == "true" {
            locker.shutdown().await;
        }
    });
    std::process::exit(0);
}

fn assert_exits_successfully(child: &mut TestProcess) {
    eventually_blocking("it exits", || child.process.exit_status().is_some());
    assert!(child.process.exit_status().unwrap().success());
}

fn assert_exits_leave_no_key(url: &str, times: usize, keys: impl Fn() -> Vec<String>) {
    for time in 0..times {
        let shuts_down = (time % 2 == 0).to_string();
        let env = [("SERVER_URL", url), ("SHUTS_DOWN", &shuts_down)];
        let mut child = TestProcess::start("exits::main", &env);
        assert_exits_successfully(&mut child);
        // With Redlock the last release may still be in flight. This wait cannot end by expiry,
        // since the `ttl` is `LONG`.
        eventually_blocking(&format!("exit {time} leaves no key"), || keys().is_empty());
    }
}

#[test]
fn a_job_that_is_dropped_with_its_runtime_leaves_no_key() {
    let server = RedisServer::start();
    assert_exits_leave_no_key(&server.url(), 200, || server.keys());
}

#[test]
fn an_exit_waits_for_a_release_that_takes_two_slow_round_trips() {
    let server = RedisServer::start();
    let proxy = Proxy::start(server.address());
    proxy.delay(Duration::from_millis(20));
    let url = format!("redis://{}?scripts=off", proxy.address());
    assert_exits_leave_no_key(&url, 2, || server.keys());
}

#[test]
fn an_exit_leaves_no_key_on_any_redlock_server() {
    let redlock = RedlockGroup::start(3);
    assert_exits_leave_no_key(&redlock.url(), 20, || redlock.keys());
}

#[tokio::test(flavor = "multi_thread")]
async fn shutdown_goes_on_while_releases_are_answered() {
    let server = RedisServer::start();
    let proxy = Proxy::start(server.address());
    let locker = builder(&format!("redis://{}?scripts=off", proxy.address()));
    let locker = locker
        .request_timeout(SHORT_TIMEOUT)
        .connect()
        .await
        .unwrap();
    let locks = (0..120).map(|n| locker.lock(format!("job:{n}")).into_future());
    let guards = try_join_all(locks).await.unwrap();

    // Without scripts, each release takes two round trips by itself. Together they take longer
    // than twice the request timeout.
    proxy.delay(Duration::from_millis(10));
    let start = Instant::now();
    drop(guards);
    locker.shutdown().await;
    assert!(
        start.elapsed() > SHORT_TIMEOUT * 2,
        "the releases were too quick"
    );
    assert_eq!(server.keys(), [""; 0]);
}

#[tokio::test]
async fn shutdown_gives_up_on_a_server_that_answers_nothing() {
    let fx = Fixture::with_request_timeout(SHORT_TIMEOUT).await;
    let guard = fx.faulty.lock(KEY).await.unwrap();
    fx.proxy.refuse();
    drop(guard);
    soon("shutdown returns", fx.faulty.shutdown()).await;
    fx.proxy.heal();
    fx.wait_until_key_is_gone().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "not a test: the entry point of a process that exits while it acquires locks"]
async fn busy_main() {
    if !is_child() {
        return;
    }
    let locker = Locker::builder(std::env::var("SERVER_URL").unwrap());
    let locker = locker
        .request_timeout(SHORT_TIMEOUT)
        .connect()
        .await
        .unwrap();
    let (has_begun, mut begun) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(async move {
        loop {
            drop(locker.lock(KEY).await);
            has_begun.send(()).unwrap();
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    });
    begun.recv().await;
    std::process::exit(0);
}

#[test]
fn a_task_that_goes_on_locking_beside_a_frozen_server_does_not_hold_up_the_exit() {
    let redlock = RedlockGroup::start(3);
    redlock.servers[0].pause();
    let mut child = TestProcess::start("exits::busy_main", &[("SERVER_URL", &redlock.url())]);
    assert_exits_successfully(&mut child);
}
