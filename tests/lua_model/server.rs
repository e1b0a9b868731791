//! One lock on a real server, driven through the scripts as docs/redis-format.md describes.

use std::cell::Cell;

use distlock_test_support::RedisServer;
use redis::{Cmd, Value, cmd};

use crate::model::{Mode, Owner};

pub const LOCK: &str = include_str!("../../distlock/src/backend/redis/protocol/scripts/lock.lua");
const REDISSON: &str =
    include_str!("../../distlock/src/backend/redis/protocol/scripts/redisson.lua");
const RELEASE: &str = include_str!("../../distlock/src/backend/redis/protocol/scripts/release.lua");
const RENEW: &str = include_str!("../../distlock/src/backend/redis/protocol/scripts/renew.lua");

/// Longer than any run, so that only `expire` ends a lease.
pub const HOUR: &str = "3600000";
pub const CHANNEL: &str = "channel";

pub struct Scripts<'a> {
    server: &'a RedisServer,
    lock_hash: String,
    renew: String,
    /// Whether each operation shares its call with another, so that it takes no fast path.
    pub is_batched: Cell<bool>,
}

/// Lua code to put in front of a script. It runs the Lua code `hook` before each of the script's
/// commands. The hook sends its own commands through `server`.
pub fn before_each_command(hook: &str) -> String {
    format!(
        "local server = redis
        local function intercept(run)
          return function(...)
            {hook}
            return run(...)
          end
        end
        local redis = {{ call = intercept(server.call), pcall = intercept(server.pcall) }}
        "
    )
}

/// The call for one operation of `redisson.lua`, with the Lua code in `prelude` in front of it.
pub fn redisson_call(prelude: &str, verb: &str, ms: &str) -> Cmd {
    let script = [prelude, REDISSON].concat();
    let me = token(listening_owner(1, Mode::Exclusive));
    let mut call = cmd("EVAL");
    call.arg(&[&script, "1", "lock", verb, &me, ms, "channel", ""]);
    call
}

pub fn listening_owner(serial: usize, mode: Mode) -> Owner {
    Owner {
        serial,
        mode,
        listens: true,
    }
}

pub fn token(owner: Owner) -> String {
    format!("dl1:abc:{}:1:host", owner.serial)
}

fn mode(owner: Owner) -> String {
    match owner.mode {
        Mode::Exclusive => "x".into(),
        Mode::Shared => "s".into(),
        Mode::Permits(permits) => format!("p{permits}"),
    }
}

pub fn entry(owner: Owner) -> String {
    let channel = if owner.listens {
        CHANNEL
    } else {
        "closed-channel"
    };
    format!("{} {HOUR} P {} {channel}", mode(owner), token(owner))
}

impl<'a> Scripts<'a> {
    pub fn load(server: &'a RedisServer) -> Self {
        Self::load_with(server, "")
    }

    /// Puts the Lua code in `prelude` in front of `lock.lua` and `renew.lua`.
    pub fn load_with(server: &'a RedisServer, prelude: &str) -> Self {
        // The model has no clock, so in a slow run no queue may expire and no waiter may time out.
        let source = ["QUEUE_MS = '", "SILENT_MS = "].iter().fold(
            [prelude, LOCK].concat(),
            |source, constant| {
                assert!(source.contains(constant));
                source.replace(constant, &format!("{constant}9999"))
            },
        );
        let lock_hash = server.query(&["SCRIPT", "LOAD", &source]);
        Self {
            server,
            lock_hash,
            renew: [prelude, RENEW].concat(),
            is_batched: Cell::new(false),
        }
    }

    /// The call for one operation of `lock.lua`.
    pub fn call(&self, verb: &str, owner: Owner, number: &str, entry: &str) -> Cmd {
        let third = if verb == "fence" { "fence" } else { "queue" };
        let first = if verb == "renew_holder" {
            "holders"
        } else {
            "lock"
        };
        let mut call = cmd("EVALSHA");
        let (keys, token, mode) = ([first, "holders", third], token(owner), mode(owner));
        let operation = [verb, &token, &mode, number, entry];
        call.arg(&self.lock_hash);
        match self.is_batched.get() {
            false => call.arg(3).arg(&keys).arg(&operation),
            // The other operation is a status, which changes nothing.
            true => (call.arg(6).arg(&["lock", "holders", "queue"]).arg(&keys))
                .arg(&["status", &token, "x", "0", ""])
                .arg(&operation),
        };
        call.arg("1");
        call
    }

    /// Runs one operation of `lock.lua`. It returns 0 for an acquire that finds the lock busy.
    pub fn run(&self, verb: &str, owner: Owner, number: &str, entry: &str) -> i64 {
        let reply: Value = self.server.execute(&self.call(verb, owner, number, entry));
        match reply.as_sequence().and_then(<[_]>::last).unwrap_or(&reply) {
            Value::Int(number) => *number,
            Value::Array(_) | Value::BulkString(_) => 0,
            other => panic!("{other:?}"),
        }
    }

    fn fast_path_call(source: &str, holder: &str) -> Cmd {
        let mut call = cmd("EVAL");
        call.arg(&[source, "1", "lock", holder]);
        call
    }

    pub fn set_nx(&self, owner: Owner) -> bool {
        let value = token(owner) + "@1";
        self.server
            .query(&["SET", "lock", &value, "NX", "PX", HOUR])
    }

    pub fn fast_release(&self, owner: Owner) -> i64 {
        let written = token(owner) + "@1";
        self.server
            .execute(&Self::fast_path_call(RELEASE, &written))
    }

    pub fn fast_renew(&self, owner: Owner) -> i64 {
        self.server
            .execute(Self::fast_path_call(&self.renew, &token(owner)).arg(HOUR))
    }

    /// Makes one holder's lease expire. The lock's keys expire with the last holder.
    pub fn expire(&self, member: &str, is_last: bool) {
        match is_last {
            true => self.server.run(&["DEL", "lock", "holders"]),
            false => self.server.run(&["ZADD", "holders", "XX", "1", member]),
        }
    }

    /// The holders' tokens, sorted. One that is only kept for `min_hold` ends in `~`.
    pub fn holders(&self) -> Vec<String> {
        let mut holders = match self.server.query::<Option<String>>(&["GET", "lock"]) {
            None => Vec::new(),
            Some(marker) if marker.starts_with("dl1+") => {
                self.server
                    .query(&["ZRANGEBYSCORE", "holders", "2", "+inf"])
            }
            Some(value) => Vec::from_iter(value.split('@').next().map(String::from)),
        };
        holders.sort();
        holders
    }

    /// The entries, without the timestamp that the first may have.
    pub fn queue(&self) -> Vec<String> {
        let entries: Vec<String> = self.server.query(&["LRANGE", "queue", "0", "-1"]);
        let without_timestamp = |entry: String| match entry.strip_prefix('!') {
            Some(with_timestamp) => with_timestamp.split_once(' ').unwrap().1.to_owned(),
            None => entry,
        };
        entries.into_iter().map(without_timestamp).collect()
    }
}
