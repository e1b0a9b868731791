//! A waiter whose future is kept but no longer polled blocks nobody once its `wait` is over.

use std::pin::Pin;
use std::time::Duration;

use distlock::{Error, ErrorKind, Guard, LockRequest};
use distlock_test_support::{LONG, assert_fails, assert_freed};

use crate::fixture::{Fixture, KEY};

const WAIT: Duration = Duration::from_millis(600);

/// Polls the request for a part of its wait, as a `timeout` would, and keeps it.
async fn poll_briefly_and_keep(
    request: LockRequest,
) -> Pin<Box<dyn Future<Output = Result<Guard, Error>>>> {
    let mut waiter = request.wait(WAIT).into_future();
    match tokio::time::timeout(WAIT / 6, &mut waiter).await {
        // A loaded machine can sleep through the whole wait.
        Ok(ended) => Box::pin(std::future::ready(ended)),
        Err(_) => waiter,
    }
}

pub async fn a_lease_that_was_handed_off_to_it_is_released(fx: &Fixture) {
    let locker = fx.with_local_handoff(LONG).await;
    let guard = locker.lock(KEY).await.unwrap();
    let _kept = poll_briefly_and_keep(locker.lock(KEY)).await;
    guard.release().await.unwrap();
    assert_freed(&fx.peer, KEY).await;
    assert_freed(&locker, KEY).await;
}

pub async fn it_leaves_the_wait_queue_and_fails_when_it_is_polled_again(fx: &Fixture) {
    let guard = fx.peer.lock(KEY).await.unwrap();
    let kept = poll_briefly_and_keep(fx.locker.lock(KEY)).await;
    guard.release().await.unwrap();
    let next = fx.locker.lock(KEY).await.unwrap();
    assert_fails(kept.await, ErrorKind::Busy);
    next.release().await.unwrap();
    fx.assert_nothing_is_left().await;
}

pub async fn it_releases_the_first_of_its_keys(fx: &Fixture) {
    let _second = fx.peer.lock("b").await.unwrap();
    let _kept = poll_briefly_and_keep(fx.locker.lock_all(["a", "b"])).await;
    assert_freed(&fx.peer, "a").await;
}

pub async fn a_single_try_on_a_blocked_runtime_still_gets_a_free_lock(fx: &Fixture) {
    let mut request = fx.locker.lock(KEY).wait(Duration::ZERO).into_future();
    let result = match futures_util::poll!(&mut request) {
        std::task::Poll::Ready(result) => result,
        std::task::Poll::Pending => {
            std::thread::sleep(WAIT);
            request.await
        }
    };
    result.unwrap().release().await.unwrap();
}
