//! twemproxy, a proxy that shards keys over independent Redis servers.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::{RedlockGroup, up};
use crate::port::ReservedPort;
use crate::process::{Process, read_log};
use crate::programs;
use crate::redis_server::RedisServer;
use crate::wait::{TEST_TIMEOUT, wait_for_servers};

/// A twemproxy and its shards, which are stopped on drop. The proxy sends a script call to the
/// shard of its first key, wherever its other keys belong.
pub struct Twemproxy {
    process: Process,
    pub shards: Vec<RedisServer>,
    port: ReservedPort,
    _statistics: ReservedPort,
    _dir: TempDir,
}

impl Twemproxy {
    pub fn start(shards: usize) -> Self {
        let shards = RedlockGroup::start(shards).servers;
        let (port, statistics) = (ReservedPort::for_server(), ReservedPort::for_server());
        let dir = tempfile::tempdir().expect("make the proxy's directory");
        let (settings, log_path) = (dir.path().join("proxy.yml"), dir.path().join("proxy.log"));
        fs::write(&settings, configuration(port.address(), &shards)).expect("write the settings");

        let mut command = Command::new(programs::twemproxy());
        command
            .arg("--conf-file")
            .arg(settings)
            .arg(format!("--stats-addr={}", statistics.address().ip()))
            .arg(format!("--stats-port={}", statistics.address().port()))
            .stdin(Stdio::null())
            .stderr(File::create(&log_path).expect("create the proxy's log"));
        let process = Process::spawn(&mut command).unwrap_or_else(|error| {
            panic!(
                "cannot run nutcracker: {error}. This test needs twemproxy: run `scripts/test`, \
                 which installs it"
            )
        });
        let mut this = Self {
            process,
            shards,
            port,
            _statistics: statistics,
            _dir: dir,
        };
        wait_for_servers("twemproxy is ready", || {
            let log = || read_log(&log_path);
            assert_eq!(this.process.exit_status(), None, "{}", log());
            std::net::TcpStream::connect_timeout(&this.address(), TEST_TIMEOUT).is_ok()
        });
        this
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
    }

    /// The keys of all shards together.
    pub fn keys(&self) -> Vec<String> {
        up(&self.shards).flat_map(RedisServer::keys).collect()
    }
}

/// The shards have names, so that a key's shard does not depend on their ports.
fn configuration(address: SocketAddr, shards: &[RedisServer]) -> String {
    let mut text = format!(
        "locks:\n  listen: {address}\n  redis: true\n  hash: murmur\n  distribution: modula\n  \
         servers:\n"
    );
    for (index, shard) in shards.iter().enumerate() {
        text += &format!("    - {}:1 shard{index}\n", shard.address());
    }
    text
}
