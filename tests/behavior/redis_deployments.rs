//! Each Redis deployment that a URL can name. One that needs ACL rules of its own runs as a user
//! with only the rules that the manual lists for it.

use distlock_test_support::{
    Cluster, GroupOptions, RedisServer, RedlockGroup, Replicated, SentinelGroup, ShardingProxy,
    as_acl_user, with_option,
};

use crate::deployments::Deployment;

struct RedisDeployment<T> {
    url: String,
    servers: T,
    keys: fn(&T) -> Vec<String>,
}

impl<T> Deployment for RedisDeployment<T> {
    fn url(&self) -> String {
        self.url.clone()
    }

    fn stored_keys(&self) -> Option<Vec<String>> {
        Some((self.keys)(&self.servers))
    }
}

fn deployment<T>(url: String, servers: T, keys: fn(&T) -> Vec<String>) -> RedisDeployment<T> {
    RedisDeployment { url, servers, keys }
}

/// Gives the ACL user the manual's rules with this label, and those that `list` needs.
fn allow(server: &RedisServer, label: &str) {
    server.grant(label);
    server.grant("Also for list");
}

pub fn sentinel() -> impl Deployment {
    let group = SentinelGroup::start_with(&GroupOptions::steady());
    allow(&group.servers[0], "With scripts");
    for sentinel in &group.sentinels {
        sentinel.grant("On each Sentinel");
    }
    let login = "sentinel_user=locks&sentinel_password=secret";
    let url = with_option(&as_acl_user(&group.url()), login);
    deployment(url, group, SentinelGroup::keys)
}

pub fn cluster() -> impl Deployment {
    let cluster = Cluster::start();
    for server in &cluster.servers {
        allow(server, "With scripts");
        server.grant_for_cluster();
    }
    deployment(as_acl_user(&cluster.url()), cluster, Cluster::keys)
}

pub fn redlock() -> impl Deployment {
    let group = RedlockGroup::start(3);
    deployment(group.url(), group, RedlockGroup::keys)
}

pub fn replicas() -> impl Deployment {
    let group = Replicated::start(1);
    allow(group.primary(), "With scripts");
    group.primary().grant("Also for replicas=N");
    let url = with_option(&as_acl_user(&group.url()), "replicas=1");
    deployment(url, group, Replicated::keys)
}

pub fn scripts_off() -> impl Deployment {
    let server = RedisServer::start();
    allow(&server, "With scripts=off");
    let url = with_option(&as_acl_user(&server.url()), "scripts=off");
    deployment(url, server, RedisServer::keys)
}

#[cfg(feature = "tls")]
pub fn tls() -> impl Deployment {
    let certificates = distlock_test_support::Certificates::generate();
    RedisServer::builder().tls(&certificates).start()
}

pub fn socket() -> impl Deployment {
    let server = RedisServer::builder().socket().start();
    let url = format!("redis+unix://{}", server.socket().display());
    deployment(url, server, RedisServer::keys)
}

pub fn database() -> impl Deployment {
    let server = RedisServer::builder().password("hunter2").start();
    server.run(&["SELECT", "3"]);
    deployment(format!("{}/3", server.url()), server, RedisServer::keys)
}

pub fn smallest_acl() -> impl Deployment {
    let server = RedisServer::start();
    allow(&server, "With scripts");
    deployment(as_acl_user(&server.url()), server, RedisServer::keys)
}

pub fn redisson() -> impl Deployment {
    let server = RedisServer::start();
    allow(&server, "With layout=redisson");
    let url = with_option(&as_acl_user(&server.url()), "layout=redisson");
    deployment(url, server, RedisServer::keys)
}

pub fn redisson_cluster() -> impl Deployment {
    let cluster = Cluster::start();
    deployment(
        with_option(&cluster.url(), "layout=redisson"),
        cluster,
        Cluster::keys,
    )
}

pub fn kvrocks(option: &str) -> impl Deployment {
    let server = RedisServer::kvrocks();
    deployment(
        with_option(&server.url(), option),
        server,
        RedisServer::keys,
    )
}

pub fn resp2(option: &str) -> impl Deployment {
    let server = RedisServer::builder().without("HELLO").start();
    deployment(
        with_option(&server.url(), option),
        server,
        RedisServer::keys,
    )
}

pub fn behind(proxy: ShardingProxy) -> impl Deployment {
    deployment(proxy.url(), proxy, ShardingProxy::keys)
}
