//! Reads the current holders from a Redis server, using the format in docs/redis-format.md.

use std::collections::BTreeSet;

use distlock_test_support::RedisServer;

use super::Injection;
use crate::clock::Time;
use crate::history::KeyLoss;

const PREFIX: &str = "lock:";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Holder {
    key: String,
    token: String,
}

/// Records that these holders lost their keys. A holder that is not a worker is left out.
pub fn losses(
    lost: BTreeSet<Holder>,
    injection: &Injection,
    earliest: Time,
    latest: Time,
) -> Vec<KeyLoss> {
    let loss = |holder: Holder| {
        // The fourth field of an owner token is the operating system's process id.
        let pid: u32 = holder.token.split(':').nth(3)?.parse().ok()?;
        Some(KeyLoss {
            key: Some(holder.key),
            holder: Some(injection.pids.iter().rposition(|&known| known == pid)?),
            ..KeyLoss::between(injection.fault, earliest, latest)
        })
    };
    lost.into_iter().filter_map(loss).collect()
}

/// Converts the name of a lock in Redis to the key that the workers use. Returns `None` for an
/// auxiliary key, whose name is never valid UTF-8.
pub fn key_of(name: &[u8]) -> Option<String> {
    let name = std::str::from_utf8(name).ok()?;
    Some(name.strip_prefix(PREFIX).unwrap_or(name).to_owned())
}

/// Pauses the server's writes and then lists the holders, so that no later grant is missing from
/// the list. The caller must restart the server or end the pause.
pub fn pause_and_list(server: &RedisServer) -> BTreeSet<Holder> {
    server.run(&["CLIENT", "PAUSE", "60000", "WRITE"]);
    list(server)
}

/// Lists the holders in few round trips, because a long pause would let the leases expire before
/// the fault can affect them.
pub fn list(server: &RedisServer) -> BTreeSet<Holder> {
    let mut connection = server.new_connection();
    let (mut keys, mut reads) = (Vec::new(), redis::pipe());
    for name in server.raw_keys() {
        // The holders of a shared lock or a semaphore are in a sorted set with this suffix.
        let lock = match &name[..] {
            [lock @ .., 0xFF, b'h', _, _] => lock,
            lock => lock,
        };
        let Some(key) = key_of(lock) else { continue };
        keys.push(key);
        if lock != name {
            reads.cmd("ZRANGE").arg(&name).arg(0).arg(-1);
        } else if name.starts_with(PREFIX.as_bytes()) {
            reads.cmd("MGET").arg(&name);
        } else {
            // Redisson's layout has no prefix.
            reads.cmd("HKEYS").arg(&name);
        }
    }
    if keys.is_empty() {
        return BTreeSet::new();
    }
    let values: Vec<Vec<Option<String>>> = reads.query(&mut connection).expect("read the locks");
    let mut holders = BTreeSet::new();
    for (key, values) in keys.into_iter().zip(values) {
        for value in values.into_iter().flatten() {
            // The rest of the value says how the lock is held, and may differ between Redlock
            // servers.
            let token = value
                .split(['@', '~'])
                .next()
                .unwrap_or_default()
                .to_owned();
            let key = key.clone();
            holders.insert(Holder { key, token });
        }
    }
    holders
}
