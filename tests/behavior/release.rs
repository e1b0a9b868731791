//! However a holder ends, the lock is released.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use distlock::{ErrorKind, Locker};
use distlock_test_support::{Flavor, assert_busy, assert_free, assert_freed, on_new_runtime};
use futures_util::poll;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet, yield_now};
use tokio::time::{sleep, timeout};

use crate::fixture::{Fixture, KEY, builder};
use crate::occupancy::Occupancy;

/// Starts a task that holds the lock for ever, and returns once its body runs.
async fn hold_in_a_task(locker: Locker) -> JoinHandle<()> {
    let (started, running) = oneshot::channel();
    let task = tokio::spawn(async move {
        let body = |_| async {
            started.send(()).unwrap();
            pending::<()>().await;
        };
        locker.lock(KEY).run(body).await.unwrap();
    });
    running.await.unwrap();
    task
}

/// Checks the release while the runtime lives, so that dropping the runtime is not what frees it.
async fn released_on_both_flavors<F>(fx: &Fixture, scenario: impl Fn(Locker) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    for flavor in Flavor::ALL {
        let (scenario, peer) = (scenario(fx.locker.clone()), fx.peer.clone());
        on_new_runtime(flavor, async move {
            scenario.await;
            assert_freed(&peer, KEY).await;
        })
        .await;
    }
}

pub async fn an_early_error_releases_before_the_call_returns(fx: &Fixture) {
    let parsed = fx.locker.lock(KEY).run(|_| async {
        let number: u32 = "seven".parse()?;
        anyhow::Ok(number + 1)
    });
    assert!(parsed.await.unwrap().is_err());
    assert_free(&fx.peer, KEY).await;
}

pub async fn a_panic_releases(fx: &Fixture) {
    released_on_both_flavors(fx, |locker| async move {
        let task = tokio::spawn(async move {
            let body = |_| async { std::panic::panic_any("from the body") };
            locker.lock(KEY).run(body).await
        });
        let payload = task.await.unwrap_err().into_panic();
        assert_eq!(payload.downcast_ref(), Some(&"from the body"));
    })
    .await;
}

pub async fn an_abort_releases(fx: &Fixture) {
    released_on_both_flavors(fx, |locker| async move {
        let task = hold_in_a_task(locker).await;
        task.abort();
        assert!(task.await.unwrap_err().is_cancelled());
    })
    .await;
}

pub async fn a_timeout_releases(fx: &Fixture) {
    released_on_both_flavors(fx, |locker| async move {
        let started = AtomicBool::new(false);
        let mut call = Box::pin(locker.lock(KEY).run(|_| async {
            started.store(true, SeqCst);
            pending::<()>().await;
        }));
        while !started.load(SeqCst) {
            assert!(timeout(Duration::from_millis(5), &mut call).await.is_err());
        }
    })
    .await;
}

pub async fn dropping_a_guard_releases(fx: &Fixture) {
    released_on_both_flavors(fx, |locker| async move {
        drop(locker.lock(KEY).await.unwrap());
    })
    .await;
}

pub async fn a_guard_outlives_its_runtime_and_releases_outside_any(fx: &Fixture) {
    for flavor in Flavor::ALL {
        let locker = fx.locker.clone();
        let guard = on_new_runtime(flavor, async move { locker.lock(KEY).await.unwrap() }).await;
        assert!(guard.is_held());
        assert_busy(&fx.peer, KEY).await;
        std::thread::spawn(move || drop(guard)).join().unwrap();
        assert_freed(&fx.peer, KEY).await;
    }
}

pub async fn dropping_the_runtime_releases(fx: &Fixture) {
    for flavor in Flavor::ALL {
        on_new_runtime(flavor, hold_in_a_task(fx.locker.clone())).await;
        assert_freed(&fx.peer, KEY).await;
    }
}

pub async fn a_guard_dropped_just_before_its_runtime_releases(fx: &Fixture) {
    for flavor in Flavor::ALL {
        let locker = fx.locker.clone();
        on_new_runtime(flavor, async move { drop(locker.lock(KEY).await.unwrap()) }).await;
        assert_freed(&fx.peer, KEY).await;
    }
}

pub async fn a_call_dropped_after_any_number_of_polls_releases(fx: &Fixture) {
    for polls in 0.. {
        let mut call = Box::pin(fx.locker.lock(KEY).run(|_| yield_now()));
        let mut finished = false;
        for done in 0..polls {
            // The pause lets the call get one step further at each poll. The last poll has none
            // after it, so that the call is dropped in the middle of that step.
            if done > 0 {
                sleep(Duration::from_millis(2)).await;
            }
            finished = poll!(&mut call).map(Result::unwrap).is_ready();
            if finished {
                break;
            }
        }
        drop(call);
        assert_freed(&fx.peer, KEY).await;
        if finished {
            break;
        }
    }
}

pub async fn a_cancelled_bodys_locals_are_dropped_under_the_lock(fx: &Fixture) {
    /// When it is dropped, it records whether the lock is still held.
    struct Probe(Locker, Arc<AtomicBool>);
    impl Drop for Probe {
        fn drop(&mut self) {
            // A release that was sent too early would reach the store within this time.
            let wait = Duration::from_millis(100);
            let attempt = async {
                let result = self.0.lock(KEY).wait(wait).await;
                result.is_err_and(|error| error.kind() == ErrorKind::Busy)
            };
            let busy = std::thread::scope(|scope| {
                let thread = scope.spawn(|| Flavor::CurrentThread.runtime().block_on(attempt));
                thread.join().unwrap()
            });
            self.1.store(busy, SeqCst);
        }
    }

    let was_busy = Arc::new(AtomicBool::new(false));
    let (started, running) = oneshot::channel();
    let call = fx.locker.lock(KEY).run(|_| async {
        let _probe = Probe(fx.peer.clone(), Arc::clone(&was_busy));
        started.send(()).unwrap();
        pending::<()>().await;
    });
    tokio::select! {
        _ = call => panic!("the body cannot end"),
        _ = running => {}
    }
    assert!(was_busy.load(SeqCst));
    assert_freed(&fx.peer, KEY).await;
}

/// Without this, `assert_nothing_is_left` could pass because it looks in the wrong place.
pub async fn the_check_for_leftovers_sees_a_held_lock(fx: &Fixture) {
    let guard = fx.locker.lock(KEY).await.unwrap();
    assert!(!fx.stored_keys().await.is_empty());
    guard.release().await.unwrap();
    fx.assert_nothing_is_left().await;
}

pub async fn a_kept_lease_does_not_keep_the_lock(fx: &Fixture) {
    let call = fx.locker.lock(KEY).run(|lease| async move { lease });
    let lease = call.await.unwrap();
    assert!(!lease.is_held());
    assert_free(&fx.peer, KEY).await;
}

pub async fn thousands_of_calls_aborted_at_random_leave_nothing(fx: &Fixture) {
    struct Inside<'a>(&'a AtomicUsize);
    impl Drop for Inside<'_> {
        fn drop(&mut self) {
            self.0.fetch_sub(1, SeqCst);
        }
    }

    const KEYS: [&str; 4] = ["a", "b", "c", "d"];
    let inside = Arc::new(KEYS.map(|_| AtomicUsize::new(0)));
    let mut random = fastrand::Rng::with_seed(7272);
    for _ in 0..20 {
        let mut tasks = JoinSet::new();
        let mut to_abort = Vec::new();
        for _ in 0..100 {
            let locker = [&fx.locker, &fx.peer][random.usize(..2)].clone();
            let (index, inside) = (random.usize(..KEYS.len()), Arc::clone(&inside));
            let task = tasks.spawn(async move {
                let call = locker.lock(KEYS[index]).wait_forever().run(|_| async {
                    assert_eq!(inside[index].fetch_add(1, SeqCst), 0, "two holders");
                    let _inside = Inside(&inside[index]);
                    yield_now().await;
                });
                call.await.unwrap();
            });
            if random.bool() {
                to_abort.push(task);
            }
        }
        random.shuffle(&mut to_abort);
        for task in to_abort {
            std::thread::sleep(Duration::from_micros(random.u64(..100)));
            task.abort();
        }
        while let Some(outcome) = tasks.join_next().await {
            assert!(outcome.err().is_none_or(|error| error.is_cancelled()));
        }
    }
    for key in KEYS {
        assert_freed(&fx.peer, key).await;
    }
    fx.assert_nothing_is_left().await;
}

pub async fn calls_that_do_not_await_their_release_exclude_each_other_and_leave_nothing(
    fx: &Fixture,
) {
    let locker = fx.connect(builder(&fx.url()).await_release(false)).await;
    // A call is not refused because of the release before it.
    for _ in 0..20 {
        let request = locker.lock(KEY).wait(Duration::ZERO);
        request.run(|_| async {}).await.unwrap();
    }
    let occupancy = Occupancy::default();
    let calls = async || {
        for _ in 0..10 {
            let call = locker.lock(KEY).run(|_| occupancy.occupy(|| ()));
            call.await.unwrap();
        }
    };
    tokio::join!(calls(), calls(), calls());
    assert_eq!(occupancy.peak(), 1);
    fx.assert_nothing_is_left().await;
}
