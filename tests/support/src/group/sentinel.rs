//! A primary and its replicas, watched by three Sentinels.

use std::collections::HashMap;
use std::fs;

use super::replicated::{self, Replicated};
use super::{GroupOptions, addresses, host_and_port, index_of_port, up};
use crate::launch::{Role, SENTINEL_FILE, Site, with_option};
use crate::redis_server::RedisServer;
use crate::wait::until_agreed;

const NAME: &str = SentinelGroup::NAME;

pub struct SentinelGroup {
    pub sentinels: Vec<RedisServer>,
    /// The first starts as the primary.
    pub servers: Vec<RedisServer>,
}

impl SentinelGroup {
    /// What the Sentinels call the primary.
    pub const NAME: &str = "locks";

    /// With one replica.
    pub fn start() -> Self {
        Self::start_with(&GroupOptions::default())
    }

    pub fn start_with(options: &GroupOptions) -> Self {
        let servers = Replicated::start_with(&options.server, options.replicas).servers;
        let mut builder = RedisServer::builder();
        builder.role = Role::Sentinel;
        if let Some(password) = options.sentinel_password {
            builder = builder.password(password);
        }
        if let Some(certificates) = &options.server.tls {
            builder = builder.tls(certificates);
        }
        let sites = [(); 3].map(|()| builder.site());
        for (index, site) in sites.iter().enumerate() {
            let text = configuration(index, &sites, &servers, options);
            fs::write(site.dir().join(SENTINEL_FILE), text).expect("write the configuration");
        }
        let start = |site| {
            let sentinel = builder.start_at(site);
            sentinel.unwrap_or_else(|log| panic!("a Sentinel did not start:\n{log}"))
        };
        let sentinels = sites.map(start).into();
        Self { sentinels, servers }
    }

    pub fn url(&self) -> String {
        let (hosts, path) = (addresses(&self.sentinels), format!("/{NAME}"));
        let url = self.servers[0].options.url("+sentinel", &hosts, &path);
        match &self.sentinels[0].options.password {
            Some(password) => with_option(&url, &format!("sentinel_password={password}")),
            None => url,
        }
    }

    /// The primary, once the Sentinels agree on it and no failover is under way.
    pub fn primary_index(&self) -> usize {
        self.agree(|_| true)
    }

    pub fn primary(&self) -> &RedisServer {
        &self.servers[self.primary_index()]
    }

    pub fn keys(&self) -> Vec<String> {
        self.primary().keys()
    }

    /// Waits until every other server is a replica that has what the primary has now. Left to the
    /// Sentinels, a replaced primary would go on taking writes for some ten seconds.
    pub fn sync(&self) {
        replicated::follow(&self.servers, self.primary_index());
    }

    /// Orders a failover, and returns the new primary. The old one still takes writes, until
    /// [`sync`](Self::sync).
    pub fn fail_over(&self) -> usize {
        let old = self.primary_index();
        let sentinel = up(&self.sentinels).next().expect("a running Sentinel");
        until_agreed("the Sentinels name another primary", || {
            let views = self.views();
            // It is refused while no replica is known to be fit, and it may be given up halfway.
            if views.iter().all(|&view| view == Some(old)) {
                let _ = sentinel.try_query::<()>(&["SENTINEL", "FAILOVER", NAME]);
            }
            views.iter().any(|view| view.is_some_and(|new| new != old))
        });
        self.successor_of(old)
    }

    /// Kills the primary, waits for the Sentinels to replace it, and returns which it was.
    pub fn kill_primary(&mut self) -> usize {
        let old = self.primary_index();
        self.servers[old].stop();
        self.successor_of(old);
        old
    }

    /// Waits until the Sentinels name a primary other than `old`, and returns it.
    pub fn successor_of(&self, old: usize) -> usize {
        self.agree(|new| new != old)
    }

    /// Starts a server afresh, as a replica unless it is still the primary.
    pub fn restart(&mut self, index: usize) {
        let primary = self.primary_index();
        replicated::restart(&mut self.servers, index, primary);
    }

    fn agree(&self, accept: impl Fn(usize) -> bool) -> usize {
        let mut agreed = None;
        until_agreed("the Sentinels agree on a primary", || {
            let views = self.views();
            agreed = views[0].filter(|&i| accept(i) && views.iter().all(|&view| view == Some(i)));
            agreed.is_some()
        });
        agreed.unwrap()
    }

    /// Each Sentinel's primary; `None` while it leads a failover.
    fn views(&self) -> Vec<Option<usize>> {
        let view = |sentinel: &RedisServer| {
            let details: HashMap<String, String> = sentinel.query(&["SENTINEL", "MASTER", NAME]);
            index_of_port(&self.servers, details["port"].parse().ok()?)
                .filter(|_| !details["flags"].contains("failover_in_progress"))
        };
        up(&self.sentinels).map(view).collect()
    }
}

/// It lists the other Sentinels and the replicas, which would take seconds to discover.
fn configuration(
    own: usize,
    sites: &[Site],
    servers: &[RedisServer],
    options: &GroupOptions,
) -> String {
    let id = |index: usize| format!("{:040x}", index + 1);
    let at = |server| host_and_port(server).join(" ");
    let down_after = options.failure_timeout.as_millis();
    let mut lines = vec![
        format!("myid {}", id(own)),
        format!("monitor {NAME} {} 2", at(&servers[0])),
        format!("down-after-milliseconds {NAME} {down_after}"),
        format!("failover-timeout {NAME} 3000"),
    ];
    if let Some(password) = &options.server.password {
        lines.push(format!("auth-pass {NAME} {password}"));
    }
    for replica in &servers[1..] {
        lines.push(format!("known-replica {NAME} {}", at(replica)));
    }
    for (index, site) in sites.iter().enumerate().filter(|&(index, _)| index != own) {
        let (host, port) = (site.address().ip(), site.address().port());
        lines.push(format!("known-sentinel {NAME} {host} {port} {}", id(index)));
    }
    Vec::from_iter(lines.iter().map(|line| format!("sentinel {line}\n"))).concat()
}
