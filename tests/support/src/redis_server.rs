//! A real `redis-server` for one test.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use redis::{Connection, FromRedisValue, RedisResult};

use crate::launch::{RedisServerBuilder, Role, ServerEnv};
use crate::process::Process;
use crate::wait::{LONG, wait_for_servers};

/// A server on a loopback port of its own, with no persistence. It is stopped on drop.
pub struct RedisServer {
    process: Process,
    admin: Mutex<Option<Connection>>,
    is_up: AtomicBool,
    pub(crate) options: RedisServerBuilder,
    env: ServerEnv,
}

impl RedisServer {
    /// Arguments for [`restart_loading`](Self::restart_loading). Each key takes at least 200 µs to
    /// load, and the server answers its clients meanwhile.
    pub const SLOW_LOADING: [&str; 4] = [
        "--key-load-delay",
        "200",
        "--loading-process-events-interval-bytes",
        "1024",
    ];

    pub fn start() -> Self {
        Self::builder().start()
    }

    /// Kvrocks, with its default settings. It lacks many of the commands that inspect a Redis.
    pub fn kvrocks() -> Self {
        Self::builder().kvrocks().start()
    }

    pub fn builder() -> RedisServerBuilder {
        RedisServerBuilder::default()
    }

    pub(crate) fn running(process: Process, options: RedisServerBuilder, env: ServerEnv) -> Self {
        Self {
            process,
            admin: Mutex::new(None),
            is_up: AtomicBool::new(true),
            options,
            env,
        }
    }

    /// The address for clients and for other servers. It speaks TLS if the server was built with
    /// it.
    pub fn address(&self) -> SocketAddr {
        self.env.address()
    }

    /// Its Unix socket, if it was built with one.
    pub fn socket(&self) -> PathBuf {
        self.env.socket()
    }

    pub fn url(&self) -> String {
        self.options.url("", &[self.address()], "")
    }

    /// Kills the server. Its port then refuses connections.
    pub fn stop(&mut self) {
        self.is_up.store(false, SeqCst);
        self.process.kill();
        *self.admin.get_mut().unwrap() = None;
    }

    /// Kills the server and starts it again on the same port, without its keys and scripts.
    pub fn restart(&mut self) {
        self.restart_with(&[]);
    }

    /// Like [`restart`](Self::restart), with more arguments for this one run.
    pub fn restart_with(&mut self, args: &[&str]) {
        self.stop();
        // Replication leaves a snapshot behind.
        let _ = fs::remove_file(self.env.dir().join("dump.rdb"));
        // Kvrocks keeps its data here.
        let _ = fs::remove_dir_all(self.env.dir().join("db"));
        self.set_process(self.options.clone().args(args).launch(&self.env));
    }

    /// Shuts it down, and starts it on the same port with all its keys and with more arguments for
    /// this one run. Returns once it serves.
    pub fn restart_with_data(&mut self, args: &[&str]) {
        self.restart_loading(args);
        self.wait_until_loaded();
    }

    /// Like [`restart_with_data`](Self::restart_with_data), but returns once loading has begun.
    pub fn restart_loading(&mut self, args: &[&str]) {
        // Kvrocks needs no snapshot, since it logs each write before it replies.
        if self.options.role != Role::Kvrocks {
            let reply = self.try_query::<()>(&["SHUTDOWN", "SAVE"]);
            let is_down = reply.as_ref().is_err_and(|error| error.is_io_error());
            assert!(is_down, "it did not shut down: {reply:?}");
        }
        self.stop();
        self.set_process(self.options.clone().args(args).launch_loading(&self.env));
    }

    pub fn is_loading(&self) -> bool {
        self.info("loading") == "1"
    }

    pub fn wait_until_loaded(&self) {
        wait_for_servers("the server has loaded its data", || !self.is_loading());
    }

    /// Writes the keys `filler:0` and so on, which give a restart something to load.
    pub fn fill(&self, count: usize) {
        let mut command = redis::cmd("MSET");
        for index in 0..count {
            command.arg(format!("filler:{index}")).arg("filler");
        }
        self.execute::<()>(&command);
    }

    /// Steps its clock to this many seconds ahead of the host's, or behind it if negative.
    pub fn set_clock_offset(&self, seconds: f64) {
        assert!(self.options.has_own_clock, "build it with `own_clock`");
        self.env.set_clock_offset(seconds);
    }

    fn set_process(&mut self, launched: Result<Process, String>) {
        self.process = launched.unwrap_or_else(|log| panic!("no restart:\n{log}"));
        self.is_up.store(true, SeqCst);
    }

    /// Freezes the server: connections stay open, and nothing is answered.
    pub fn pause(&self) {
        self.is_up.store(false, SeqCst);
        self.process.freeze();
    }

    pub fn resume(&self) {
        self.process.thaw();
        self.is_up.store(true, SeqCst);
    }

    /// Whether the server is neither stopped nor paused.
    pub fn is_up(&self) -> bool {
        self.is_up.load(SeqCst)
    }

    /// Runs a command on the test's own connection.
    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, words: &[&str]) -> T {
        self.execute(redis::Cmd::new().arg(words))
    }

    /// Like [`query`](Self::query), but discards the reply.
    #[track_caller]
    pub fn run(&self, words: &[&str]) {
        self.query::<redis::Value>(words);
    }

    /// Like [`query`](Self::query), but returns an error instead of panicking.
    pub fn try_query<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        self.try_execute(redis::Cmd::new().arg(words))
    }

    /// Runs a command. If the server is loading, as a replica is whenever it copies its primary,
    /// this waits for the loading to end.
    #[track_caller]
    pub fn execute<T: FromRedisValue>(&self, command: &redis::Cmd) -> T {
        loop {
            match self.try_execute(command) {
                Err(error) if error.code() == Some("LOADING") => self.wait_until_loaded(),
                reply => return reply.expect("the server's reply"),
            }
        }
    }

    fn try_execute<T: FromRedisValue>(&self, command: &redis::Cmd) -> RedisResult<T> {
        let mut admin = self.admin.lock().unwrap();
        // A change of role or an idle timeout may have closed the connection, so reconnect once.
        if let Some(connection) = &mut *admin {
            match command.query(connection) {
                Err(error) if error.is_io_error() => *admin = None,
                reply => return reply,
            }
        }
        command.query(admin.insert(self.connect()?))
    }

    /// A connection beside the test's own, for a pipeline or for a command that blocks.
    pub fn new_connection(&self) -> Connection {
        self.connect().expect("connect to the server")
    }

    fn connect(&self) -> RedisResult<Connection> {
        let url = format!(
            "redis://{}{}",
            self.options.login(),
            self.env.plain_address()
        );
        let connection = redis::Client::open(url)?.get_connection_with_timeout(LONG)?;
        connection.set_read_timeout(Some(LONG))?;
        Ok(connection)
    }

    /// One field of `INFO`, or an empty string if the server has no such field.
    pub fn info(&self, field: &str) -> String {
        let info: redis::InfoDict = self.query(&["INFO"]);
        info.get(field).unwrap_or_default()
    }

    pub fn major_version(&self) -> u32 {
        let version = self.info("redis_version");
        let major = version.split('.').next().and_then(|n| n.parse().ok());
        major.expect("a version number")
    }

    pub fn is_primary(&self) -> bool {
        self.info("role") == "master"
    }

    /// How often a command has run, including inside scripts. `command` must be in lower case.
    pub fn calls(&self, command: &str) -> usize {
        let stats: String = self.query(&["INFO", "commandstats"]);
        sum_after(&stats, &[&format!("cmdstat_{command}:calls=")])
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

    /// Every key, as bytes, since auxiliary keys are not UTF-8.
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

    /// The number of channels that have a subscriber, including sharded channels.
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
