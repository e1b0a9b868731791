//! Who holds what on a Redis server, read from the format of docs/redis-format.md.

use std::collections::BTreeSet;

use distlock_test_support::RedisServer;

use super::Target;
use crate::clock::Time;
use crate::history::KeyLoss;

const PREFIX: &str = "lock:";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Holder {
    key: String,
    token: String,
}

impl Holder {
    /// `None` if it is not a worker.
    pub fn lost(self, target: &Target, after: Time, by: Time) -> Option<KeyLoss> {
        let pid: u32 = self.token.split(':').nth(3)?.parse().ok()?;
        Some(KeyLoss {
            fault: target.fault,
            key: Some(self.key),
            holder: Some(target.pids.iter().rposition(|&known| known == pid)?),
            after,
            by,
        })
    }
}

/// The key that a lock of this name guards; `None` for a helper key.
pub fn key_of(name: &[u8]) -> Option<String> {
    let name = std::str::from_utf8(name).ok()?;
    Some(name.strip_prefix(PREFIX).unwrap_or(name).to_owned())
}

/// Stops the server's writes, so that it grants nothing which the answer leaves out.
pub fn pause_and_list(server: &RedisServer) -> BTreeSet<Holder> {
    server.run(&["CLIENT", "PAUSE", "60000", "WRITE"]);
    list(server)
}

/// In few round trips, since a long pause would end the leases that a fault is meant to meet.
pub fn list(server: &RedisServer) -> BTreeSet<Holder> {
    let mut connection = server.new_connection();
    let (mut keys, mut reads) = (Vec::new(), redis::pipe());
    for name in server.raw_keys() {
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
            // What follows says how it is held, and may differ between the servers of a quorum.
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
