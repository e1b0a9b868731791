//! `max_hold` frees the key, and a call that it ends waits for that.

use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use distlock::{ErrorKind, OnLost};
use distlock_test_support::{LONG, RequestFault, assert_fails, eventually, past, soon};
use futures_util::FutureExt;
use tokio::time::sleep;

use crate::fixture::{Fixture, KEY, SHORT_TIMEOUT, SHORT_TTL, STORED_KEY, has_long_expiry};

/// After this only a release can free the key, as in a store that ties a lock to a session.
fn lengthen_the_expiry(fx: &Fixture) {
    let expiry = LONG.as_millis().to_string();
    fx.server.run(&["PEXPIRE", STORED_KEY, &expiry]);
}

/// Stalls the holder's next request, which is its release, and lengthens the key's expiry.
fn stall_the_release(fx: &Fixture) {
    fx.proxy.fault_on_request(STORED_KEY, RequestFault::Stall);
    lengthen_the_expiry(fx);
}

/// Asserts that `call` does not return while its release is stalled, and that the key is free when
/// it does return. Its body must call [`stall_the_release`].
async fn assert_waits_for_the_release<T>(fx: &Fixture, call: impl Future<Output = T>) -> T {
    let stalled = async {
        eventually("the body starts", async || has_long_expiry(&fx.server)).await;
        fx.proxy.wait_for_fault().await;
        sleep(Duration::from_millis(500)).await;
    };
    let mut call = pin!(call);
    tokio::select! {
        _ = &mut call => panic!("the call returned before its release reached the server"),
        () = stalled => fx.proxy.heal(),
    }
    let result = soon("the call ends", call).await;
    assert!(!fx.server.exists(STORED_KEY));
    result
}

#[tokio::test]
async fn max_hold_bounds_the_expiry_on_the_server() {
    let fx = Fixture::start().await;
    let _guard = fx.faulty.lock(KEY).max_hold(SHORT_TTL).await.unwrap();
    // The holder cannot release, so only the server can end the hold.
    fx.proxy.refuse();
    fx.wait_until_key_is_gone().await;
}

#[tokio::test]
async fn a_call_that_max_hold_cancels_waits_for_a_slow_release() {
    let fx = Fixture::start().await;
    let call = fx.faulty.lock(KEY).max_hold(SHORT_TTL).run(|_| async {
        stall_the_release(&fx);
        pending::<()>().await;
    });
    let result = assert_waits_for_the_release(&fx, call).await;
    assert_fails(result, ErrorKind::Lost);
}

#[tokio::test]
async fn a_call_that_outlives_max_hold_waits_for_the_release_that_was_sent_for_it() {
    let fx = Fixture::start().await;
    let request = fx.faulty.lock(KEY).max_hold(SHORT_TTL);
    let call = request.on_lost(OnLost::Finish).run(|_| async {
        stall_the_release(&fx);
        // The body is still running, so this release comes from the grant's timer.
        fx.proxy.wait_for_fault().await;
    });
    assert_waits_for_the_release(&fx, call).await.unwrap();
}

#[tokio::test]
async fn a_call_does_not_wait_again_for_a_release_that_has_finished() {
    let fx = Fixture::with_request_timeout(LONG).await;
    let guard = fx.faulty.lock(KEY).max_hold(SHORT_TTL).await.unwrap();
    lengthen_the_expiry(&fx);
    fx.wait_until_key_is_gone().await;
    let result = soon("the release returns", guard.release()).await;
    assert_fails(result, ErrorKind::Lost);
}

#[tokio::test]
async fn a_call_does_not_wait_for_the_retries_of_a_release_that_has_failed() {
    let fx = Fixture::with_request_timeout(LONG).await;
    let guard = fx.faulty.lock(KEY).max_hold(SHORT_TTL).await.unwrap();
    fx.proxy.refuse();
    sleep(past(SHORT_TTL)).await;
    let result = soon("the release returns", guard.release()).await;
    assert_fails(result, ErrorKind::Lost);
}

#[tokio::test]
async fn the_wait_for_a_release_that_the_timer_sent_needs_no_runtime() {
    let fx = Fixture::start().await;
    let guard = fx.faulty.lock(KEY).max_hold(SHORT_TTL).await.unwrap();
    stall_the_release(&fx);
    fx.proxy.wait_for_fault().await;
    let first_poll = std::thread::spawn(|| guard.release().now_or_never());
    assert!(first_poll.join().unwrap().is_none());
    fx.proxy.heal();
    fx.wait_until_key_is_gone().await;
}

#[tokio::test]
async fn the_wait_for_a_release_after_max_hold_ends_if_the_server_never_answers() {
    let fx = Fixture::with_request_timeout(SHORT_TIMEOUT).await;
    let call = fx.faulty.lock(KEY).max_hold(SHORT_TTL).run(|_| async {
        fx.server.pause();
        pending::<()>().await;
    });
    assert_fails(soon("the call ends", call).await, ErrorKind::Lost);
}
