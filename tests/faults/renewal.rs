//! A lease is renewed while its holder lives, and its loss is told.

use std::future::pending;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use distlock::{ErrorKind, OnLost};
use distlock_test_support::{Flavor, Trap, assert_fails, eventually, soon};
use futures_util::future::try_join_all;
use tokio::time::sleep;

use crate::logs::Logs;
use crate::rig::{KEY, Rig, SHORT_TIMEOUT, SHORT_TTL, STORED};

#[tokio::test]
async fn a_five_second_body_with_a_one_second_ttl_is_exclusive_throughout() {
    let rig = Rig::start().await;
    let request = rig.faulty.lock(KEY).ttl(Duration::from_secs(1));
    let call = request.run(|_| async {
        let rival = rig.direct.lock(KEY).wait(Duration::from_secs(5)).await;
        assert_fails(rival, ErrorKind::Busy);
        assert!((1..=1000).contains(&rig.server.pttl(STORED)));
    });
    call.await.unwrap();
}

#[tokio::test]
async fn more_locks_than_fit_in_one_beat_are_all_renewed() {
    const LOCKS: usize = 600;
    let ttl = Duration::from_secs(4);
    let rig = Rig::start().await;
    let lock = |n| rig.direct.lock(format!("job:{n}")).ttl(ttl).into_future();
    let guards = try_join_all((0..LOCKS).map(lock)).await.unwrap();
    sleep(ttl + ttl / 8).await;
    assert!(guards.iter().all(|guard| guard.is_held()));
    assert_eq!(rig.server.query::<usize>(&["DBSIZE"]), LOCKS);
}

#[test]
fn a_lock_is_kept_while_every_executor_thread_is_blocked() {
    for flavor in Flavor::ALL {
        flavor.runtime().block_on(async {
            let rig = Rig::start().await;
            let guard = rig.direct.lock(KEY).ttl(SHORT_TTL).await.unwrap();
            let value = rig.server.get(STORED);

            let workers = match flavor {
                Flavor::CurrentThread => 0,
                Flavor::MultiThread => Flavor::WORKERS,
            };
            let barrier = Arc::new(Barrier::new(workers + 1));
            for barrier in std::iter::repeat_n(Arc::clone(&barrier), workers) {
                tokio::spawn(async move { (barrier.wait(), barrier.wait()) });
            }
            barrier.wait();
            std::thread::sleep(SHORT_TTL * 3 / 2);
            let value_after = rig.server.get(STORED);
            barrier.wait();

            assert_eq!(value_after, value);
            assert!(guard.is_held());
            guard.release().await.unwrap();
        });
    }
}

#[tokio::test]
async fn a_lock_survives_a_cut_of_a_third_of_its_ttl() {
    let ttl = Duration::from_secs(3);
    let rig = Rig::start().await;
    let guard = rig.faulty.lock(KEY).ttl(ttl).await.unwrap();
    // Placed so that the first renewal falls inside the cut.
    sleep(ttl / 6).await;
    rig.proxy.refuse();
    sleep(ttl / 3).await;
    rig.proxy.heal();

    assert_fails(rig.direct.lock(KEY).wait(ttl).await, ErrorKind::Busy);
    assert!(guard.is_held());
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_lock_survives_a_renewal_whose_connection_goes_silent() {
    let ttl = Duration::from_secs(4);
    let rig = Rig::with_request_timeout(SHORT_TIMEOUT).await;
    let guard = rig.faulty.lock(KEY).ttl(ttl).await.unwrap();
    rig.proxy.trap(STORED, Trap::Stall);
    rig.proxy.sprung().await;

    assert_fails(rig.direct.lock(KEY).wait(ttl).await, ErrorKind::Busy);
    assert!(guard.is_held());
}

#[tokio::test]
async fn a_cut_longer_than_the_ttl_is_told_before_another_acquires() {
    let (rig, logs) = (Rig::start().await, Logs::collect());
    let guard = rig.faulty.lock("cut-off").ttl(SHORT_TTL).await.unwrap();
    rig.proxy.refuse();
    let _next = rig.direct.lock("cut-off").await.unwrap();
    assert!(!guard.is_held());
    soon("lost() fires", guard.lost()).await;
    logs.warn_of("cut-off").await;
}

#[tokio::test]
async fn a_body_is_cancelled_even_if_the_server_never_answers() {
    let rig = Rig::with_request_timeout(SHORT_TIMEOUT).await;
    let call = rig.faulty.lock(KEY).ttl(SHORT_TTL).run(|_| async {
        rig.server.pause();
        pending::<()>().await;
    });
    assert_fails(soon("the call ends", call).await, ErrorKind::Lost);
}

#[tokio::test]
async fn the_deadline_counts_from_when_the_request_was_sent() {
    let ttl = Duration::from_secs(3);
    let rig = Rig::start().await;
    rig.proxy.hold_replies();
    let acquire = async { rig.faulty.lock(KEY).ttl(ttl).await.unwrap() };
    let (guard, granted_by) = tokio::join!(acquire, async {
        rig.key_appears().await;
        let granted_by = Instant::now();
        sleep(ttl / 4).await;
        // The late reply gets through, and no renewal does.
        rig.proxy.heal();
        rig.proxy.hold_requests();
        granted_by
    });
    tokio::time::sleep_until((granted_by + ttl).into()).await;
    assert!(!guard.is_held());
}

#[tokio::test]
async fn a_renewal_notices_a_deleted_key_and_does_not_bring_it_back() {
    let rig = Rig::start().await;
    let request = rig.direct.lock(KEY).ttl(SHORT_TTL).on_lost(OnLost::Finish);
    let call = request.run(async |lease| {
        rig.server.run(&["DEL", STORED]);
        soon("lost() fires", lease.lost()).await;
        rig.server.exists(STORED)
    });
    assert!(!call.await.unwrap());
}

#[tokio::test]
async fn a_renewal_leaves_the_next_holders_key_and_expiry_alone() {
    let rig = Rig::start().await;
    let stale = rig.faulty.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    let successor = rig.usurp().await;
    soon("lost() fires", stale.lost()).await;
    assert_fails(stale.release().await, ErrorKind::Lost);
    successor.assert_untouched(&rig.server).await;
}

#[tokio::test]
async fn a_key_deleted_just_before_the_end_costs_a_warning_and_not_the_value() {
    let (rig, logs) = (Rig::start().await, Logs::collect());
    let call = rig.direct.lock("deleted-late").run(|_| async {
        rig.server.run(&["DEL", "lock:deleted-late"]);
        42
    });
    assert_eq!(soon("the call ends", call).await.unwrap(), 42);
    logs.warn_of("deleted-late").await;
}

#[tokio::test]
async fn a_lock_that_ends_well_logs_no_warning() {
    let (rig, logs) = (Rig::start().await, Logs::collect());
    let call = rig.direct.lock("ends-well").ttl(SHORT_TTL).run(|_| async {
        let before = rig.server.script_calls();
        eventually("it is renewed", async || rig.server.script_calls() > before).await;
    });
    call.await.unwrap();
    assert!(!logs.mentions("ends-well").contains(&tracing::Level::WARN));
}

#[tokio::test]
async fn max_hold_bounds_the_expiry_on_the_server() {
    let rig = Rig::start().await;
    let _guard = rig.faulty.lock(KEY).max_hold(SHORT_TTL).await.unwrap();
    // The holder cannot release, so only the server can end the hold.
    rig.proxy.refuse();
    rig.key_goes().await;
}
