//! Each test shows that distlock does not have one common bug of hand-written Redis locks.

use distlock::ErrorKind;
use distlock_test_support::{RequestFault, assert_fails, queue_up, waiters_reach};

use crate::fixture::{Fixture, KEY, SHORT_TTL, STORED_KEY};

#[tokio::test]
async fn the_request_that_sets_the_key_also_sets_its_expiry() {
    let fx = Fixture::start().await;
    // Without a reply the client sends no second request, just as if it had crashed.
    fx.proxy.hold_replies();
    let _acquiring = queue_up(&fx.faulty, KEY);
    fx.wait_for_key().await;
    assert!(fx.server.pttl(STORED_KEY) > 0);
}

#[tokio::test]
async fn a_key_that_is_handed_off_has_an_expiry_before_the_waiter_confirms() {
    let fx = Fixture::start().await;
    let guard = fx.direct.lock(KEY).await.unwrap();
    let _waiter = queue_up(&fx.faulty, KEY);
    waiters_reach(&fx.direct, KEY, 1).await;

    fx.proxy.hold_requests();
    guard.release().await.unwrap();
    assert_eq!(fx.server.calls("publish"), 1, "there was no hand-off");
    assert_ne!(fx.server.pttl(STORED_KEY), -1);
    fx.wait_until_key_is_gone().await;
}

#[tokio::test]
async fn an_early_return_or_error_does_not_skip_the_release() {
    let fx = Fixture::start().await;
    for (input, expected) in [("0", Some(0)), ("x", None), ("4", Some(25))] {
        let call = fx.direct.lock(KEY).run(|_| async {
            assert!(fx.server.exists(STORED_KEY));
            let divisor: u32 = input.parse().ok()?;
            if divisor == 0 {
                return Some(0);
            }
            Some(100 / divisor)
        });
        assert_eq!(call.await.unwrap(), expected);
        assert_eq!(fx.server.keys(), [""; 0]);
    }
}

#[tokio::test]
async fn a_slow_holders_renewal_and_release_leave_its_successor_alone() {
    let fx = Fixture::start().await;
    let slow = fx.faulty.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    fx.proxy.fault_on_request(STORED_KEY, RequestFault::Stall);
    fx.proxy.wait_for_fault().await;
    fx.proxy.hold_requests();
    let successor = fx.acquire_next().await;

    // The renewal that the proxy held arrives only now.
    fx.proxy.heal();
    assert_fails(slow.release().await, ErrorKind::Lost);
    fx.faulty.shutdown().await;
    successor.assert_untouched(&fx.server).await;
}

#[tokio::test]
async fn the_token_is_checked_at_the_moment_of_deleting() {
    let fx = Fixture::start().await;
    let guard = fx.faulty.lock(KEY).await.unwrap();
    fx.proxy.fault_on_request(STORED_KEY, RequestFault::Stall);
    let (released, successor) = tokio::join!(guard.release(), async {
        fx.proxy.wait_for_fault().await;
        let successor = fx.replace_holder().await;
        fx.proxy.heal();
        successor
    });
    assert_fails(released, ErrorKind::Lost);
    successor.assert_untouched(&fx.server).await;
}

#[tokio::test]
async fn check_and_delete_are_one_request() {
    let fx = Fixture::start().await;
    let guard = fx.faulty.lock(KEY).await.unwrap();
    // A release in two steps would wait here for the outcome of its check.
    fx.proxy.hold_replies();
    let (released, ()) = tokio::join!(guard.release(), async {
        fx.wait_until_key_is_gone().await;
        fx.proxy.heal();
    });
    released.unwrap();
}

#[tokio::test]
async fn releasing_a_lock_that_is_no_longer_held_returns_lost() {
    let fx = Fixture::start().await;
    let guard = fx.direct.lock(KEY).await.unwrap();
    fx.server.run(&["DEL", STORED_KEY]);
    let error = assert_fails(guard.release().await, ErrorKind::Lost);
    assert_eq!(error.key(), Some(KEY));
    assert_eq!(fx.server.keys(), [""; 0]);
}

#[tokio::test]
async fn dropping_a_stale_guard_leaves_its_successor_alone() {
    let fx = Fixture::start().await;
    let stale = fx.faulty.lock(KEY).await.unwrap();
    let successor = fx.replace_holder().await;
    drop(stale);
    fx.faulty.shutdown().await;
    successor.assert_untouched(&fx.server).await;
}

#[tokio::test]
async fn fence_checks_the_holder_on_the_server() {
    let fx = Fixture::start().await;
    let stale = fx.faulty.lock(KEY).await.unwrap();
    let successor = fx.replace_holder().await;
    assert_fails(stale.fence().await, ErrorKind::Lost);
    assert!(!stale.is_held());
    successor.assert_untouched(&fx.server).await;
}
