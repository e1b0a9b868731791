//! Calls that `when` or `each` leaves with no key.

use std::fmt;
use std::time::Duration;

use distlock::{Error, ErrorKind, Lease, Locker, distributed_lock};
use distlock_test_support::{LONG, TestProcess, assert_fails, is_child};
use futures_util::FutureExt;
use tokio::sync::oneshot;

use crate::support::{held_keys, locker};

#[distributed_lock(key = "user:<id>", when = user.is_some(), with(id = user.unwrap()), wait = "0s", locker = locks, lease = lease)]
async fn visit(locks: &Locker, user: Option<u8>) -> Result<Lease, Error> {
    assert_eq!(
        held_keys(locks).await.len(),
        1 + usize::from(user.is_some())
    );
    Ok(lease)
}

#[tokio::test]
async fn when_locks_only_if_it_is_true_and_guards_the_computed_values() {
    let locks = locker().await;
    let _held = locks.lock("user:1").await.unwrap();
    assert_fails(visit(&locks, Some(1)).await, ErrorKind::Busy);
    assert_eq!(visit(&locks, Some(2)).await.unwrap().key(), "user:2");
    assert_eq!(visit(&locks, None).await.unwrap().key(), "");
}

#[tokio::test(start_paused = true)]
async fn the_lease_is_always_held_and_has_no_fencing_number() {
    #[distributed_lock(key = "<id>", each(id in ids), max_hold = "1s", locker = locks, lease = lease)]
    async fn call(locks: &Locker, ids: &[u8]) -> Result<Lease, Error> {
        assert!(tokio::time::timeout(LONG, lease.lost()).await.is_err());
        assert!(lease.is_held() && lease.keep().is_held());
        Ok(lease)
    }
    let lease = call(&locker().await, &[]).await.unwrap();
    assert!(lease.is_held() && lease.lost().now_or_never().is_none());
    assert_eq!(lease.time_left(), None);
    assert_fails(lease.fence().await, ErrorKind::Invalid);
    assert_fails(lease.fence_key("").await, ErrorKind::Invalid);
    lease.keep().release().await.unwrap();
}

#[test]
fn no_key_is_rendered_and_no_locker_is_needed() {
    // This runs in a child process, since other tests set the global locker.
    if !is_child() {
        return TestProcess::rerun_this_test(&[("DISTLOCK_URL", "")]);
    }
    struct Unprintable;

    impl fmt::Display for Unprintable {
        fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
            panic!("the key was rendered");
        }
    }

    #[distributed_lock(key = "<value>", when = false)]
    async fn skipped(value: Unprintable) -> Result<u8, Error> {
        Ok(1)
    }

    #[distributed_lock(key = "<id>", each(id in id))]
    fn blocking(id: Option<u8>) -> Result<u8, Error> {
        Ok(2)
    }

    assert_eq!(skipped(Unprintable).now_or_never().unwrap().unwrap(), 1);
    assert_eq!(blocking(None).unwrap(), 2);
    assert_fails(blocking(Some(1)), ErrorKind::Config);
}

#[tokio::test(start_paused = true)]
async fn a_drain_waits_for_a_body_that_began_before_it_and_refuses_none() {
    #[distributed_lock(key = "never", when = false, detach, locker = locks)]
    async fn call(locks: Locker, go_on: oneshot::Receiver<()>) -> Result<bool, Error> {
        let _ = go_on.await;
        Ok(locks.lock("nested").await.is_ok())
    }
    let locks = locker().await;
    let (go_on, paused) = oneshot::channel();
    let earlier = tokio::spawn(call(locks.clone(), paused));
    tokio::time::sleep(Duration::from_secs(1)).await;
    let mut draining = Box::pin(locks.drain(Duration::MAX));
    assert!(tokio::time::timeout(LONG, &mut draining).await.is_err());

    let (_, not_paused) = oneshot::channel();
    let later = call(locks.clone(), not_paused).await;
    assert!(
        !later.unwrap(),
        "a body that began during the drain got a lock"
    );
    drop(go_on);
    assert_eq!(draining.await, 0);
    assert!(
        earlier.await.unwrap().unwrap(),
        "its nested lock was refused"
    );
}
