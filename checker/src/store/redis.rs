//! What the forms of Redis have in common.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use distlock_test_support::{GroupOptions, RedisServer, eventually_blocking, with_option};
use fastrand::Rng;

use super::unreplicated::{self, WriteLog};
use crate::fault::Fault;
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

    /// `None` where a failover must lose nothing that counts.
    pub fn log_writes(self, primary: &RedisServer) -> Option<WriteLog> {
        (self == Self::None).then(|| WriteLog::start(primary))
    }
}

/// Whether the URL has `restart_grace`.
#[derive(Clone, Copy, PartialEq)]
pub enum Grace {
    Off,
    On,
}

impl Grace {
    /// It is the shortest that the `ttl` allows.
    pub fn url(self, plain: String) -> String {
        match self {
            Self::Off => plain,
            Self::On => with_option(&plain, &format!("restart_grace={}ms", TTL.as_millis())),
        }
    }
}

pub fn addresses(servers: &[RedisServer]) -> Vec<SocketAddr> {
    servers.iter().map(RedisServer::address).collect()
}

/// One replica each, and slow enough to raise no false alarm on a loaded machine.
pub fn group_options() -> GroupOptions {
    GroupOptions {
        server: RedisServer::builder().args(&unreplicated::SETTINGS),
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
pub fn brief_span(rng: &mut Rng) -> Duration {
    TTL.mul_f64(0.2 + 0.9 * rng.f64())
}

/// [`Fault::PauseClients`] or [`Fault::PauseWrites`].
pub fn pause(server: &RedisServer, fault: Fault, time: Duration) {
    let what = match fault {
        Fault::PauseWrites => "WRITE",
        _ => "ALL",
    };
    server.run(&["CLIENT", "PAUSE", &time.as_millis().to_string(), what]);
    sleep(time);
}

/// Has the server answer `BUSY` for this long, and calls `meanwhile` once it does.
pub fn run_busy_script(server: &RedisServer, time: Duration, meanwhile: impl FnOnce()) {
    server.run(&["CONFIG", "SET", "lua-time-limit", "50"]);
    let mut connection = server.new_connection();
    // Not scoped, so that a panic here does not wait for a script that never ends.
    let script = std::thread::spawn(move || {
        let _ = redis::cmd("EVAL")
            .arg("while true do end")
            .arg(0)
            .exec(&mut connection);
    });
    eventually_blocking("the server is busy", || {
        let reply = server.try_query::<()>(&["PING"]);
        reply.is_err_and(|error| error.code() == Some("BUSY"))
    });
    meanwhile();
    sleep(time);
    eventually_blocking("the script is killed", || {
        // A Sentinel may have done it already.
        let _ = server.try_query::<()>(&["SCRIPT", "KILL"]);
        let restore = || server.try_query::<()>(&["CONFIG", "SET", "lua-time-limit", "5000"]);
        script.is_finished() && restore().is_ok()
    });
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

/// A counter stays longer by the seconds that the clock has stepped back.
pub fn leftovers(servers: &[RedisServer], clock_behind: f64) -> Vec<String> {
    let life = COUNTER_LIFE_MS + (clock_behind * 1000.0) as i64;
    let mut found = Vec::new();
    for server in servers.iter().filter(|server| server.is_primary()) {
        for key in server.raw_keys() {
            let is_counter = matches!(key[..], [.., 0xFF, b'f', _, _]);
            let left = server.pttl(&key);
            let has_expired = left == -2;
            if !(has_expired || is_counter && (0..=life).contains(&left)) {
                found.push(format!("{} (PTTL {left})", key.escape_ascii()));
            }
        }
    }
    found
}
