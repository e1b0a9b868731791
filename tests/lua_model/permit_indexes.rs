//! The permit indexes of one Redlock server, beside clients that do not write the set of indexes.

use std::collections::BTreeMap;

use distlock_test_support::RedisServer;
use fastrand::Rng;
use redis::{Value, cmd};

use crate::server::{HOUR, LOCK, before_each_command};

const PERMITS: usize = 6;

struct Semaphore<'a> {
    server: &'a RedisServer,
    script_hash: String,
    /// The member of the set of holders that has each index.
    holders: BTreeMap<usize, String>,
    serial: usize,
}

impl<'a> Semaphore<'a> {
    fn new(server: &'a RedisServer, prelude: &str) -> Self {
        Self {
            server,
            script_hash: server.query(&["SCRIPT", "LOAD", &[prelude, LOCK].concat()]),
            holders: BTreeMap::new(),
            serial: 0,
        }
    }

    fn run(&self, verb: &str, token: &str, ms: &str) -> Value {
        let keys: &[&str] = match verb {
            "renew" => &["lock", "holders", "indexes"],
            _ => &["lock", "holders", "unused", "indexes"],
        };
        let mut call = cmd("EVALSHA");
        call.arg(&self.script_hash).arg(keys.len()).arg(keys);
        call.arg(&[verb, token, &format!("i{PERMITS}"), ms, "", "1"]);
        self.server.execute::<Vec<Value>>(&call).remove(0)
    }

    fn new_token(&mut self, index: usize) -> String {
        self.serial += 1;
        format!("dl1:abc:{}{index:04}:1:host", self.serial)
    }

    fn acquire(&mut self, index: usize) {
        let token = self.new_token(index);
        let reply = self.run("vote", &token, HOUR);
        if reply == Value::Int(1) {
            assert_eq!(self.holders.insert(index, token), None, "granted twice");
            return;
        }
        assert!(self.holders.contains_key(&index), "{reply:?}");
        match reply.as_sequence().expect("a refusal") {
            [_, _, Value::Int(free)] => {
                let free = usize::try_from(*free).unwrap();
                assert!(free < PERMITS && !self.holders.contains_key(&free));
            }
            _ => assert_eq!(self.holders.len(), PERMITS, "{reply:?}"),
        }
    }

    /// Takes a free index beside other holders, as the first release does.
    fn acquire_as_older_client(&mut self, index: usize) {
        if !self.holders.is_empty() && !self.holders.contains_key(&index) {
            let token = self.new_token(index).replace(":host", ":older");
            self.server
                .run(&["ZADD", "holders", "99999999999999", &token]);
            self.holders.insert(index, token);
        }
    }

    fn release(&mut self, index: usize, keeps: bool) {
        let Some(token) = self.holders.remove(&index) else {
            return;
        };
        if token.ends_with("older") {
            return self.server.run(&["ZREM", "holders", &token]);
        }
        if token.ends_with('~') {
            return self.expire(index, &token);
        }
        let reply = self.run("release", &token, if keeps { HOUR } else { "0" });
        assert_eq!(reply, Value::Int(1));
        if keeps {
            self.holders.insert(index, token + "~");
        }
    }

    fn expire(&self, index: usize, member: &str) {
        self.server.run(&["ZADD", "holders", "XX", "2", member]);
        self.server
            .run(&["ZADD", "indexes", "XX", "2", &index.to_string()]);
        if self.holders.is_empty() {
            self.server.run(&["DEL", "lock", "holders", "indexes"]);
        }
    }

    fn take_random_steps(&mut self, with_older_clients: bool) {
        let mut rng = Rng::with_seed(3);
        for _ in 0..4000 {
            let index = rng.usize(..PERMITS);
            match rng.u8(..12) {
                0..5 => self.acquire(index),
                5..9 => self.release(index, rng.u8(..4) == 0),
                9 => drop(self.holders.get(&index).map(|it| self.renew(it))),
                _ if with_older_clients => self.acquire_as_older_client(index),
                _ => {}
            }
            assert_ne!(self.server.pttl("indexes"), -1, "it has no expiry");
        }
    }

    fn renew(&self, token: &str) {
        if token.ends_with("host") {
            assert_eq!(self.run("renew", token, HOUR), Value::Int(1));
        }
    }
}

#[test]
fn no_index_is_granted_twice_beside_older_clients() {
    Semaphore::new(&RedisServer::start(), "").take_random_steps(true);
}

#[test]
fn among_todays_clients_no_request_reads_all_the_holders() {
    let prelude = before_each_command(
        "local command, _, first, last = ...
        assert(command ~= 'ZRANGE' or first ~= '0' or last ~= '-1', 'it read them all')",
    );
    Semaphore::new(&RedisServer::start(), &prelude).take_random_steps(false);
}

#[test]
fn indexes_from_before_a_force_release_are_not_trusted() {
    let server = RedisServer::start();
    let mut semaphore = Semaphore::new(&server, "");
    semaphore.acquire(0);
    // An older client frees the lock by force, and takes another permit.
    server.run(&["DEL", "lock", "holders"]);
    server.run(&["SET", "lock", &format!("dl1+p{PERMITS}@2"), "PX", HOUR]);
    semaphore.acquire_as_older_client(1);
    semaphore.holders.remove(&0);
    semaphore.acquire(1);
    semaphore.acquire(0);
}
