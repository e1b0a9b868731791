//! `shutdown` refuses new locks.

use distlock::ErrorKind;
use distlock_test_support::{assert_fails, soon};

use crate::fixture::{Fixture, KEY};

pub async fn every_clone_refuses_locks_after_shutdown(fx: &Fixture) {
    let clone = fx.locker.clone();
    soon("shutdown returns", fx.locker.shutdown()).await;
    assert_fails(clone.lock(KEY).await, ErrorKind::Unavailable);
    soon("a second shutdown returns", clone.shutdown()).await;
    fx.assert_nothing_is_left().await;
}
