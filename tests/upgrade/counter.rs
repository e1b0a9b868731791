//! The fencing counters of Redis and `file://`. Their numbers follow a clock, so they would rise in
//! the other cases even if each release had a counter of its own.

use std::fs;
use std::path::Path;

use distlock_test_support::RedisServer;

use crate::cases::Peers;

const AN_HOUR_IN_MICROSECONDS: u64 = 3_600_000_000;

/// Has `set` move the counter that `a` uses ahead of the clock, as if the clock had stepped back.
/// The numbers of `b` must then continue from there.
pub fn assert_is_shared(&Peers { a, b, .. }: &Peers, key: &str, set: impl Fn(u64)) {
    a.request_ok(&["try", key, "exclusive"]);
    let ahead = a.fence(key) + AN_HOUR_IN_MICROSECONDS;
    set(ahead);
    let first = a.fence(key);
    a.request_ok(&["release", key]);
    b.request_ok(&["wait", key, "exclusive"]);
    b.request_until(&["poll", key], "ok");
    let second = b.fence(key);
    assert!(ahead < first && first < second, "{ahead} {first} {second}");
    b.request_ok(&["release", key]);
}

/// Sets each key that holds a number, whatever its name.
pub fn set_in_redis(servers: &[RedisServer], number: u64) {
    for server in servers {
        for name in server.raw_keys() {
            // `MGET` answers nil for a key of another type.
            let values: Vec<Option<String>> = server.execute(redis::cmd("MGET").arg(&name));
            if values[0].as_deref().is_some_and(is_number) {
                server.execute::<()>(redis::cmd("SET").arg(name).arg(number).arg("KEEPTTL"));
            }
        }
    }
}

/// Sets each file of the directory that holds a number.
pub fn set_in_files(dir: &Path, number: u64) {
    for path in dir.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if fs::read_to_string(&path).is_ok_and(|text| is_number(&text)) {
            fs::write(path, number.to_string()).unwrap();
        }
    }
}

fn is_number(text: &str) -> bool {
    text.parse::<u64>().is_ok()
}
