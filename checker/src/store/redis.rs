//! What the forms of Redis have in common.

use std::thread::sleep;
use std::time::Duration;

use distlock_test_support::{GroupOptions, RedisServer, with_option};
use fastrand::Rng;

use crate::fault::Exclusion;
use crate::workload::TTL;

/// A fencing counter is meant to stay for a minute; see docs/redis-format.md.
const COUNTER_LIFE_MS: i64 = 61_000;

/// Who must have a write before it counts.
#[derive(Clone, Copy, PartialEq)]
pub enum Acks {
    None,
    Replica,
}

impl Acks {
    pub fn url(self, plain: String) -> String {
        match self {
            Self::None => plain,
            Self::Replica => with_option(&plain, "replicas=1"),
        }
    }

    pub fn across_failover(self) -> Exclusion {
        match self {
            Self::None => Exclusion::NotPromised,
            Self::Replica => Exclusion::Promised,
        }
    }
}

/// One replica each, and slow enough to raise no false alarm on a loaded machine.
pub fn group_options() -> GroupOptions {
    GroupOptions {
        failure_timeout: Duration::from_secs(2),
        ..GroupOptions::default()
    }
}

pub fn drop_clients(server: &RedisServer) {
    server.run(&["SCRIPT", "FLUSH"]);
    for kind in ["pubsub", "normal"] {
        server.run(&["CLIENT", "KILL", "TYPE", kind]);
    }
}

pub fn freeze(server: &RedisServer, time: Duration) {
    server.pause();
    sleep(time);
    server.resume();
}

/// Too short for a failover.
pub fn freeze_briefly(server: &RedisServer, rng: &mut Rng) {
    freeze(server, TTL.mul_f64(0.2 + 0.9 * rng.f64()));
}

/// Keeps `replica` from its primary for a while, and until `promote` has returned.
pub fn lag(replica: &RedisServer, rng: &mut Rng, promote: impl FnOnce()) {
    // The primary has no password, so it turns away a replica that offers one.
    replica.run(&["CONFIG", "SET", "masterauth", "cut-off"]);
    replica.run(&["CLIENT", "KILL", "TYPE", "master"]);
    sleep(TTL.mul_f64(0.1 + 0.7 * rng.f64()));
    promote();
    replica.run(&["CONFIG", "SET", "masterauth", ""]);
}

pub fn leftovers(servers: &[RedisServer]) -> Vec<String> {
    let mut found = Vec::new();
    for server in servers.iter().filter(|server| server.is_primary()) {
        for key in server.raw_keys() {
            let is_counter = matches!(key[..], [.., 0xFF, b'f', _, _]);
            let left = server.pttl(&key);
            let has_expired = left == -2;
            if !(has_expired || is_counter && (0..=COUNTER_LIFE_MS).contains(&left)) {
                found.push(format!("{} (PTTL {left})", key.escape_ascii()));
            }
        }
    }
    found
}
