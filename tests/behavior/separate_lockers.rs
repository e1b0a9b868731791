//! For backends that several `Locker`s can connect to.

use distlock_test_support::{assert_busy, assert_free, assert_freed, with_option};

use crate::fixture::{Fixture, KEY, builder};

pub async fn another_locker_does_not_re_enter(fx: &Fixture) {
    let body = |_| assert_busy(&fx.peer, KEY);
    fx.locker.lock(KEY).run(body).await.unwrap();
}

pub async fn lockers_share_locks_only_under_the_same_prefix(fx: &Fixture) {
    let url = fx.url();
    let bare = url.split("?prefix=").next().unwrap();
    // The smallest ACL allows only keys that begin with `lock:`.
    let by_builder = fx.connect(builder(&url).prefix("lock:app:")).await;
    let by_url = fx
        .connect(builder(&with_option(bare, "prefix=lock:app:")))
        .await;

    let _guard = by_builder.lock(KEY).await.unwrap();
    assert_busy(&by_url, KEY).await;
    assert_free(&fx.locker, KEY).await;
}

pub async fn shutdown_finishes_pending_releases(fx: &Fixture) {
    let keys = Vec::from_iter((0..20).map(|n| format!("job:{n}")));
    let mut guards = Vec::new();
    for key in &keys {
        guards.push(fx.locker.lock(key).await.unwrap());
    }
    drop(guards);
    fx.locker.shutdown().await;
    for key in keys.iter().rev() {
        assert_free(&fx.peer, key).await;
    }
}

pub async fn a_guard_outlives_its_locker(fx: &Fixture) {
    // Not from the fixture, which would keep a clone.
    let locker = builder(&fx.url()).connect().await.unwrap();
    let guard = locker.lock(KEY).await.unwrap();
    drop(locker);
    assert_busy(&fx.peer, KEY).await;
    drop(guard);
    assert_freed(&fx.peer, KEY).await;
}
