//! twemproxy and Envoy, which shard keys over several servers. The behaviour suite also runs through both.
//!
//! Operations on different keys are batched into one script call only if one server has all the keys.

use std::time::Duration;

use distlock::{ErrorKind, Guard, Locker};
use distlock_test_support::{
    Envoy, Proxy, RedisServer, RedlockGroup, RequestFault, ShardingProxy, TEST_TIMEOUT, Twemproxy,
    as_acl_user, assert_busy, assert_fails, assert_free, eventually, queue_up, soon,
};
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

fn proxies() -> [ShardingProxy; 3] {
    [
        Twemproxy::start(2),
        Envoy::Resp2.start(2),
        Envoy::Resp3.start(2),
    ]
}

#[tokio::test]
async fn each_key_stays_on_its_own_shard() {
    for proxy in proxies() {
        for url in [
            "redis://HOST",
            "redlock://HOST",
            "redis://HOST?layout=redisson",
        ] {
            let url = url.replace("HOST", &proxy.address().to_string());
            let (locker, peer) = (connect(&url).await, connect(&url).await);
            let guards = lock_together(&locker).await;
            for n in 0..KEYS {
                assert_busy(&peer, &format!("job:{n}")).await;
            }
            assert!(proxy.shards.iter().all(|shard| !shard.keys().is_empty()));
            release_together(guards).await;
            wait_until_empty(|| proxy.keys()).await;
        }
    }
}

#[tokio::test]
async fn a_waiter_in_redissons_layout_polls() {
    for proxy in proxies() {
        let url = proxy.url() + "?layout=redisson";
        let guard = connect(&url).await.lock(KEY).await.unwrap();
        let waiter = queue_up(&connect(&url).await, KEY);
        let calls = || {
            proxy
                .shards
                .iter()
                .map(RedisServer::script_calls)
                .sum::<usize>()
        };
        eventually("it polls", async || calls() > 10).await;
        guard.release().await.unwrap();
        let guard = soon("the waiter acquires", waiter).await.unwrap();
        guard.release().await.unwrap();
    }
}

#[tokio::test]
async fn a_locks_auxiliary_keys_are_on_its_shard() {
    for proxy in proxies() {
        let locker = connect(&proxy.url()).await;
        let mut guards = Vec::new();
        for n in 0..20 {
            let guard = locker.lock(format!("job:{n}")).shared().await.unwrap();
            guard.fence().await.unwrap();
            guards.push(guard);
        }
        assert_eq!(proxy.keys().len(), 3 * guards.len());
        for shard in &proxy.shards {
            for key in shard.raw_keys() {
                let lock = key.split(|&byte| byte == 0xFF).next().unwrap();
                assert!(shard.exists(str::from_utf8(lock).unwrap()));
            }
        }
        release_together(guards).await;
    }
}

#[tokio::test]
async fn a_writers_first_try_leaves_a_free_key_to_a_waiting_reader() {
    for proxy in proxies() {
        let (locker, peer) = (connect(&proxy.url()).await, connect(&proxy.url()).await);
        let writer = locker.lock(KEY).await.unwrap();
        let shard = proxy
            .shards
            .iter()
            .find(|it| !it.keys().is_empty())
            .unwrap();
        let reader = tokio::spawn(peer.lock(KEY).shared().into_future());
        let mut intent = None;
        eventually("the reader stores its intent", async || {
            intent = shard.raw_keys().into_iter().find(|key| key.contains(&0xFF));
            intent.is_some()
        })
        .await;
        writer.release().await.unwrap();
        reader.await.unwrap().unwrap().release().await.unwrap();

        // This intent has no expiry, as if its reader were always about to poll again.
        shard.execute::<()>(redis::cmd("SET").arg(intent).arg("s"));
        let (calls, writer) = (shard.script_calls(), queue_up(&locker, KEY));
        let has_tried = async || writer.is_finished() || shard.script_calls() > calls + 3;
        eventually("the writer tries", has_tried).await;
        assert!(!writer.is_finished(), "the writer went first");
        let reader = peer.lock(KEY).shared().await.unwrap();
        reader.release().await.unwrap();
        drop(soon("the writer acquires", writer).await.unwrap());
    }
}

#[tokio::test]
async fn what_a_proxy_cannot_do_is_refused_before_it_reaches_a_shard() {
    for proxy in proxies() {
        for (rest, kind, cause) in [
            ("?scripts=off", ErrorKind::Unsupported, "no WATCH"),
            ("?replicas=1", ErrorKind::Unsupported, "no WAIT"),
            ("/1", ErrorKind::Unsupported, "a database number"),
            (
                "?restart_grace=1s",
                ErrorKind::Config,
                "in place of the proxy",
            ),
        ] {
            let connected = try_connect(&(proxy.url() + rest), TEST_TIMEOUT).await;
            assert_fails_with(connected, kind, cause);
        }
        let listed = connect(&proxy.url()).await.list("").await;
        assert_fails_with(listed, ErrorKind::Unsupported, "each shard");
        for command in ["set", "select"] {
            assert!(proxy.shards.iter().all(|it| it.calls(command) == 0));
        }
    }
}

#[tokio::test]
async fn scripts_off_is_refused_where_watch_is_missing_or_has_no_effect() {
    let missing = RedisServer::builder().without("WATCH");
    // `TYPE` takes a key and watches nothing, as a proxy's `WATCH` may.
    let replaced = (missing.clone().without("HELLO")).args(&["--rename-command", "TYPE", "WATCH"]);
    for server in [missing.start(), replaced.start()] {
        let url = format!("{}?scripts=off", server.url());
        let locker = Locker::builder(url).connect_lazy().unwrap();
        assert_fails_with(
            try_once(&locker, KEY).await,
            ErrorKind::Unsupported,
            "WATCH",
        );
        assert!(!server.exists(STORED_KEY));
    }
}

#[tokio::test]
async fn twemproxy_takes_a_password_and_no_user() {
    let shards = RedlockGroup::start_with(&RedisServer::builder().password("hunter2"), 2).servers;
    let proxy = Twemproxy::start_with(shards, "redis_auth: hunter2");
    let url = |login: &str| format!("redis://{login}{}", proxy.address());
    assert_free(&connect(&url(":hunter2@")).await, KEY).await;
    assert_config_error(&url(""), "no password").await;
    assert_config_error(&url(":wrong@"), "invalid password").await;
    for (login, cause) in [
        ("hunter2@", "://:password@"),
        ("default:hunter2@", "no user name"),
    ] {
        let connected = try_connect(&url(login), TEST_TIMEOUT).await;
        let message = assert_fails_with(connected, ErrorKind::Unavailable, cause);
        assert!(!message.contains("hunter2"), "{message}");
    }
}

#[tokio::test]
async fn an_acquire_that_the_proxy_gave_up_on_and_that_arrives_after_its_release_is_undone() {
    let shard = RedisServer::start();
    let network = Proxy::start(shard.address());
    let proxy = Twemproxy::start_in_front_of(&[network.address()], "timeout: 1000");
    for (option, stored_key) in [("", STORED_KEY), ("?layout=redisson", KEY)] {
        let locker = connect(&(proxy.url() + option)).await;
        assert_free(&locker, KEY).await;
        let calls = shard.script_calls();
        network.fault_on_request(KEY, RequestFault::Stall);
        assert_fails(
            locker.lock(KEY).wait(Duration::ZERO).await,
            ErrorKind::Unavailable,
        );
        eventually("the release runs", async || shard.script_calls() > calls).await;

        let writes = || shard.calls("set") + shard.calls("hset");
        let before = writes();
        network.heal();
        eventually("the acquire runs", async || writes() > before).await;
        eventually("it is undone", async || !shard.exists(stored_key)).await;
    }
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
    let builder = RedisServer::builder().without("HELLO");
    let redlock = RedlockGroup::start_with(&builder, 1);
    let locker = connect(&redlock.url()).await;
    let _guards = lock_together(&locker).await;
    assert!(redlock.servers[0].script_calls() >= KEYS);
}
