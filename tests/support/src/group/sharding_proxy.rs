//! twemproxy and Envoy, which shard keys over independent Redis servers.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::{RedlockGroup, addresses, up};
use crate::port::ReservedPort;
use crate::process::{Process, read_log};
use crate::programs;
use crate::redis_server::RedisServer;
use crate::wait::{TEST_TIMEOUT, wait_for_servers};

/// A proxy and its shards, which are stopped on drop. The proxy sends a script call to the shard of its
/// first key, wherever its other keys belong.
pub struct ShardingProxy {
    process: Process,
    pub shards: Vec<RedisServer>,
    port: ReservedPort,
    _statistics: ReservedPort,
    _dir: TempDir,
}

/// Starts a [`ShardingProxy`].
pub struct Twemproxy;

impl Twemproxy {
    pub fn start(shards: usize) -> ShardingProxy {
        Self::start_with(RedlockGroup::start(shards).servers, "")
    }

    /// `setting` is one more line for the pool, such as `timeout: 100`.
    pub fn start_with(shards: Vec<RedisServer>, setting: &str) -> ShardingProxy {
        let proxy = Self::start_in_front_of(&addresses(&shards), setting);
        ShardingProxy { shards, ..proxy }
    }

    /// For shards that the caller runs.
    pub fn start_in_front_of(shards: &[SocketAddr], setting: &str) -> ShardingProxy {
        // The shards have names, so that a key's shard does not depend on their ports.
        let line = |(index, shard)| format!("    - {shard}:1 shard{index}\n");
        let servers = String::from_iter(shards.iter().enumerate().map(line));
        ShardingProxy::start(Vec::new(), |address, statistics, file| {
            let settings = format!(
                "locks:\n  listen: {address}\n  redis: true\n  hash: murmur\n  distribution: modula\n  \
                 {setting}\n  servers:\n{servers}"
            );
            let mut command = Command::new(programs::twemproxy());
            command.arg("--conf-file").arg(file);
            command.arg(format!("--stats-addr={}", statistics.ip()));
            command.arg(format!("--stats-port={}", statistics.port()));
            (command, settings)
        })
    }
}

/// Starts a [`ShardingProxy`]. Envoy speaks only one version of RESP to its clients.
pub enum Envoy {
    Resp2,
    Resp3,
}

impl Envoy {
    pub fn start(self, shards: usize) -> ShardingProxy {
        let shards = RedlockGroup::start(shards).servers;
        let socket = |at: SocketAddr| {
            let (ip, port) = (at.ip(), at.port());
            format!("{{socket_address: {{address: {ip}, port_value: {port}}}}}")
        };
        let endpoint =
            |it: &RedisServer| format!("{{endpoint: {{address: {}}}}}", socket(it.address()));
        let endpoints = Vec::from_iter(shards.iter().map(endpoint)).join(", ");
        let protocol = match self {
            Self::Resp2 => "",
            Self::Resp3 => "protocol_version: RESP3",
        };
        ShardingProxy::start(shards, |address, _, file| {
            let address = socket(address);
            let settings = format!(
                r#"
static_resources:
  listeners:
  - address: {address}
    filter_chains:
    - filters:
      - name: envoy.filters.network.redis_proxy
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.redis_proxy.v3.RedisProxy
          stat_prefix: locks
          settings: {{op_timeout: 60s}}
          prefix_routes: {{catch_all_route: {{cluster: shards}}}}
          {protocol}
  clusters:
  - name: shards
    lb_policy: RING_HASH
    load_assignment: {{cluster_name: shards, endpoints: [{{lb_endpoints: [{endpoints}]}}]}}
"#
            );
            let mut command = Command::new(programs::envoy());
            command.args([
                "--disable-hot-restart",
                "--concurrency",
                "1",
                "--config-path",
            ]);
            command.arg(file);
            (command, settings)
        })
    }
}

impl ShardingProxy {
    /// `configure` is given the proxy's address, one for its statistics and the path of its settings. It
    /// returns the command and the text of those settings.
    fn start(
        shards: Vec<RedisServer>,
        configure: impl FnOnce(SocketAddr, SocketAddr, &Path) -> (Command, String),
    ) -> Self {
        let (port, statistics) = (ReservedPort::for_server(), ReservedPort::for_server());
        let dir = tempfile::tempdir().expect("make the proxy's directory");
        let (file, log_path) = (dir.path().join("proxy.yaml"), dir.path().join("proxy.log"));
        let (mut command, settings) = configure(port.address(), statistics.address(), &file);
        fs::write(&file, settings).expect("write the settings");

        let log = File::create(&log_path).expect("create the proxy's log");
        let spawned = Process::spawn(command.stdin(Stdio::null()).stderr(log));
        let process = spawned.unwrap_or_else(|error| {
            let program = command.get_program();
            panic!("cannot run {program:?}: {error}. Run `scripts/test`, which installs it")
        });
        let mut this = Self {
            process,
            shards,
            port,
            _statistics: statistics,
            _dir: dir,
        };
        wait_for_servers("the proxy is ready", || {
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
