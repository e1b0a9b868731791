//! The faults of a single Redis server, and the check for leftover keys. Every Redis deployment
//! uses these.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use distlock_test_support::RedisServer;

use super::Injection;
use super::proxies::Proxies;
use crate::fault::Fault;
use crate::wait::wait_until;

/// A fencing counter stays for a minute after its last use. See docs/redis-format.md.
const MAX_COUNTER_TTL_MS: i64 = 61_000;

pub fn addresses(servers: &[RedisServer]) -> Vec<SocketAddr> {
    servers.iter().map(RedisServer::address).collect()
}

/// Injects a fault that loses no data and is the same in every deployment. The faults that have a
/// length last for `duration`.
pub fn inject(
    server: &mut RedisServer,
    proxies: &Proxies,
    injection: &Injection,
    duration: Duration,
) {
    match injection.fault {
        Fault::DropClients => drop_clients(server),
        Fault::FreezeServer => freeze(server, duration),
        Fault::PauseClients => pause(server, "ALL", duration),
        Fault::PauseWrites => pause(server, "WRITE", duration),
        Fault::BusyScript => run_busy_script(server, duration, || proxies.cut(injection.worker)),
        Fault::RestartWithData => server.restart_with_data(&[]),
        fault => unreachable!("{fault:?} depends on the deployment"),
    }
}

fn drop_clients(server: &RedisServer) {
    server.run(&["SCRIPT", "FLUSH"]);
    for kind in ["pubsub", "normal"] {
        server.run(&["CLIENT", "KILL", "TYPE", kind]);
    }
}

pub fn freeze(server: &RedisServer, duration: Duration) {
    server.pause();
    sleep(duration);
    server.resume();
}

fn pause(server: &RedisServer, mode: &str, duration: Duration) {
    server.run(&["CLIENT", "PAUSE", &duration.as_millis().to_string(), mode]);
    sleep(duration);
}

/// Makes the server reply `BUSY` for `duration`, and calls `when_busy` once it has begun to.
fn run_busy_script(server: &RedisServer, duration: Duration, when_busy: impl FnOnce()) {
    server.run(&["CONFIG", "SET", "lua-time-limit", "50"]);
    let mut connection = server.new_connection();
    // A scoped thread would make a panic below wait for a script that never ends.
    let script = std::thread::spawn(move || {
        redis::cmd("EVAL")
            .arg("while true do end")
            .arg(0)
            .exec(&mut connection)
    });
    wait_until("the server is busy", || {
        let reply = server.try_query::<()>(&["PING"]);
        // A Sentinel may kill the script before a slow machine has seen the `BUSY` reply.
        reply.is_err_and(|error| error.code() == Some("BUSY")) || script.is_finished()
    });
    when_busy();
    sleep(duration);
    wait_until("the script is killed", || {
        // This fails if a Sentinel has already killed the script.
        let _ = server.try_query::<()>(&["SCRIPT", "KILL"]);
        let restore = || server.try_query::<()>(&["CONFIG", "SET", "lua-time-limit", "5000"]);
        script.is_finished() && restore().is_ok()
    });
    let result = script.join().expect("the script's thread does not panic");
    assert!(
        (result.as_ref()).is_err_and(|error| error.to_string().contains("Script killed")),
        "the busy script did not run until it was killed: {result:?}"
    );
}

/// Lists every key on the primaries, apart from fencing counters that will expire in time. A
/// counter may stay longer by `clock_behind`, the seconds by which the clock has stepped back.
pub fn leftovers(servers: &[RedisServer], clock_behind: f64) -> Vec<String> {
    let max_ttl = MAX_COUNTER_TTL_MS + (clock_behind * 1000.0) as i64;
    let mut found = Vec::new();
    for server in servers.iter().filter(|server| server.is_primary()) {
        for key in server.raw_keys() {
            let is_counter = matches!(key[..], [.., 0xFF, b'f', _, _]);
            let ttl = server.pttl(&key);
            let has_expired = ttl == -2;
            if !(has_expired || is_counter && (0..=max_ttl).contains(&ttl)) {
                found.push(format!("{} (PTTL {ttl})", key.escape_ascii()));
            }
        }
    }
    found
}
