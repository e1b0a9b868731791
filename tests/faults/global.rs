//! The global `Locker` and `DISTLOCK_URL`.
//!
//! A process has one global, so each test does its work in a child process.

use distlock::{Error, ErrorKind, Locker, distributed_lock, global, set_global};
use distlock_test_support::{
    Flavor, RedisServer, ReservedPort, TestProcess, assert_busy, assert_fails, is_child,
};

use crate::fixture::{KEY, connect};

#[distributed_lock(key = "coupon:<id>", wait = "1s")]
async fn locked<T>(id: u32, body: impl Future<Output = T>) -> Result<T, Error> {
    Ok(body.await)
}

/// Runs `test` in a process of its own. `setup` runs in the parent, and gives the child's
/// `DISTLOCK_URL` and a value, such as a server, that is kept until the child has ended.
fn in_own_process<T>(setup: impl FnOnce() -> (Option<String>, T), test: impl FnOnce()) {
    if is_child() {
        return test();
    }
    let (url, _alive) = setup();
    let env = url.as_deref().map(|url| ("DISTLOCK_URL", url));
    TestProcess::rerun_this_test(env.as_slice());
}

fn no_url() -> (Option<String>, ()) {
    (None, ())
}

fn wrong_url() -> (Option<String>, ()) {
    (Some("carrier-pigeon://loft".to_owned()), ())
}

fn redis_url() -> (Option<String>, RedisServer) {
    let server = RedisServer::start();
    (Some(server.url()), server)
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    Flavor::CurrentThread.runtime().block_on(future)
}

async fn assert_the_attribute_locks_at_the_url() {
    let other = connect(&std::env::var("DISTLOCK_URL").unwrap()).await;
    locked(7, assert_busy(&other, KEY)).await.unwrap();
    assert!(other.status(KEY).await.unwrap().is_none());
}

#[test]
fn with_no_global_and_no_url_the_call_fails_and_says_how_to_set_one() {
    in_own_process(no_url, || {
        let result = block_on(locked(7, async { panic!("the body ran") }));
        let message = assert_fails(result, ErrorKind::Config).to_string();
        assert!(message.contains("DISTLOCK_URL"), "{message}");
        assert!(message.contains("set_global"), "{message}");
    });
}

#[test]
fn the_first_use_reads_the_url() {
    in_own_process(redis_url, || {
        block_on(assert_the_attribute_locks_at_the_url());
    });
}

#[test]
fn the_global_is_available_outside_a_runtime() {
    in_own_process(redis_url, || {
        let locker = global().unwrap();
        assert!(std::ptr::eq(locker, global().unwrap()));
        block_on(assert_the_attribute_locks_at_the_url());
    });
}

#[test]
fn the_error_for_a_wrong_url_names_the_variable() {
    in_own_process(wrong_url, || {
        let error = assert_fails(global(), ErrorKind::Config);
        let message = format!("{:#}", anyhow::Error::from(error));
        assert!(message.contains("DISTLOCK_URL"), "{message}");
        assert!(message.contains("carrier-pigeon"), "{message}");
    });
}

#[test]
fn an_unreachable_server_is_unavailable_and_never_a_local_lock() {
    let unreachable = || {
        let port = ReservedPort::any();
        (Some(format!("redis://{}", port.address())), port)
    };
    in_own_process(unreachable, || {
        let result = block_on(locked(7, async { panic!("the body ran") }));
        assert_fails(result, ErrorKind::Unavailable);
    });
}

#[test]
fn set_global_works_after_a_failed_first_use_and_only_once() {
    in_own_process(wrong_url, || {
        block_on(async {
            assert_fails(locked(7, async {}).await, ErrorKind::Config);
            let first = Locker::connect("memory://").await.unwrap();
            set_global(first.clone()).unwrap();
            let second = Locker::connect("memory://").await.unwrap();
            assert_fails(set_global(second), ErrorKind::Config);

            let status = locked(7, first.status(KEY)).await.unwrap();
            assert!(status.unwrap().is_some());
        });
    });
}

#[test]
fn one_global_serves_several_runtimes_in_turn() {
    in_own_process(redis_url, || {
        let url = std::env::var("DISTLOCK_URL").unwrap();
        set_global(block_on(connect(&url))).unwrap();
        for flavor in Flavor::ALL.repeat(3) {
            let runtime = flavor.runtime();
            runtime.block_on(assert_the_attribute_locks_at_the_url());
        }
    });
}
