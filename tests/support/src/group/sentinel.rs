//! A primary and its replicas, watched by three Sentinels.

use std::collections::HashMap;
use std::fs;

use super::replicated::{self, Replicated};
use super::{GroupOptions, addresses, host_and_port, index_of_port, up};
use crate::launch::{Role, SENTINEL_FILE, ServerEnv, with_option};
use crate::redis_server::RedisServer;
use crate::wait::wait_for_servers;

const NAME: &str = SentinelGroup::NAME;

pub struct SentinelGroup {
    pub sentinels: Vec<RedisServer>,
    /// The first starts as the primary.
    pub servers: Vec<RedisServer>,
}

impl SentinelGroup {
    /// The name under which the Sentinels monitor the primary.
    pub const NAME: &str = "locks";

    /// Starts a group with one replica.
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
        let envs = [(); 3].map(|()| builder.env());
        for (index, env) in envs.iter().enumerate() {
            let text = configuration(index, &envs, &servers, options);
            fs::write(env.dir().join(SENTINEL_FILE), text).expect("write the configuration");
        }
        let start = |env| {
            let sentinel = builder.start_at(env);
            sentinel.unwrap_or_else(|log| panic!("a Sentinel did not start:\n{log}"))
        };
        let sentinels = envs.map(start).into();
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
        self.agreed_primary(|_| true)
    }

    pub fn primary(&self) -> &RedisServer {
        &self.servers[self.primary_index()]
    }

    pub fn keys(&self) -> Vec<String> {
        self.primary().keys()
    }

    /// Waits until every other server is a replica that has what the primary has now. The Sentinels
    /// alone would let a replaced primary go on accepting writes for about ten seconds.
    pub fn sync(&self) {
        replicated::follow(&self.servers, self.primary_index());
    }

    /// Starts a manual failover, and returns the new primary. The old one accepts writes until
    /// [`sync`](Self::sync).
    pub fn fail_over(&self) -> usize {
        let old = self.primary_index();
        let sentinel = up(&self.sentinels).next().expect("a running Sentinel");
        wait_for_servers("the Sentinels name another primary", || {
            let views = self.views();
            // The command is repeated, since it fails while no replica is known to be eligible, and
            // since a Sentinel may abort a failover.
            if views.iter().all(|&view| view == Some(old)) {
                let _ = sentinel.try_query::<()>(&["SENTINEL", "FAILOVER", NAME]);
            }
            views.iter().any(|view| view.is_some_and(|new| new != old))
        });
        self.successor_of(old)
    }

    /// Kills the primary, waits for the Sentinels to replace it, and returns its index.
    pub fn kill_primary(&mut self) -> usize {
        let old = self.primary_index();
        self.servers[old].stop();
        self.successor_of(old);
        old
    }

    /// Waits until the Sentinels name a primary other than `old`, and returns it.
    pub fn successor_of(&self, old: usize) -> usize {
        self.agreed_primary(|new| new != old)
    }

    /// Restarts a server without its data, as a replica unless it is still the primary.
    pub fn restart(&mut self, index: usize) {
        let primary = self.primary_index();
        replicated::restart(&mut self.servers, index, primary);
    }

    fn agreed_primary(&self, accept: impl Fn(usize) -> bool) -> usize {
        let mut agreed = None;
        wait_for_servers("the Sentinels agree on a primary", || {
            let views = self.views();
            agreed = views[0].filter(|&i| accept(i) && views.iter().all(|&view| view == Some(i)));
            agreed.is_some()
        });
        agreed.unwrap()
    }

    /// The primary that each running Sentinel names, or `None` while it leads a failover.
    fn views(&self) -> Vec<Option<usize>> {
        let view = |sentinel: &RedisServer| {
            let details: HashMap<String, String> = sentinel.query(&["SENTINEL", "MASTER", NAME]);
            index_of_port(&self.servers, details["port"].parse().ok()?)
                .filter(|_| !details["flags"].contains("failover_in_progress"))
        };
        up(&self.sentinels).map(view).collect()
    }
}

/// A Sentinel's configuration file. It lists the other Sentinels and the replicas, because
/// discovering them would take seconds.
fn configuration(
    own: usize,
    envs: &[ServerEnv],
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
    for (index, env) in envs.iter().enumerate().filter(|&(index, _)| index != own) {
        let (host, port) = (env.address().ip(), env.address().port());
        lines.push(format!("known-sentinel {NAME} {host} {port} {}", id(index)));
    }
    Vec::from_iter(lines.iter().map(|line| format!("sentinel {line}\n"))).concat()
}
