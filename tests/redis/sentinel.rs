//! `redis+sentinel://` follows the primary.

use distlock::ErrorKind;
use distlock_test_support::{
    GroupOptions, RedisServer, SentinelGroup, TEST_TIMEOUT, assert_fails, assert_free, eventually,
    soon, with_option,
};

use crate::fixture::*;

/// A group that fails over only on command, so that a loaded machine causes no second failover.
fn group_for_manual_failover() -> SentinelGroup {
    SentinelGroup::start_with(&GroupOptions {
        replicas: 1,
        ..GroupOptions::steady()
    })
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_and_a_waiter_survive_the_crash_of_the_primary() {
    let mut group = SentinelGroup::start();
    let contention = Contention::start(&group.url(), FAILOVER_TTL).await;
    group.sync();
    group.kill_primary();
    wait_for_renewal(group.primary()).await;
    contention.assert_hands_off().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_and_a_waiter_leave_a_primary_that_hangs() {
    let group = SentinelGroup::start();
    let contention = Contention::start(&group.url(), FAILOVER_TTL).await;
    group.sync();
    group.servers[0].pause();
    wait_for_renewal(&group.servers[group.successor_of(0)]).await;
    contention.assert_hands_off().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_manual_failover_is_followed_while_the_old_primary_still_replies() {
    let group = group_for_manual_failover();
    let contention = Contention::start(&group.url(), FAILOVER_TTL).await;
    group.sync();
    let new = &group.servers[group.fail_over()];
    assert!(group.servers[0].is_primary());

    eventually("new locks go to the new primary", async || {
        let _guard = contention.holder.lock("other").await.unwrap();
        new.exists("lock:other")
    })
    .await;
    wait_for_renewal(new).await;
    contention.assert_hands_off().await;
    assert!(!new.exists(STORED_KEY));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_was_not_replicated_ends_the_lease_and_the_next_fence_is_higher() {
    let mut group = SentinelGroup::start();
    let locker = connect_with_short_timeout(&group.url()).await;
    let guard = locker.lock(KEY).ttl(FAILOVER_TTL).await.unwrap();
    let fence = guard.fence().await.unwrap();
    group.sync();
    group.kill_primary();
    // The new primary is now as it would be if the keys had never been replicated.
    group.primary().run(&["FLUSHALL"]);

    soon("the lease is lost", guard.lost()).await;
    let next = connect(&group.url()).await.lock(KEY).await.unwrap();
    assert!(next.fence().await.unwrap() > fence);
}

#[tokio::test(flavor = "multi_thread")]
async fn with_replicas_a_lock_that_was_just_granted_survives_the_failover() {
    let mut group = SentinelGroup::start_with(&GroupOptions {
        replicas: 2,
        ..GroupOptions::default()
    });
    let url = with_option(&group.url(), "replicas=1");
    let contention = Contention::start(&url, FAILOVER_TTL).await;
    group.kill_primary();
    contention.assert_hands_off().await;
}

#[tokio::test]
async fn a_sentinel_that_missed_the_failover_is_ignored() {
    let group = group_for_manual_failover();
    let stale = &group.sentinels[0];
    let new = &group.servers[group.fail_over()];
    // A Sentinel from another group takes the place of one that missed the failover. It goes on
    // naming the old primary, with a lower epoch.
    let other = SentinelGroup::start_with(&GroupOptions::steady());
    let old_port = group.servers[0].address().port().to_string();
    let name = SentinelGroup::NAME;
    let outdated = &other.sentinels[0];
    outdated.run(&["SENTINEL", "REMOVE", name]);
    // Without the permission to subscribe, it learns nothing from the other Sentinels.
    group.servers[0].run(&["ACL", "SETUSER", "default", "-subscribe"]);
    outdated.run(&["SENTINEL", "MONITOR", name, "127.0.0.1", &old_port, "2"]);
    let url = (group.url()).replace(
        &stale.address().to_string(),
        &outdated.address().to_string(),
    );

    for _ in 0..10 {
        let guard = connect(&url).await.lock(KEY).await.unwrap();
        assert!(new.exists(STORED_KEY));
        guard.release().await.unwrap();
    }
}

#[tokio::test]
async fn one_hung_sentinel_or_two_dead_ones_do_not_keep_a_locker_from_starting() {
    let mut group = SentinelGroup::start_with(&GroupOptions::steady());
    group.sentinels[0].pause();
    assert_free(&connect(&group.url()).await, KEY).await;
    group.sentinels[0].stop();
    group.sentinels[1].stop();
    assert_free(&connect(&group.url()).await, KEY).await;
}

#[tokio::test]
async fn without_any_sentinel_a_running_locker_goes_on_and_a_new_one_is_unavailable() {
    let mut group = SentinelGroup::start_with(&GroupOptions::steady());
    let locker = connect(&group.url()).await;
    group.sentinels.iter_mut().for_each(RedisServer::stop);
    let late = try_connect(&group.url(), TEST_TIMEOUT).await;
    assert_fails(late, ErrorKind::Unavailable);
    assert_free(&locker, KEY).await;
}

#[tokio::test]
async fn sentinels_have_a_password_of_their_own_and_the_database_is_the_primarys() {
    let group = SentinelGroup::start_with(&GroupOptions {
        server: RedisServer::builder().password("for-data"),
        sentinel_password: Some("for-sentinels"),
        ..GroupOptions::steady()
    });
    let url = group.url().replace('?', "/2?");
    let _guard = connect(&url).await.lock(KEY).await.unwrap();
    group.servers[0].run(&["SELECT", "2"]);
    assert!(group.servers[0].exists(STORED_KEY));

    for right in ["for-sentinels", "for-data"] {
        let message = assert_config_error(&url.replace(right, "hunter2"), "WRONGPASS").await;
        assert!(!message.contains("hunter2"), "{message}");
    }
    assert_config_error(url.split('?').next().unwrap(), "sentinel_password").await;
}

#[tokio::test]
async fn an_unknown_primary_is_a_config_error_that_names_it() {
    let group = SentinelGroup::start_with(&GroupOptions::steady());
    let url = group.url().replace(SentinelGroup::NAME, "nobody");
    assert_config_error(&url, "\"nobody\"").await;
}

#[tokio::test]
async fn a_dropped_locker_stops_watching() {
    let group = SentinelGroup::start_with(&GroupOptions::steady());
    let is_watched = || {
        let clients: String = group.sentinels[0].query(&["CLIENT", "LIST"]);
        let mut unnamed = clients.lines().filter(|line| line.contains(" name= "));
        unnamed.any(|line| line.contains("cmd=sentinel"))
    };
    let locker = connect(&group.url()).await;
    assert_free(&locker, KEY).await;
    eventually("it watches", async || is_watched()).await;
    drop(locker);
    eventually("it has disconnected", async || !is_watched()).await;
}
