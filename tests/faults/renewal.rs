//! A lease is renewed while its holder lives, and the holder learns of its loss.

use std::future::pending;
use std::sync::{Arc, Barrier};
use std::time::Instant;

use distlock::{ErrorKind, OnLost};
use distlock_test_support::{Flavor, LONG, RequestFault, assert_fails, eventually, past, soon};
use futures_util::future::try_join_all;
use tokio::time::sleep;

use crate::fixture::{Fixture, KEY, SHORT_TIMEOUT, SHORT_TTL, STORED_KEY};
use crate::logs::Logs;

#[tokio::test]
async fn a_body_that_runs_for_twice_its_ttl_is_exclusive_throughout() {
    let fx = Fixture::start().await;
    let request = fx.faulty.lock(KEY).ttl(SHORT_TTL);
    let call = request.run(|_| async {
        let other = fx.direct.lock(KEY).wait(SHORT_TTL * 2).await;
        assert_fails(other, ErrorKind::Busy);
        let ttl = SHORT_TTL.as_millis() as i64;
        assert!((1..=ttl).contains(&fx.server.pttl(STORED_KEY)));
    });
    call.await.unwrap();
}

#[tokio::test]
async fn more_locks_than_fit_in_one_batch_are_all_renewed() {
    const LOCKS: usize = 600;
    let ttl = SHORT_TTL * 2;
    let fx = Fixture::start().await;
    let lock = |n| fx.direct.lock(format!("job:{n}")).ttl(ttl).into_future();
    let guards = try_join_all((0..LOCKS).map(lock)).await.unwrap();
    sleep(past(ttl)).await;
    assert!(guards.iter().all(|guard| guard.is_held()));
    assert_eq!(fx.server.query::<usize>(&["DBSIZE"]), LOCKS);
}

#[test]
fn a_lock_is_kept_while_every_executor_thread_is_blocked() {
    for flavor in Flavor::ALL {
        flavor.runtime().block_on(async {
            let fx = Fixture::start().await;
            let guard = fx.direct.lock(KEY).ttl(SHORT_TTL).await.unwrap();
            let value = fx.server.get(STORED_KEY);
            assert!(value.is_some());

            let workers = match flavor {
                Flavor::CurrentThread => 0,
                Flavor::MultiThread => Flavor::WORKERS,
            };
            let barrier = Arc::new(Barrier::new(workers + 1));
            for barrier in std::iter::repeat_n(Arc::clone(&barrier), workers) {
                tokio::spawn(async move { (barrier.wait(), barrier.wait()) });
            }
            barrier.wait();
            std::thread::sleep(past(SHORT_TTL));
            let value_after = fx.server.get(STORED_KEY);
            barrier.wait();

            assert_eq!(value_after, value);
            assert!(guard.is_held());
            guard.release().await.unwrap();
        });
    }
}

#[tokio::test]
async fn a_lock_survives_an_outage_of_a_third_of_its_ttl() {
    let ttl = SHORT_TTL * 2;
    let fx = Fixture::start().await;
    let guard = fx.faulty.lock(KEY).ttl(ttl).await.unwrap();
    // The first renewal is due after a third of the `ttl`, which is in the middle of the outage.
    sleep(ttl / 6).await;
    fx.proxy.refuse();
    sleep(ttl / 3).await;
    fx.proxy.heal();

    // This wait ends after the first lease would have.
    assert_fails(fx.direct.lock(KEY).wait(ttl * 5 / 8).await, ErrorKind::Busy);
    assert!(guard.is_held());
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_lock_survives_a_renewal_whose_connection_goes_silent() {
    let ttl = SHORT_TTL * 2;
    let fx = Fixture::with_request_timeout(SHORT_TIMEOUT).await;
    let guard = fx.faulty.lock(KEY).ttl(ttl).await.unwrap();
    fx.proxy.fault_on_request(STORED_KEY, RequestFault::Stall);
    fx.proxy.wait_for_fault().await;

    // A third of the `ttl` has passed, so this wait ends after the first lease would have.
    assert_fails(fx.direct.lock(KEY).wait(ttl * 3 / 4).await, ErrorKind::Busy);
    assert!(guard.is_held());
}

#[tokio::test]
async fn an_outage_longer_than_the_ttl_ends_the_lease_before_another_acquires() {
    let (fx, logs) = (Fixture::start().await, Logs::collect());
    let guard = fx.faulty.lock("cut-off").ttl(SHORT_TTL).await.unwrap();
    fx.proxy.refuse();
    let _next = fx.direct.lock("cut-off").await.unwrap();
    assert!(!guard.is_held());
    soon("lost() fires", guard.lost()).await;
    logs.wait_for_warning("cut-off").await;
}

#[tokio::test]
async fn a_body_is_cancelled_even_if_the_server_never_answers() {
    // With so long a timeout, the test also fails if the call waits for its release.
    let fx = Fixture::with_request_timeout(LONG).await;
    let call = fx.faulty.lock(KEY).ttl(SHORT_TTL).run(|_| async {
        fx.server.pause();
        pending::<()>().await;
    });
    assert_fails(soon("the call ends", call).await, ErrorKind::Lost);
}

#[tokio::test]
async fn the_deadline_counts_from_when_the_request_was_sent() {
    let ttl = SHORT_TTL * 2;
    let fx = Fixture::start().await;
    fx.proxy.hold_replies();
    let acquire = async { fx.faulty.lock(KEY).ttl(ttl).await.unwrap() };
    let (guard, granted_by) = tokio::join!(acquire, async {
        fx.wait_for_key().await;
        let granted_by = Instant::now();
        sleep(ttl / 4).await;
        // The late reply is delivered, but every renewal is held.
        fx.proxy.heal();
        fx.proxy.hold_requests();
        granted_by
    });
    tokio::time::sleep_until((granted_by + ttl).into()).await;
    assert!(!guard.is_held());
}

#[tokio::test]
async fn a_renewal_notices_a_deleted_key_and_does_not_bring_it_back() {
    let fx = Fixture::start().await;
    let request = fx.direct.lock(KEY).ttl(SHORT_TTL).on_lost(OnLost::Finish);
    let call = request.run(async |lease| {
        fx.server.run(&["DEL", STORED_KEY]);
        soon("lost() fires", lease.lost()).await;
        fx.server.exists(STORED_KEY)
    });
    assert!(!call.await.unwrap());
}

#[tokio::test]
async fn a_renewal_leaves_the_next_holders_key_and_expiry_alone() {
    let fx = Fixture::start().await;
    let stale = fx.faulty.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    let successor = fx.replace_holder().await;
    soon("lost() fires", stale.lost()).await;
    assert_fails(stale.release().await, ErrorKind::Lost);
    successor.assert_untouched(&fx.server).await;
}

#[tokio::test]
async fn a_key_deleted_just_before_the_release_logs_a_warning_and_returns_the_value() {
    let (fx, logs) = (Fixture::start().await, Logs::collect());
    let call = fx.direct.lock("deleted-late").run(|_| async {
        fx.server.run(&["DEL", "lock:deleted-late"]);
        42
    });
    assert_eq!(soon("the call ends", call).await.unwrap(), 42);
    logs.wait_for_warning("deleted-late").await;
}

#[tokio::test]
async fn a_lock_that_is_released_normally_logs_no_warning() {
    let (fx, logs) = (Fixture::start().await, Logs::collect());
    let call = fx.direct.lock("ends-well").ttl(SHORT_TTL).run(|_| async {
        let before = fx.server.script_calls();
        eventually("it is renewed", async || fx.server.script_calls() > before).await;
    });
    call.await.unwrap();

    // A warning about another key shows that warnings are being collected.
    let delete = |_| async { fx.server.run(&["DEL", "lock:ends-badly"]) };
    fx.direct.lock("ends-badly").run(delete).await.unwrap();
    logs.wait_for_warning("ends-badly").await;
    assert!(!logs.levels_of("ends-well").contains(&tracing::Level::WARN));
}
