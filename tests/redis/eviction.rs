//! The warning about a server that can evict a held lock.

use distlock_test_support::{Quorum, RedisServer, as_acl_user, assert_free, eventually};
use tracing::Level;

use crate::common::*;
use crate::logs::Logs;

fn server(memory: &str, policy: &str) -> RedisServer {
    let args = ["--maxmemory", memory, "--maxmemory-policy", policy];
    RedisServer::builder().args(&args).start()
}

// The tests share one log and may reuse a port, so each has a policy of its own.

#[tokio::test]
async fn connect_warns_once_and_not_again_on_reconnecting() {
    let logs = Logs::collect();
    let mut server = server("100mb", "volatile-lru");
    let locker = connect(&server.url()).await;
    logs.warn_of("volatile-lru").await;
    server.restart();
    assert_free(&locker, KEY).await;
    assert_eq!(logs.mentions("volatile-lru"), [Level::WARN]);
}

#[tokio::test]
async fn several_servers_share_one_warning() {
    let logs = Logs::collect();
    let servers = Vec::from_iter((0..3).map(|_| server("100mb", "allkeys-lfu")));
    let quorum = Quorum { servers };
    let locker = connect(&quorum.url()).await;
    for server in &quorum.servers {
        eventually("the server has been asked", async || {
            let clients: String = server.query(&["CLIENT", "LIST"]);
            clients.contains("cmd=info")
        })
        .await;
    }
    assert_free(&locker, KEY).await;
    logs.warn_of("allkeys-lfu").await;
    assert_eq!(logs.mentions("allkeys-lfu"), [Level::WARN]);
}

#[tokio::test]
async fn a_server_that_never_evicts_gets_no_warning() {
    let logs = Logs::collect();
    for (memory, policy) in [("0", "volatile-ttl"), ("100mb", "noeviction")] {
        connect(&server(memory, policy).url()).await;
        assert!(logs.mentions(&format!("policy={policy:?}")).is_empty());
    }
}

#[tokio::test]
async fn the_smallest_acl_needs_one_more_right_to_be_warned() {
    let logs = Logs::collect();
    let server = server("100mb", "allkeys-random");
    server.grant("With scripts");
    connect(&as_acl_user(&server.url())).await;
    assert!(logs.mentions("allkeys-random").is_empty());
    server.grant("Also for restart_grace and the eviction warning");
    connect(&as_acl_user(&server.url())).await;
    logs.warn_of("policy=\"allkeys-random\"").await;
}
