//! What a detached body keeps from its caller. The behaviour suite tests its lock on every store.

use std::future::pending;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use distlock::{Error, ErrorKind, Locker, distributed_lock};
use distlock_test_support::{Flavor, LONG, assert_fails, assert_freed};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::support::{held_keys, is_held, locker, require_send};

const SECOND: Duration = Duration::from_secs(1);

#[distributed_lock(key = "<key>", detach, locker = locks)]
async fn detached<T: Send + 'static>(
    locks: Locker,
    key: &'static str,
    body: impl Future<Output = T> + Send + 'static,
) -> Result<T, Error> {
    Ok(body.await)
}

#[tokio::test]
async fn a_panic_reaches_the_caller_and_releases() {
    let locks = locker().await;
    let call = detached(locks.clone(), "k", async { std::panic::panic_any(7_u8) });
    let panic = AssertUnwindSafe(call).catch_unwind().await.unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&7_u8));
    assert_freed(&locks, "k").await;
}

#[tokio::test(start_paused = true)]
async fn a_lost_lease_cancels_the_body_unless_it_is_told_to_finish() {
    #[distributed_lock(key = "k", detach, max_hold = "1s", locker = locks)]
    async fn cancelled(locks: Locker) -> Result<(), Error> {
        pending().await
    }

    #[distributed_lock(key = "k", detach, max_hold = "1s", on_lost = "finish", locker = locks, lease = lease)]
    async fn finished(locks: Locker) -> Result<bool, Error> {
        sleep(LONG).await;
        Ok(lease.is_held())
    }
    assert_fails(cancelled(locker().await).await, ErrorKind::Lost);
    assert!(!finished(locker().await).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_re_entered_key_stays_held_until_the_body_ends() {
    let locks = locker().await;
    let (end, ended) = oneshot::channel::<()>();
    let outer = locks.lock("k").run(|_| detached(locks.clone(), "k", ended));
    assert!(timeout(LONG, outer).await.is_err());
    sleep(LONG).await;
    assert!(is_held(&locks, "k").await);
    drop(end);
    assert_freed(&locks, "k").await;
}

#[tokio::test(start_paused = true)]
async fn the_body_re_enters_its_callers_locks_only_while_the_caller_awaits_it() {
    let locks = locker().await;
    let (report, reported) = oneshot::channel();
    let inner = locks.clone();
    let body = async move {
        let try_outer = || inner.lock("outer").wait(Duration::ZERO).run(|_| async {});
        let while_awaited = try_outer().await;
        sleep(SECOND * 2).await;
        report.send((while_awaited, try_outer().await)).unwrap();
    };
    let outer = locks.lock("outer").run(|_| async {
        assert!(
            timeout(SECOND, detached(locks.clone(), "k", body))
                .await
                .is_err()
        );
        reported.await.unwrap()
    });
    let (while_awaited, afterwards) = outer.await.unwrap();
    while_awaited.unwrap();
    assert_fails(afterwards, ErrorKind::Busy);
}

/// Holds the key `outer`, drops `call` after a second, and holds the key until `call` has reported.
async fn drop_inside_outer<F: Future>(
    locks: &Locker,
    call: impl FnOnce(oneshot::Sender<Result<(), Error>>) -> F,
) -> Result<(), Error> {
    let (report, reported) = oneshot::channel();
    let outer = locks.lock("outer").run(|_| async {
        assert!(timeout(SECOND, call(report)).await.is_err());
        reported.await.unwrap()
    });
    outer.await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_dropped_caller_takes_its_locks_from_every_detached_body_below_it() {
    let locks = locker().await;
    let call = |report: oneshot::Sender<_>| {
        let try_outer = locks.lock("outer").wait(Duration::ZERO);
        let second = detached(locks.clone(), "second", async {
            sleep(SECOND * 2).await;
            report.send(try_outer.run(|_| async {}).await).unwrap();
        });
        detached(locks.clone(), "first", second)
    };
    assert_fails(drop_inside_outer(&locks, call).await, ErrorKind::Busy);
}

#[tokio::test(start_paused = true)]
async fn a_re_entry_that_is_waiting_when_the_caller_is_dropped_waits_for_the_outer_body() {
    let locks = locker().await;
    let call = |report: oneshot::Sender<_>| {
        let sibling = locks.lock("outer").run(|_| pending::<()>());
        let try_outer = locks.lock("outer").wait(SECOND * 5);
        let body = async { report.send(try_outer.run(|_| async {}).await) };
        futures_util::future::join(sibling, detached(locks.clone(), "k", body))
    };
    assert_fails(drop_inside_outer(&locks, call).await, ErrorKind::Busy);
}

#[tokio::test(start_paused = true)]
async fn stacked_locks_are_all_kept_for_the_body() {
    #[distributed_lock(key = "a", detach, locker = locks)]
    #[distributed_lock(key = "b", locker = locks)]
    async fn call(locks: Locker) -> Result<(), Error> {
        pending().await
    }
    let locks = locker().await;
    assert!(timeout(LONG, call(locks.clone())).await.is_err());
    sleep(LONG).await;
    assert_eq!(held_keys(&locks).await, ["a", "b"]);
}

#[tokio::test]
async fn receivers_patterns_boxed_futures_and_or_else_work() {
    struct Shop(Locker);

    impl Shop {
        #[distributed_lock(key = "<name>", detach, wait = "0s", locker = self.0, or_else = |_| id)]
        async fn method(self: Arc<Self>, (name, _): (String, u8), id: u8, _f: fn(&str)) -> u8 {
            id + 1
        }
    }

    #[distributed_lock(key = "<name>", detach, locker = locks)]
    fn boxed(locks: Locker, name: String) -> BoxFuture<'static, Result<String, Error>> {
        Box::pin(async move { Ok(name) })
    }

    let shop = Arc::new(Shop(locker().await));
    let _held = shop.0.lock("busy").await.unwrap();
    let call = |name: &str| require_send(shop.clone().method((name.into(), 0), 1, |_| ()));
    assert_eq!([call("free").await, call("busy").await], [2, 1]);
    assert_eq!(boxed(shop.0.clone(), "a".into()).await.unwrap(), "a");
}

#[test]
fn without_a_runtime_the_call_fails_and_starts_nothing() {
    let locks = Locker::builder("memory://").connect_lazy().unwrap();
    let call = detached(locks.clone(), "k", async { panic!("the body ran") });
    assert_fails(call.now_or_never().unwrap(), ErrorKind::Config);
    assert!(locks.lock("k").blocking().is_ok());
}

#[test]
fn a_runtime_that_shuts_down_releases_the_lock_and_tells_the_caller() {
    let locks = Locker::builder("memory://").connect_lazy().unwrap();
    let mut call = Box::pin(detached(locks.clone(), "k", pending::<()>()));
    let first = async { timeout(Duration::from_millis(1), &mut call).await };
    assert!(Flavor::CurrentThread.runtime().block_on(first).is_err());
    assert_fails(
        Flavor::CurrentThread.runtime().block_on(call),
        ErrorKind::Lost,
    );
    assert!(locks.lock("k").blocking().is_ok());
}
