//! Redis in each form that a URL can name. Those that need rights of their own run on the
//! manual's smallest ACL.

use distlock_test_support::{
    Cluster, GroupOptions, Quorum, RedisServer, Replicated, SentinelGroup, as_acl_user, with_option,
};

use crate::deployments::Deployment;

struct Form<T> {
    url: String,
    servers: T,
    keys: fn(&T) -> Vec<String>,
}

impl<T> Deployment for Form<T> {
    fn url(&self) -> String {
        self.url.clone()
    }

    fn leftovers(&self) -> Vec<String> {
        (self.keys)(&self.servers)
    }
}

fn form<T>(url: String, servers: T, keys: fn(&T) -> Vec<String>) -> Form<T> {
    Form { url, servers, keys }
}

fn grant(server: &RedisServer, line: &str) {
    server.grant(line);
    server.grant("Also for list");
}

pub fn sentinel() -> impl Deployment {
    let group = SentinelGroup::start_with(&GroupOptions::steady());
    grant(&group.servers[0], "With scripts");
    for sentinel in &group.sentinels {
        sentinel.grant("On each Sentinel");
    }
    let login = "sentinel_user=locks&sentinel_password=secret";
    let url = with_option(&as_acl_user(&group.url()), login);
    form(url, group, SentinelGroup::keys)
}

pub fn cluster() -> impl Deployment {
    let cluster = Cluster::start();
    for server in &cluster.servers {
        grant(server, "With scripts");
        server.grant_for_cluster();
    }
    form(as_acl_user(&cluster.url()), cluster, Cluster::keys)
}

pub fn quorum() -> impl Deployment {
    let quorum = Quorum::start(3);
    form(quorum.url(), quorum, Quorum::keys)
}

pub fn replicas() -> impl Deployment {
    let group = Replicated::start(1);
    grant(group.primary(), "With scripts");
    group.primary().grant("Also for replicas=N");
    let url = with_option(&as_acl_user(&group.url()), "replicas=1");
    form(url, group, Replicated::keys)
}

pub fn scripts_off() -> impl Deployment {
    let server = RedisServer::start();
    grant(&server, "With scripts=off");
    let url = with_option(&as_acl_user(&server.url()), "scripts=off");
    form(url, server, RedisServer::keys)
}

#[cfg(feature = "tls")]
pub fn tls() -> impl Deployment {
    let certificates = distlock_test_support::Certificates::generate();
    RedisServer::builder().tls(&certificates).start()
}

pub fn socket() -> impl Deployment {
    let server = RedisServer::builder().socket().start();
    let url = format!("redis+unix://{}", server.socket().display());
    form(url, server, RedisServer::keys)
}

pub fn database() -> impl Deployment {
    let server = RedisServer::builder().password("hunter2").start();
    server.run(&["SELECT", "3"]);
    form(format!("{}/3", server.url()), server, RedisServer::keys)
}

pub fn smallest_acl() -> impl Deployment {
    let server = RedisServer::start();
    grant(&server, "With scripts");
    form(as_acl_user(&server.url()), server, RedisServer::keys)
}

pub fn redisson() -> impl Deployment {
    let server = RedisServer::start();
    grant(&server, "With layout=redisson");
    let url = with_option(&as_acl_user(&server.url()), "layout=redisson");
    form(url, server, RedisServer::keys)
}

pub fn redisson_cluster() -> impl Deployment {
    let cluster = Cluster::start();
    form(
        with_option(&cluster.url(), "layout=redisson"),
        cluster,
        Cluster::keys,
    )
}

pub fn kvrocks(option: &str) -> impl Deployment {
    let server = RedisServer::kvrocks();
    form(
        with_option(&server.url(), option),
        server,
        RedisServer::keys,
    )
}
