//! The warning about a server that can evict a held lock.

use distlock_test_support::{RedisServer, RedlockGroup, as_acl_user, assert_free, eventually};
use tracing::Level;

use crate::fixture::*;
use crate::logs::Logs;

fn server(memory: &str, policy: &str) -> RedisServer {
    let args = ["--maxmemory", memory, "--maxmemory-policy", policy];
    RedisServer::builder().args(&args).start()
}

// The tests share one log and may reuse a port, so each uses eviction policies that no other does.

#[tokio::test]
async fn connect_warns_once_and_not_again_on_reconnecting() {
    let logs = Logs::collect();
    let mut server = server("100mb", "volatile-lru");
    let locker = connect(&server.url()).await;
    logs.wait_for_warning("volatile-lru").await;
    server.restart();
    assert_free(&locker, KEY).await;
    assert_eq!(logs.levels_of("volatile-lru"), [Level::WARN]);
}

#[tokio::test]
async fn several_servers_share_one_warning() {
    let logs = Logs::collect();
    let servers = Vec::from_iter((0..3).map(|_| server("100mb", "allkeys-lfu")));
    let redlock = RedlockGroup { servers };
    let locker = connect(&redlock.url()).await;
    for server in &redlock.servers {
        eventually("the server has received INFO", async || {
            let clients: String = server.query(&["CLIENT", "LIST"]);
            clients.contains("cmd=info")
        })
        .await;
    }
    assert_free(&locker, KEY).await;
    logs.wait_for_warning("allkeys-lfu").await;
    assert_eq!(logs.levels_of("allkeys-lfu"), [Level::WARN]);
}

#[tokio::test]
async fn a_server_that_never_evicts_gets_no_warning() {
    let logs = Logs::collect();
    let safe = [("0", "volatile-ttl"), ("100mb", "noeviction")];
    for (memory, policy) in safe {
        connect(&server(memory, policy).url()).await;
    }
    // Events may be logged from another thread. Once a later one has arrived, theirs would have
    // too.
    connect(&server("100mb", "volatile-random").url()).await;
    logs.wait_for_warning("policy=\"volatile-random\"").await;
    for (_, policy) in safe {
        assert!(logs.levels_of(&format!("policy={policy:?}")).is_empty());
    }
}

#[tokio::test]
async fn the_smallest_acl_needs_one_more_permission_for_the_warning() {
    let logs = Logs::collect();
    let server = server("100mb", "allkeys-random");
    server.grant("With scripts");
    connect(&as_acl_user(&server.url())).await;
    assert!(logs.levels_of("allkeys-random").is_empty());
    server.grant("Also for restart_grace and the eviction warning");
    connect(&as_acl_user(&server.url())).await;
    logs.wait_for_warning("policy=\"allkeys-random\"").await;
    assert_eq!(logs.levels_of("allkeys-random"), [Level::WARN]);
}

#[tokio::test]
async fn a_lazy_locker_warns_after_its_first_lock() {
    let logs = Logs::collect();
    let server = server("100mb", "volatile-lfu");
    let locker = distlock::Locker::builder(server.url())
        .connect_lazy()
        .unwrap();
    assert_free(&locker, KEY).await;
    logs.wait_for_warning("volatile-lfu").await;
}
