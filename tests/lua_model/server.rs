//! One lock on a real server, driven through the scripts as docs/redis-format.md describes.

use std::cell::Cell;

use distlock_test_support::RedisServer;
use redis::{Cmd, Value, cmd};

use crate::model::{Mode, Ticket};

const LOCK: &str = include_str!("../../distlock/src/backend/redis/protocol/scripts/lock.lua");
const REDISSON: &str =
    include_str!("../../distlock/src/backend/redis/protocol/scripts/redisson.lua");
const RELEASE: &str = include_str!("../../distlock/src/backend/redis/protocol/scripts/release.lua");
const RENEW: &str = include_str!("../../distlock/src/backend/redis/protocol/scripts/renew.lua");

/// Longer than any run, so that only `expire` ends a lease.
pub const HOUR: &str = "3600000";
pub const HEARD: &str = "heard";

pub struct Scripts<'a> {
    server: &'a RedisServer,
    lock_hash: String,
    renew: String,
    /// Whether an operation shares its call, which keeps it off the short cuts for a lone one.
    pub in_company: Cell<bool>,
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
    let me = token(listening_ticket(1, Mode::Exclusive));
    let mut call = cmd("EVAL");
    call.arg(&[&script, "1", "lock", verb, &me, ms, "channel", ""]);
    call
}

pub fn listening_ticket(serial: usize, mode: Mode) -> Ticket {
    Ticket {
        serial,
        mode,
        listens: true,
    }
}

pub fn token(ticket: Ticket) -> String {
    format!("dl1:abc:{}:1:host", ticket.serial)
}

fn mode(ticket: Ticket) -> String {
    match ticket.mode {
        Mode::Exclusive => "x".into(),
        Mode::Shared => "s".into(),
        Mode::Permits(permits) => format!("p{permits}"),
    }
}

pub fn entry(ticket: Ticket) -> String {
    let channel = if ticket.listens { HEARD } else { "unheard" };
    format!("{} {HOUR} P {} {channel}", mode(ticket), token(ticket))
}

impl<'a> Scripts<'a> {
    pub fn load(server: &'a RedisServer) -> Self {
        Self::load_with(server, "")
    }

    /// Puts the Lua code in `prelude` in front of `lock.lua` and `renew.lua`.
    pub fn load_with(server: &'a RedisServer, prelude: &str) -> Self {
        // The model has no clock, so a slow run must not make a waiter count as silent.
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
            in_company: Cell::new(false),
        }
    }

    /// The call for one operation of `lock.lua`.
    pub fn call(&self, verb: &str, ticket: Ticket, number: &str, entry: &str) -> Cmd {
        let third = if verb == "f" { "fence" } else { "queue" };
        let first = if verb == "h" { "holders" } else { "lock" };
        let mut call = cmd("EVALSHA");
        let (keys, token, mode) = ([first, "holders", third], token(ticket), mode(ticket));
        let operation = [verb, &token, &mode, number, entry];
        call.arg(&self.lock_hash);
        match self.in_company.get() {
            false => call.arg(3).arg(&keys).arg(&operation),
            // A status changes nothing.
            true => (call.arg(6).arg(&["lock", "holders", "queue"]).arg(&keys))
                .arg(&["s", &token, "x", "0", ""])
                .arg(&operation),
        };
        call.arg("1");
        call
    }

    /// Runs one operation of `lock.lua`. A refusal to acquire is 0.
    pub fn run(&self, verb: &str, ticket: Ticket, number: &str, entry: &str) -> i64 {
        let reply: Value = self.server.execute(&self.call(verb, ticket, number, entry));
        match reply.as_sequence().and_then(<[_]>::last).unwrap_or(&reply) {
            Value::Int(number) => *number,
            Value::Array(_) | Value::BulkString(_) => 0,
            other => panic!("{other:?}"),
        }
    }

    fn short_cut(source: &str, holder: &str) -> Cmd {
        let mut call = cmd("EVAL");
        call.arg(&[source, "1", "lock", holder]);
        call
    }

    pub fn short_take(&self, ticket: Ticket) -> bool {
        let value = token(ticket) + "@1";
        self.server
            .query(&["SET", "lock", &value, "NX", "PX", HOUR])
    }

    pub fn short_release(&self, ticket: Ticket) -> i64 {
        let written = token(ticket) + "@1";
        self.server.execute(&Self::short_cut(RELEASE, &written))
    }

    pub fn short_renewal(&self, ticket: Ticket) -> i64 {
        self.server
            .execute(Self::short_cut(&self.renew, &token(ticket)).arg(HOUR))
    }

    /// Does what time does to one lease. The lock's keys expire with the last.
    pub fn expire(&self, member: &str, is_last: bool) {
        match is_last {
            true => self.server.run(&["DEL", "lock", "holders"]),
            false => self.server.run(&["ZADD", "holders", "XX", "1", member]),
        }
    }

    /// The tokens that take up a place, sorted, with `~` after those that are only kept.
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

    /// The entries, without the stamp that the first may have.
    pub fn queue(&self) -> Vec<String> {
        let entries: Vec<String> = self.server.query(&["LRANGE", "queue", "0", "-1"]);
        let unstamped = |entry: String| match entry.strip_prefix('!') {
            Some(stamped) => stamped.split_once(' ').unwrap().1.to_owned(),
            None => entry,
        };
        entries.into_iter().map(unstamped).collect()
    }
}
