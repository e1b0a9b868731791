//! Calls that block their thread, with and without a runtime around them.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use distlock::{Error, ErrorKind, Guard, Locker, distributed_lock};
use distlock_test_support::{
    Flavor, assert_fails, assert_free, assert_freed, eventually_blocking, on_new_runtime, past,
    waiters_reach,
};
use futures_util::future::join_all;
use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::oneshot;

use crate::fixture::{Fixture, KEY, SHORT_LEASE};

#[distributed_lock(key = "<key>", with(key = KEY), locker = locker)]
fn locked<T>(locker: &Locker, body: impl FnOnce() -> T) -> Result<T, Error> {
    Ok(body())
}

/// Runs `work` on a thread that has no runtime.
fn on_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> BoxFuture<'static, T> {
    let (sender, output) = oneshot::channel();
    std::thread::spawn(move || drop(sender.send(work())));
    output.map(|it| it.expect("the thread panicked")).boxed()
}

/// Tries the lock once from a new thread, which cannot re-enter it.
fn try_from_another_thread(locker: &Locker) -> Result<(), Error> {
    let attempt = || {
        locker
            .lock(KEY)
            .wait(Duration::ZERO)
            .blocking()?
            .release_blocking()
    };
    std::thread::scope(|scope| scope.spawn(attempt).join()).unwrap()
}

pub async fn callers_in_every_context_exclude_each_other(fx: &Fixture) {
    const CALLS: usize = 10;
    let (is_inside, done) = (
        Arc::new(AtomicBool::new(false)),
        Arc::new(AtomicUsize::new(0)),
    );
    let work = |locker: &Locker| {
        let (locker, is_inside, done) = (locker.clone(), is_inside.clone(), done.clone());
        let body = move || {
            assert!(!is_inside.swap(true, SeqCst), "two holders");
            std::thread::sleep(Duration::from_millis(1));
            done.fetch_add(1, SeqCst);
            is_inside.store(false, SeqCst);
        };
        move || (0..CALLS).for_each(|_| locked(&locker, &body).unwrap())
    };
    let mut callers = vec![on_thread(work(&fx.locker)), on_thread(work(&fx.peer))];
    callers.push(
        tokio::task::spawn_blocking(work(&fx.locker))
            .map(Result::unwrap)
            .boxed(),
    );
    for flavor in Flavor::ALL {
        let (in_block_on, in_task) = (work(&fx.locker), work(&fx.peer));
        let both = async move {
            in_block_on();
            tokio::spawn(async move { in_task() }).await.unwrap();
        };
        callers.push(on_new_runtime(flavor, both).boxed());
    }
    join_all(callers).await;
    assert_eq!(done.load(SeqCst), 7 * CALLS);
    assert_free(&fx.peer, KEY).await;
    fx.assert_nothing_is_left().await;
}

pub async fn the_lock_is_renewed_while_the_body_blocks_its_runtime(fx: &Fixture) {
    let (request, peer) = (fx.locker.lock(KEY).ttl(SHORT_LEASE), fx.peer.clone());
    let body = move |lease: distlock::Lease| {
        std::thread::sleep(past(SHORT_LEASE));
        assert_fails(try_from_another_thread(&peer), ErrorKind::Busy);
        lease.is_held()
    };
    let call = async move { request.run_blocking(body) };
    assert!(on_new_runtime(Flavor::CurrentThread, call).await.unwrap());
    assert_free(&fx.peer, KEY).await;
}

pub async fn a_panic_releases(fx: &Fixture) {
    let locker = fx.locker.clone();
    let call = move || locked(&locker, || panic!("the body"));
    assert!(
        tokio::task::spawn_blocking(call)
            .await
            .is_err_and(|it| it.is_panic())
    );
    assert_freed(&fx.peer, KEY).await;
}

pub async fn a_nested_call_re_enters_on_its_own_thread_only(fx: &Fixture) {
    let locker = fx.locker.clone();
    on_thread(move || {
        let outer = || {
            assert_eq!(locked(&locker, || 7).unwrap(), 7);
            assert_fails(try_from_another_thread(&locker), ErrorKind::Busy);
        };
        locked(&locker, outer).unwrap();
        try_from_another_thread(&locker).unwrap();

        let _guard = locker.lock(KEY).blocking().unwrap();
        let again = locker.lock(KEY).wait(Duration::ZERO).run_blocking(|_| ());
        assert_fails(again, ErrorKind::Busy);
    })
    .await;
}

pub async fn blocking_and_async_calls_re_enter_each_other(fx: &Fixture) {
    let in_async = fx
        .locker
        .lock(KEY)
        .run(|_| async { locked(&fx.locker, || 7) });
    assert_eq!(in_async.await.unwrap().unwrap(), 7);

    let locker = fx.locker.clone();
    on_thread(move || {
        let runtime = Flavor::CurrentThread.runtime();
        let inner = || locker.lock(KEY).wait(Duration::ZERO).run(|_| async {});
        let outer = || {
            runtime.block_on(inner()).unwrap();
            let spawned = runtime.block_on(runtime.spawn(inner())).unwrap();
            assert_fails(spawned, ErrorKind::Busy);
        };
        locked(&locker, outer).unwrap();
    })
    .await;
}

pub async fn a_task_that_has_used_up_its_budget_can_block(fx: &Fixture) {
    for flavor in Flavor::ALL {
        let (locker, _held) = (fx.locker.clone(), fx.peer.lock(KEY).await.unwrap());
        let task = async move {
            while tokio::task::coop::consume_budget().now_or_never().is_some() {}
            locker.lock(KEY).wait(Duration::from_millis(20)).blocking()
        };
        let outcome = on_new_runtime(flavor, async { tokio::spawn(task).await.unwrap() });
        assert_fails(outcome.await, ErrorKind::Busy);
    }
}

pub async fn a_call_that_blocks_a_worker_lets_the_task_ahead_of_it_run(fx: &Fixture) {
    let locker = fx.locker.clone();
    let task = async move {
        let held = locker.lock(KEY).await.unwrap();
        let ahead = tokio::spawn(locker.lock(KEY).wait_forever().run(|_| async {}));
        waiters_reach(&locker, KEY, 1).await;
        drop(held);
        locked(&locker, || ()).unwrap();
        ahead.await.unwrap().unwrap();
    };
    on_new_runtime(Flavor::MultiThread, async {
        tokio::spawn(task).await.unwrap()
    })
    .await;
}

pub async fn a_release_in_a_thread_local_destructor_does_not_panic(fx: &Fixture) {
    struct ReleaseOnDrop(RefCell<Option<Guard>>);
    impl Drop for ReleaseOnDrop {
        fn drop(&mut self) {
            let _ = self.0.take().unwrap().release_blocking();
        }
    }
    thread_local!(static HELD: ReleaseOnDrop = const { ReleaseOnDrop(RefCell::new(None)) });

    let request = fx.locker.lock(KEY);
    // This is used before tokio's own thread-local, so it is destroyed after that.
    on_thread(|| HELD.with(|held| drop(held.0.replace(request.blocking().ok())))).await;
    assert_freed(&fx.peer, KEY).await;
}

pub async fn a_body_that_outlives_its_lease_sees_that_and_returns_its_value(fx: &Fixture) {
    let request = fx.locker.lock(KEY).max_hold(SHORT_LEASE);
    let body = |lease: distlock::Lease| {
        eventually_blocking("the lease ends", || !lease.is_held());
        lease.time_left()
    };
    let time_left = on_thread(move || request.run_blocking(body)).await;
    assert_eq!(time_left.unwrap(), Some(Duration::ZERO));
    assert_free(&fx.peer, KEY).await;
}
