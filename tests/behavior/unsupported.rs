//! An option that a backend cannot honour is refused by name, never ignored.

use distlock::{ErrorKind, LockRequest};
use distlock_test_support::assert_fails;

use crate::fixture::{Fixture, KEY};

pub async fn shared(fx: &Fixture) {
    assert_refused(fx, "shared", fx.locker.lock(KEY).shared()).await;
}

pub async fn permits(fx: &Fixture) {
    assert_refused(fx, "permits", fx.locker.lock(KEY).permits(2)).await;
}

async fn assert_refused(fx: &Fixture, option: &str, request: LockRequest) {
    let error = assert_fails(request.await, ErrorKind::Unsupported);
    assert!(error.to_string().contains(option), "{error}");
    fx.assert_nothing_is_left().await;
}
