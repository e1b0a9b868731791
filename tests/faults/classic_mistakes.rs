//! The bugs of hand-written Redis locks, each shown absent.

use distlock::ErrorKind;
use distlock_test_support::{Trap, assert_fails, queue_up, waiters_reach};

use crate::rig::{KEY, Rig, SHORT_TTL, STORED};

#[tokio::test]
async fn the_request_that_sets_the_key_also_sets_its_expiry() {
    let rig = Rig::start().await;
    // A client that hears no reply takes no second step, just like one that crashed.
    rig.proxy.hold_replies();
    let _acquiring = queue_up(&rig.faulty, KEY);
    rig.key_appears().await;
    assert!(rig.server.pttl(STORED) > 0);
}

#[tokio::test]
async fn a_key_handed_to_a_waiter_has_an_expiry_before_the_waiter_knows() {
    let rig = Rig::start().await;
    let guard = rig.direct.lock(KEY).await.unwrap();
    let _waiter = queue_up(&rig.faulty, KEY);
    waiters_reach(&rig.direct, KEY, 1).await;

    rig.proxy.hold_requests();
    guard.release().await.unwrap();
    assert_ne!(rig.server.pttl(STORED), -1);
    rig.key_goes().await;
}

#[tokio::test]
async fn an_early_return_or_error_does_not_skip_the_release() {
    let rig = Rig::start().await;
    for (input, expected) in [("0", Some(0)), ("x", None), ("4", Some(25))] {
        let call = rig.direct.lock(KEY).run(|_| async {
            assert!(rig.server.exists(STORED));
            let divisor: u32 = input.parse().ok()?;
            if divisor == 0 {
                return Some(0);
            }
            Some(100 / divisor)
        });
        assert_eq!(call.await.unwrap(), expected);
        assert_eq!(rig.server.keys(), [""; 0]);
    }
}

#[tokio::test]
async fn a_slow_holders_renewal_and_release_leave_its_successor_alone() {
    let rig = Rig::start().await;
    let slow = rig.faulty.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    rig.proxy.trap(STORED, Trap::Stall);
    rig.proxy.sprung().await;
    rig.proxy.hold_requests();
    let successor = rig.succeed().await;

    // The renewal that was kept back arrives only now.
    rig.proxy.heal();
    assert_fails(slow.release().await, ErrorKind::Lost);
    rig.faulty.shutdown().await;
    successor.assert_untouched(&rig.server).await;
}

#[tokio::test]
async fn the_token_is_checked_at_the_moment_of_deleting() {
    let rig = Rig::start().await;
    let guard = rig.faulty.lock(KEY).await.unwrap();
    rig.proxy.trap(STORED, Trap::Stall);
    let (released, successor) = tokio::join!(guard.release(), async {
        rig.proxy.sprung().await;
        let successor = rig.usurp().await;
        rig.proxy.heal();
        successor
    });
    assert_fails(released, ErrorKind::Lost);
    successor.assert_untouched(&rig.server).await;
}

#[tokio::test]
async fn check_and_delete_are_one_request() {
    let rig = Rig::start().await;
    let guard = rig.faulty.lock(KEY).await.unwrap();
    // A release in two steps would wait here for the outcome of its check.
    rig.proxy.hold_replies();
    let (released, ()) = tokio::join!(guard.release(), async {
        rig.key_goes().await;
        rig.proxy.heal();
    });
    released.unwrap();
}

#[tokio::test]
async fn unlocking_a_lock_that_is_no_longer_held_says_lost() {
    let rig = Rig::start().await;
    let guard = rig.direct.lock(KEY).await.unwrap();
    rig.server.run(&["DEL", STORED]);
    let error = assert_fails(guard.release().await, ErrorKind::Lost);
    assert_eq!(error.key(), Some(KEY));
    assert_eq!(rig.server.keys(), [""; 0]);
}

#[tokio::test]
async fn dropping_a_stale_guard_leaves_its_successor_alone() {
    let rig = Rig::start().await;
    let stale = rig.faulty.lock(KEY).await.unwrap();
    let successor = rig.usurp().await;
    drop(stale);
    rig.faulty.shutdown().await;
    successor.assert_untouched(&rig.server).await;
}

#[tokio::test]
async fn fence_asks_the_server_who_holds_the_lock() {
    let rig = Rig::start().await;
    let stale = rig.faulty.lock(KEY).await.unwrap();
    let successor = rig.usurp().await;
    assert_fails(stale.fence().await, ErrorKind::Lost);
    assert!(!stale.is_held());
    successor.assert_untouched(&rig.server).await;
}
