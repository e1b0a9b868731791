//! A detached body keeps its lock and runs to its end, whatever happens to its caller.

use distlock::{Error, Locker, distributed_lock};
use distlock_test_support::{assert_busy, assert_freed, soon, waiters_reach};
use tokio::sync::oneshot;

use crate::fixture::{Fixture, KEY};

#[distributed_lock(key = "<key>", detach, locker = locker)]
pub async fn detached<T: Send + 'static>(
    locker: Locker,
    key: &'static str,
    body: impl Future<Output = T> + Send + 'static,
) -> Result<T, Error> {
    Ok(body.await)
}

pub async fn the_body_keeps_the_lock_to_its_end_when_its_caller_is_dropped(fx: &Fixture) {
    let ((start, started), (go_on, paused)) = (oneshot::channel(), oneshot::channel());
    let (end, ended) = oneshot::channel();
    let caller = tokio::spawn(detached(fx.locker.clone(), KEY, async {
        start.send(()).unwrap();
        paused.await.unwrap();
        end.send(()).unwrap();
    }));
    soon("the body starts", started).await.unwrap();
    caller.abort();
    assert!(caller.await.unwrap_err().is_cancelled());

    assert_busy(&fx.locker, KEY).await;
    assert_busy(&fx.peer, KEY).await;
    go_on.send(()).unwrap();
    soon("the body ends", ended).await.unwrap();
    assert_freed(&fx.peer, KEY).await;
    fx.assert_nothing_is_left().await;
}

pub async fn a_caller_that_is_dropped_while_it_waits_starts_nothing(fx: &Fixture) {
    let held = fx.peer.lock(KEY).await.unwrap();
    let (start, started) = oneshot::channel();
    let caller = tokio::spawn(detached(fx.locker.clone(), KEY, async { start.send(()) }));
    waiters_reach(&fx.locker, KEY, 1).await;
    caller.abort();
    assert!(soon("the body is dropped", started).await.is_err());
    held.release().await.unwrap();
    fx.assert_nothing_is_left().await;
}
