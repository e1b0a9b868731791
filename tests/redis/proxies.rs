//! Operations on different keys are batched into one script call only if one server has all the
//! keys. That is not so behind a sharding proxy.

use distlock::{Guard, Locker};
use distlock_test_support::{RedisServer, RedlockGroup, Twemproxy, as_acl_user, assert_busy};
use tokio::task::JoinSet;

use crate::fixture::*;

const KEYS: usize = 200;

/// Acquires all the keys at once, so that their operations can be batched.
async fn lock_together(locker: &Locker) -> Vec<Guard> {
    let locks = (0..KEYS).map(|n| locker.lock(format!("job:{n}")).into_future());
    let guards = JoinSet::from_iter(locks).join_all().await;
    guards.into_iter().map(Result::unwrap).collect()
}

async fn release_together(guards: Vec<Guard>) {
    let releases = JoinSet::from_iter(guards.into_iter().map(Guard::release));
    releases
        .join_all()
        .await
        .into_iter()
        .for_each(Result::unwrap);
}

#[tokio::test]
async fn redlock_behind_a_sharding_proxy_keeps_each_key_on_its_own_shard() {
    let proxy = Twemproxy::start(2);
    let url = format!("redlock://{}", proxy.address());
    let (locker, peer) = (connect(&url).await, connect(&url).await);
    let guards = lock_together(&locker).await;
    for n in 0..KEYS {
        assert_busy(&peer, &format!("job:{n}")).await;
    }
    assert!(proxy.shards.iter().all(|shard| !shard.keys().is_empty()));
    release_together(guards).await;
    wait_until_empty(|| proxy.keys()).await;
}

#[tokio::test]
async fn a_real_server_still_gets_many_keys_in_one_call() {
    let (server, redlock) = (RedisServer::start(), RedlockGroup::start(1));
    for (server, url) in [
        (&server, server.url()),
        (&redlock.servers[0], redlock.url()),
    ] {
        server.grant("With scripts");
        let locker = connect(&as_acl_user(&url)).await;
        let guards = lock_together(&locker).await;
        release_together(guards).await;
        assert!(server.script_calls() < KEYS / 2, "{url}");
    }
}

#[tokio::test]
async fn a_server_that_hides_hello_gets_one_key_in_each_call() {
    let builder = RedisServer::builder().args(&["--rename-command", "HELLO", ""]);
    let redlock = RedlockGroup::start_with(&builder, 1);
    let locker = connect(&redlock.url()).await;
    let _guards = lock_together(&locker).await;
    assert!(redlock.servers[0].script_calls() >= KEYS);
}
