//! What Sentinel and Cluster have in common: their settings, and the faults of a primary.

use std::thread::sleep;
use std::time::Duration;

use distlock_test_support::{GroupOptions, RedisServer, with_option};
use fastrand::Rng;

use super::proxies::Proxies;
use super::write_log::{self, WriteLog};
use super::{Injection, redis};
use crate::fault::Fault;
use crate::workload::TTL;

/// Whether a grant waits for a replica to acknowledge it.
#[derive(Clone, Copy, PartialEq)]
pub enum Replication {
    Asynchronous,
    /// The URL has `replicas=1`.
    Acknowledged,
}

impl Replication {
    pub fn add_to(self, url: String) -> String {
        match self {
            Self::Asynchronous => url,
            Self::Acknowledged => with_option(&url, "replicas=1"),
        }
    }

    /// Starts to collect evidence of the locks that a failover loses. With `replicas=1` a failover
    /// must not cause an overlap, so no evidence is collected and none is excused.
    pub fn log_writes(self, primary: &RedisServer) -> Option<WriteLog> {
        (self == Self::Asynchronous).then(|| WriteLog::start(primary))
    }
}

/// Gives each primary one replica. The failure timeout is twice the fixture's default, so that a
/// busy machine seldom causes an unplanned failover.
pub fn group_options() -> GroupOptions {
    GroupOptions {
        server: RedisServer::builder().args(&write_log::SERVER_ARGS),
        failure_timeout: Duration::from_secs(2),
        ..GroupOptions::default()
    }
}

/// The faults that Sentinel and Cluster share, and one that only the caller has.
pub fn faults_with(own: Fault) -> Vec<Fault> {
    [
        &[own][..],
        &Fault::NETWORK_FAULTS,
        &Fault::REDIS_FAULTS,
        &Fault::FAILOVERS,
    ]
    .concat()
}

/// Injects a fault that needs nothing from Sentinel or Cluster: one of the network, or one that
/// [`redis::inject`] knows. `index` is the primary's position among the proxied servers.
pub fn inject_at_primary(
    primary: &mut RedisServer,
    index: usize,
    proxies: &Proxies,
    injection: &Injection,
    rng: &mut Rng,
) {
    if Fault::NETWORK_FAULTS.contains(&injection.fault) {
        proxies.inject_including(index, injection, rng);
    } else {
        redis::inject(primary, proxies, injection, short_duration(rng));
    }
}

/// A random duration that is too short to cause a failover.
pub fn short_duration(rng: &mut Rng) -> Duration {
    TTL.mul_f64(0.2 + 0.9 * rng.f64())
}

/// Disconnects `replica` from its primary so that it falls behind, and then calls `promote`.
pub fn promote_lagging(replica: &RedisServer, rng: &mut Rng, promote: impl FnOnce()) {
    // The primary has no password, so it rejects a replica that reconnects with one.
    replica.run(&["CONFIG", "SET", "masterauth", "cut-off"]);
    replica.run(&["CLIENT", "KILL", "TYPE", "master"]);
    sleep(TTL.mul_f64(0.1 + 0.7 * rng.f64()));
    promote();
    replica.run(&["CONFIG", "SET", "masterauth", ""]);
}
