//! Restarts of a Redis server that load slowly or lose all data.

use distlock_test_support::{RedisServer, with_option};

use super::{Injection, holders};
use crate::clock::now;
use crate::history::KeyLoss;
use crate::wait::wait_until;
use crate::workload::TTL;

/// With this many filler keys, a slow restart spends most of a `ttl` loading.
const FILLERS: usize = 3000;

/// The hash tag of the filler keys outside a cluster, where their slot does not matter.
pub const ANY_SLOT: &str = "filler";

/// Whether the workers' URL has the option `restart_grace`.
#[derive(Clone, Copy, PartialEq)]
pub enum RestartGrace {
    Off,
    On,
}

impl RestartGrace {
    /// Adds the shortest grace period that the workers' `ttl` allows.
    pub fn add_to(self, url: String) -> String {
        match self {
            Self::Off => url,
            Self::On => with_option(&url, &format!("restart_grace={}ms", TTL.as_millis())),
        }
    }
}

/// Writes filler keys and restarts the server, which replies `LOADING` while it reads them back.
/// The keys have the hash tag `tag`, and stay until [`remove_fillers`] is called.
pub fn slowly(server: &mut RedisServer, tag: &str) {
    let mut fill = redis::cmd("MSET");
    for key in fillers(tag) {
        fill.arg(key).arg("filler");
    }
    server.execute::<()>(&fill);
    server.restart_loading(&RedisServer::SLOW_LOADING);
    let began = now();
    wait_until("the server has loaded its data", || {
        // The server sleeps after each key, and on a busy machine each sleep overshoots by far.
        if now() > began + TTL {
            let _ = server.try_query::<()>(&["CONFIG", "SET", "key-load-delay", "0"]);
        }
        !server.is_loading()
    });
}

pub fn remove_fillers(primary: &RedisServer, tag: &str) {
    let removed: usize = primary.execute(redis::cmd("DEL").arg(Vec::from_iter(fillers(tag))));
    assert_eq!(removed, FILLERS, "the restart lost data");
}

fn fillers(tag: &str) -> impl Iterator<Item = String> {
    (0..FILLERS).map(move |index| format!("{{{tag}}}{index}"))
}

/// Restarts the first `count` of `servers` without their data, and returns the locks that were lost.
///
/// A lock is lost if a restarted server had it and the servers that still have it are not a
/// majority. With `restart_grace` a restart must not cause an overlap, so no loss is returned.
pub fn empty(
    servers: &mut [&mut RedisServer],
    count: usize,
    grace: RestartGrace,
    injection: &Injection,
) -> Vec<KeyLoss> {
    let majority = servers.len() / 2 + 1;
    let (victims, others) = servers.split_at_mut(count);
    if grace == RestartGrace::On {
        victims.iter_mut().for_each(|server| server.restart());
        return Vec::new();
    }
    let lists = victims.iter().map(|server| holders::pause_and_list(server));
    let mut lost = lists.reduce(|a, b| &a | &b).unwrap_or_default();
    let kept = Vec::from_iter(others.iter().map(|server| holders::list(server)));
    lost.retain(|holder| kept.iter().filter(|list| list.contains(holder)).count() < majority);

    let earliest = now();
    victims.iter_mut().for_each(|server| server.restart());
    holders::losses(lost, injection, earliest, now())
}
