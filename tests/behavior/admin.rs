//! The operator's methods, `list` and `force_release`.

use distlock::ErrorKind;
use distlock_test_support::{assert_busy, assert_fails, queue_up, soon, waiters_reach};

use crate::fixture::{Fixture, KEY, SHORT_LEASE};

async fn listed(fx: &Fixture, start: &str) -> Vec<String> {
    let held = fx.peer.list(start).await.unwrap();
    held.into_iter().map(|status| status.key).collect()
}

pub async fn list_shows_each_held_key_once_and_in_order(fx: &Fixture) {
    assert_eq!(listed(fx, "").await, [""; 0]);
    let keys = Vec::from_iter((10..50).map(|n| format!("job:{n}")));
    let held = fx.locker.lock_all(&keys).await.unwrap();
    // The store now also has a fencing counter and a wait queue, which must not be listed.
    held.fence().await.unwrap();
    let waiter = queue_up(&fx.peer, &keys[0]);
    waiters_reach(&fx.peer, &keys[0], 1).await;

    assert_eq!(listed(fx, "").await, keys);
    assert_eq!(listed(fx, "job:2").await, keys[10..20]);
    let first = fx.peer.list("job:10").await.unwrap().remove(0);
    assert_eq!(
        (first.holder.unwrap().pid, first.waiters),
        (std::process::id(), 1)
    );
    waiter.abort();
}

pub async fn list_treats_its_argument_as_plain_text(fx: &Fixture) {
    let keys = ["a*b", "a?b", "a[b]", "a\\b", "ab", "a\0b", "a券"];
    let _held = fx.locker.lock_all(keys).await.unwrap();
    for key in keys {
        let start = String::from_iter(key.chars().take(2));
        assert_eq!(listed(fx, &start).await, [key]);
    }
}

pub async fn force_release_serves_the_waiter_and_tells_the_holder(fx: &Fixture) {
    assert_eq!(fx.peer.force_release(KEY).await.unwrap(), None);
    let former_holder = fx.locker.lock(KEY).ttl(SHORT_LEASE * 2).await.unwrap();
    let waiter = queue_up(&fx.peer, KEY);
    waiters_reach(&fx.peer, KEY, 1).await;

    let status = fx.peer.force_release(KEY).await.unwrap().unwrap();
    assert_eq!(status.holder.unwrap().pid, std::process::id());
    let next = soon("the waiter acquires", waiter).await.unwrap();
    soon("the holder is told", former_holder.lost()).await;
    assert_fails(former_holder.release().await, ErrorKind::Lost);
    assert_busy(&fx.locker, KEY).await;
    next.release().await.unwrap();
}

pub async fn a_lease_that_has_lost_any_of_its_keys_gets_no_fencing_number(fx: &Fixture) {
    for (lost, fenced) in [("y", None), ("x", Some("y"))] {
        let both = fx.locker.lock_all(["x", "y"]).await.unwrap();
        fx.peer.force_release(lost).await.unwrap().unwrap();
        let successor = fx.peer.lock(lost).await.unwrap();
        let lease = both.clone();
        let number = tokio::spawn(async move {
            match fenced {
                Some(key) => lease.fence_key(key).await,
                None => lease.fence().await,
            }
        });
        assert_fails(number.await.unwrap(), ErrorKind::Lost);
        assert!(!both.is_held());
        successor.release().await.unwrap();
    }
}
