//! A real `redis-server` for one test.

use std::ffi::OsString;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use redis::{Connection, FromRedisValue, RedisResult};
use tempfile::TempDir;

use crate::port::ReservedPort;
use crate::process::Process;
use crate::wait::{PATIENCE, eventually_blocking};

const BINARY_VARIABLE: &str = "DISTLOCK_TEST_REDIS_SERVER";
const START_ATTEMPTS: usize = 5;

/// How to start a [`RedisServer`].
#[derive(Clone, Default)]
pub struct RedisServerBuilder {
    args: Vec<String>,
    password: Option<String>,
}

impl RedisServerBuilder {
    /// More arguments for the server's command line.
    pub fn args(mut self, args: &[&str]) -> Self {
        self.args.extend(args.iter().map(|&arg| arg.to_owned()));
        self
    }

    /// The default user's password, which must need no escaping in a URL.
    pub fn password(mut self, password: &str) -> Self {
        self.password = Some(password.to_owned());
        self.args(&["--requirepass", password])
    }

    pub fn start(self) -> RedisServer {
        let dir = tempfile::tempdir().expect("make the server's directory");
        let mut log = String::new();
        // Another program may win the port, so try a few.
        for _ in 0..START_ATTEMPTS {
            let port = ReservedPort::for_server();
            match self.launch(&dir, port.address()) {
                Ok(process) => {
                    return RedisServer {
                        process,
                        admin: Mutex::new(None),
                        options: self,
                        port,
                        dir,
                    };
                }
                Err(output) => log = output,
            }
        }
        panic!("redis-server did not start:\n{log}");
    }

    /// Returns the server once it is ready, or its log if it exits.
    fn launch(&self, dir: &TempDir, address: SocketAddr) -> Result<Process, String> {
        let binary = std::env::var_os(BINARY_VARIABLE).unwrap_or(OsString::from("redis-server"));
        let log_path = dir.path().join("server.log");
        let log = File::create(&log_path).expect("create the server's log");
        let mut process = Process::spawn(
            Command::new(&binary)
                .args(["--bind", &address.ip().to_string()])
                .args(["--port", &address.port().to_string()])
                .args(["--save", "", "--appendonly", "no", "--dir"])
                .arg(dir.path())
                .args(&self.args)
                .stdin(Stdio::null())
                .stderr(log.try_clone().expect("clone the log"))
                .stdout(log),
        )
        .unwrap_or_else(|error| {
            panic!(
                "cannot run {binary:?}: {error}. These tests need a real Redis: run `scripts/test`, \
                 which installs it, or set {BINARY_VARIABLE} to the server's path"
            )
        });

        // The log, unlike an answer on the port, can only come from this very process.
        let read_log = || fs::read_to_string(&log_path).unwrap_or_default();
        eventually_blocking("redis-server is ready", || {
            read_log().contains("Ready to accept connections") || process.exit_status().is_some()
        });
        match process.exit_status() {
            None => Ok(process),
            Some(_) => Err(read_log()),
        }
    }
}

/// A server on a loopback port of its own, with no persistence. It is stopped on drop.
pub struct RedisServer {
    process: Process,
    admin: Mutex<Option<Connection>>,
    options: RedisServerBuilder,
    port: ReservedPort,
    dir: TempDir,
}

impl RedisServer {
    pub fn start() -> Self {
        Self::builder().start()
    }

    pub fn builder() -> RedisServerBuilder {
        RedisServerBuilder::default()
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub fn url(&self) -> String {
        match &self.options.password {
            Some(password) => format!("redis://:{password}@{}", self.address()),
            None => format!("redis://{}", self.address()),
        }
    }

    /// Kills the server. Its port then refuses connections.
    pub fn stop(&mut self) {
        self.process.kill();
        *self.admin.get_mut().unwrap() = None;
    }

    /// Starts it afresh on the same port, with its keys and scripts forgotten.
    pub fn restart(&mut self) {
        self.stop();
        let launched = self.options.launch(&self.dir, self.address());
        self.process = launched.unwrap_or_else(|log| panic!("no restart:\n{log}"));
    }

    /// Freezes the server: connections stay open, and nothing is answered.
    pub fn pause(&self) {
        self.process.freeze();
    }

    pub fn resume(&self) {
        self.process.thaw();
    }

    /// Runs a command on the test's own connection.
    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, words: &[&str]) -> T {
        self.execute(redis::Cmd::new().arg(words))
    }

    /// [`query`](Self::query), for a reply of no interest.
    #[track_caller]
    pub fn run(&self, words: &[&str]) {
        self.query::<redis::Value>(words);
    }

    #[track_caller]
    fn execute<T: FromRedisValue>(&self, command: &redis::Cmd) -> T {
        let mut admin = self.admin.lock().unwrap();
        let connection = admin.get_or_insert_with(|| self.connect().expect("connect to Redis"));
        command.query(connection).expect("the server's reply")
    }

    fn connect(&self) -> RedisResult<Connection> {
        let connection = redis::Client::open(self.url())?.get_connection_with_timeout(PATIENCE)?;
        connection.set_read_timeout(Some(PATIENCE))?;
        Ok(connection)
    }

    /// A string key's value.
    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        self.query(&["GET", key])
    }

    pub fn exists(&self, key: &str) -> bool {
        self.query(&["EXISTS", key])
    }

    /// Milliseconds to expiry: -1 with no expiry, -2 with no key.
    pub fn pttl(&self, key: impl AsRef<[u8]>) -> i64 {
        self.execute(redis::cmd("PTTL").arg(key.as_ref()))
    }

    /// Every key, as bytes, since helper keys are not UTF-8.
    pub fn raw_keys(&self) -> Vec<Vec<u8>> {
        self.query(&["KEYS", "*"])
    }

    /// Every key, escaped for reading.
    pub fn keys(&self) -> Vec<String> {
        let keys = self.raw_keys();
        keys.iter().map(|k| k.escape_ascii().to_string()).collect()
    }

    /// The number of connections, apart from the test's own.
    pub fn connections(&self) -> usize {
        self.query::<String>(&["CLIENT", "LIST"]).lines().count() - 1
    }

    /// The number of channels that have a subscriber, sharded ones too.
    pub fn channels(&self) -> usize {
        let stats: String = self.query(&["INFO", "stats"]);
        sum_after(&stats, &["pubsub_channels:", "pubsubshard_channels:"])
    }

    /// The number of scripts run so far.
    pub fn script_calls(&self) -> usize {
        let stats: String = self.query(&["INFO", "commandstats"]);
        sum_after(&stats, &["cmdstat_eval:calls=", "cmdstat_evalsha:calls="])
    }
}

/// Adds up the numbers that follow these labels in an `INFO` reply.
fn sum_after(info: &str, labels: &[&str]) -> usize {
    info.lines()
        .filter_map(|line| labels.iter().find_map(|label| line.strip_prefix(label)))
        .filter_map(|rest| rest.split(',').next()?.parse::<usize>().ok())
        .sum()
}
