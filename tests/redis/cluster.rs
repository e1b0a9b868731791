//! `redis+cluster://` sends each key to its shard, also after a failover or a slot migration.

use distlock::ErrorKind;
use distlock_test_support::{
    Cluster, GroupOptions, RedisServer, as_acl_user, assert_busy, assert_fails, assert_free,
    eventually, queue_up, soon, waiters_reach, with_option,
};

use crate::fixture::*;

/// The slot of [`KEY`], the primary that has that slot, and another primary.
fn placement(cluster: &Cluster) -> (u16, usize, usize) {
    let slot = cluster.slot(STORED_KEY);
    let owner = cluster.owner(slot);
    (slot, owner, (owner + 1) % 3)
}

#[tokio::test]
async fn locks_spread_over_the_shards_from_a_single_seed() {
    let cluster = Cluster::start();
    let seed = cluster.servers[0].address();
    let locker = connect(&format!("redis+cluster://{seed}")).await;
    let mut guards = Vec::new();
    for n in 0..30 {
        guards.push(locker.lock(format!("job:{n}")).await.unwrap());
    }
    assert_eq!(cluster.keys().len(), 30);
    assert!(cluster.servers.iter().all(|s| !s.keys().is_empty()));
    drop(guards);
    wait_until_empty(|| cluster.keys()).await;
}

#[tokio::test]
async fn keys_with_any_braces_are_queued_for_and_fenced() {
    let cluster = Cluster::start();
    for prefix in ["prefix=lock:", "prefix=", "prefix={app}:", "prefix={"] {
        let url = with_option(&cluster.url(), prefix);
        let (locker, peer) = (connect(&url).await, connect(&url).await);
        for key in ["{", "}", "{}", "}{", "{a}", "a{b", "{}{a}", "{{a}}", "é{ü}"] {
            let guard = try_once(&locker, key).await.unwrap();
            let fence = guard.fence().await.unwrap();
            let waiter = queue_up(&peer, key);
            waiters_reach(&locker, key, 1).await;
            guard.release().await.unwrap();
            let next = soon("the waiter acquires", waiter).await.unwrap();
            assert!(next.fence().await.unwrap() > fence, "{prefix} {key}");
            next.release().await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_hand_off_is_broadcast_only_where_the_server_has_no_sharded_channels() {
    let cluster = Cluster::start();
    let contention = Contention::start(&cluster.url(), FAILOVER_TTL).await;
    contention.assert_hands_off().await;

    let owner = &cluster.servers[placement(&cluster).1];
    let published = (owner.calls("spublish"), owner.calls("publish"));
    let is_sharded = owner.major_version() >= 7;
    assert_eq!(published, if is_sharded { (1, 0) } else { (0, 1) });
}

#[tokio::test]
async fn the_channels_of_finished_waiters_are_unsubscribed() {
    let cluster = Cluster::start();
    let (locker, peer) = (connect(&cluster.url()).await, connect(&cluster.url()).await);
    for n in 0..20 {
        let key = format!("job:{n}");
        let guard = locker.lock(&key).await.unwrap();
        let waiter = queue_up(&peer, &key);
        waiters_reach(&locker, &key, 1).await;
        guard.release().await.unwrap();
        drop(soon("the waiter acquires", waiter).await.unwrap());
    }
    eventually("no sharded channel is left", async || {
        let mut counts = cluster
            .servers
            .iter()
            .map(|s| s.info("pubsubshard_channels"));
        counts.all(|count| count.is_empty() || count == "0")
    })
    .await;
    wait_until_empty(|| cluster.keys()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_and_a_waiter_survive_each_step_of_a_slot_migration() {
    let cluster = Cluster::start();
    for server in &cluster.servers {
        server.grant("With scripts");
        server.grant_for_cluster();
    }
    let (slot, from, to) = placement(&cluster);
    let contention = Contention::start(&as_acl_user(&cluster.url()), SHORT_TTL).await;

    let moving = cluster.begin_move(slot, to);
    assert_outlasts_its_ttl(&contention.guard).await;
    moving.move_key(STORED_KEY);
    assert_outlasts_its_ttl(&contention.guard).await;
    moving.finish();
    wait_for_renewal(&cluster.servers[to]).await;
    contention.assert_hands_off().await;
    assert_eq!(cluster.servers[from].keys(), [""; 0]);
    // The ACL leaves out `INFO`, which only the eviction warning needs.
    let mut denials = Vec::from_iter(cluster.servers.iter().flat_map(RedisServer::denials));
    denials.retain(|denied| denied != "info");
    assert_eq!(denials, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn readers_and_permits_are_renewed_while_their_keys_are_on_two_nodes() {
    let cluster = Cluster::start();
    let locker = connect_with_short_timeout(&cluster.url()).await;
    let slot = cluster.slot("job");
    let lock = |key| locker.lock(format!("{{job}}:{key}")).ttl(SHORT_TTL);
    let reader = lock("read").shared().await.unwrap();
    let permit = lock("permit").permits(1).await.unwrap();

    // Move the reader's lock key, and the permit's set of holders. Their other keys stay behind.
    let moving = cluster.begin_move(slot, (cluster.owner(slot) + 1) % 3);
    moving.move_key("lock:{job}:read");
    let keys = moving.keys_left();
    let is_set = |key: &&Vec<u8>| key.starts_with(b"lock:{job}:permit\xFFh");
    moving.move_key(keys.iter().find(is_set).unwrap());
    tokio::join!(
        assert_outlasts_its_ttl(&reader),
        assert_outlasts_its_ttl(&permit)
    );
    moving.finish();

    let peer = connect_with_short_timeout(&cluster.url()).await;
    for guard in [reader, permit] {
        assert_busy(&peer, guard.key()).await;
        guard.release().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn without_scripts_a_lock_is_kept_and_released_while_its_slot_moves() {
    let cluster = Cluster::start();
    let url = with_option(&cluster.url(), "scripts=off");
    let (locker, peer) = (connect(&url).await, connect_with_short_timeout(&url).await);
    let (slot, _, to) = placement(&cluster);
    let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();

    let moving = cluster.begin_move(slot, to);
    moving.move_key(STORED_KEY);
    assert_outlasts_its_ttl(&guard).await;
    assert_busy(&peer, KEY).await;
    guard.release().await.unwrap();
    moving.finish();
    assert_free(&peer, KEY).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lock_that_has_moved_ahead_of_its_slot_is_not_granted_again() {
    let cluster = Cluster::start();
    let (slot, _, to) = placement(&cluster);
    let locker = connect_with_short_timeout(&cluster.url()).await;
    let peer = connect_with_short_timeout(&cluster.url()).await;
    let guard = locker.lock(KEY).await.unwrap();

    let moving = cluster.begin_move(slot, to);
    moving.move_key(STORED_KEY);
    assert_fails(try_once(&peer, KEY).await, ErrorKind::Unavailable);
    drop(guard);
    moving.finish();
    peer.lock(KEY).await.unwrap().release().await.unwrap();
    wait_until_empty(|| cluster.keys()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_and_a_waiter_survive_a_manual_failover() {
    let cluster = Cluster::start_with(&GroupOptions {
        replicas: 1,
        ..GroupOptions::steady()
    });
    let contention = Contention::start(&cluster.url(), FAILOVER_TTL).await;
    let successor = cluster.fail_over(placement(&cluster).1);
    wait_for_renewal(&cluster.servers[successor]).await;
    contention.assert_hands_off().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_and_a_waiter_survive_the_crash_of_their_shards_primary() {
    let mut cluster = Cluster::start_with(&GroupOptions::default());
    let contention = Contention::start(&cluster.url(), FAILOVER_TTL).await;
    cluster.sync();
    let successor = cluster.kill_primary(placement(&cluster).1);
    wait_for_renewal(&cluster.servers[successor]).await;
    contention.assert_hands_off().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_and_a_waiter_leave_a_primary_that_hangs_even_if_it_was_their_only_seed() {
    let cluster = Cluster::start_with(&GroupOptions::default());
    let (_, owner, _) = placement(&cluster);
    let url = format!("redis+cluster://{}", cluster.servers[owner].address());
    let contention = Contention::start(&url, FAILOVER_TTL).await;
    cluster.sync();
    cluster.servers[owner].pause();
    wait_for_renewal(&cluster.servers[cluster.successor_of(owner)]).await;
    contention.assert_hands_off().await;
}

#[tokio::test]
async fn a_dead_and_a_hung_seed_do_not_hold_up_the_shard_that_is_left() {
    let mut cluster = Cluster::start_with(&GroupOptions {
        server: RedisServer::builder().password("hunter2"),
        ..GroupOptions::steady()
    });
    let (_, owner, _) = placement(&cluster);
    cluster.servers[(owner + 1) % 3].stop();
    cluster.servers[(owner + 2) % 3].pause();
    assert_free(&connect(&cluster.url()).await, KEY).await;
}

#[tokio::test]
async fn the_error_for_a_plain_url_of_a_cluster_node_names_the_right_scheme() {
    let cluster = Cluster::start();
    let (_, _, other) = placement(&cluster);
    let locker = connect(&cluster.servers[other].url()).await;
    let attempt = try_once(&locker, KEY).await;
    assert_fails_with(attempt, ErrorKind::Config, "redis+cluster://");
}
