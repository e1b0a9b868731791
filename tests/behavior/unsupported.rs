//! An option that a backend cannot honour is refused by name, never ignored.

use distlock::{ErrorKind, LockRequest};
use distlock_test_support::assert_fails;

use crate::fixture::{Fixture, KEY};

pub async fn shared_is_refused(fx: &Fixture) {
    assert_refused(fx, "shared", fx.locker.lock(KEY).shared()).await;
}

pub async fn permits_are_refused(fx: &Fixture) {
    assert_refused(fx, "permits", fx.locker.lock(KEY).permits(2)).await;
}

#[cfg(feature = "stores")]
pub async fn min_hold_is_refused(fx: &Fixture) {
    let request = fx.locker.lock(KEY).min_hold(crate::fixture::SHORT_LEASE);
    assert_refused(fx, "min_hold", request).await;
}

#[cfg(feature = "stores")]
pub async fn list_and_force_release_are_refused(fx: &Fixture) {
    let _held = fx.locker.lock(KEY).await.unwrap();
    assert_fails(fx.peer.list("").await, ErrorKind::Unsupported);
    assert_fails(fx.peer.force_release(KEY).await, ErrorKind::Unsupported);
    distlock_test_support::assert_busy(&fx.peer, KEY).await;
}

async fn assert_refused(fx: &Fixture, option: &str, request: LockRequest) {
    let error = assert_fails(request.await, ErrorKind::Unsupported);
    assert!(error.to_string().contains(option), "{error}");
    fx.assert_nothing_is_left().await;
}
