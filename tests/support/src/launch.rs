//! How a `redis-server` is configured and started.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::certificates::Certificates;
use crate::port::ReservedPort;
use crate::process::{Process, read_log};
use crate::programs;
use crate::redis_server::RedisServer;
use crate::wait::wait_for_process;

const START_ATTEMPTS: usize = 5;
pub(crate) const SENTINEL_FILE: &str = "sentinel.conf";
const READY: &str = "Ready to accept connections";

/// Adds `name=value` to a URL's options.
pub fn with_option(url: &str, option: &str) -> String {
    let separator = if url.contains('?') { '&' } else { '?' };
    format!("{url}{separator}{option}")
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Role {
    #[default]
    Server,
    ClusterNode,
    Sentinel,
    Kvrocks,
}

/// How to start a [`RedisServer`].
#[derive(Clone, Default)]
pub struct RedisServerBuilder {
    args: Vec<String>,
    has_socket: bool,
    pub(crate) has_own_clock: bool,
    pub(crate) password: Option<String>,
    pub(crate) tls: Option<Certificates>,
    pub(crate) role: Role,
}

/// A server's ports and directory, which stay the same when it restarts.
pub(crate) struct ServerEnv {
    port: ReservedPort,
    /// The port of the test's own connection, if `port` speaks TLS.
    plain_port: Option<ReservedPort>,
    _bus: Option<ReservedPort>,
    dir: TempDir,
}

impl ServerEnv {
    pub(crate) fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub(crate) fn plain_address(&self) -> SocketAddr {
        self.plain_port.as_ref().unwrap_or(&self.port).address()
    }

    pub(crate) fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub(crate) fn socket(&self) -> PathBuf {
        self.dir().join("redis.sock")
    }

    fn clock(&self) -> PathBuf {
        self.dir().join("clock")
    }

    /// Replaces the file by a rename, since libfaketime may read it at any moment.
    pub(crate) fn set_clock_offset(&self, seconds: f64) {
        let draft = self.dir().join("clock.new");
        fs::write(&draft, format!("{seconds:+.3}\n")).expect("write the clock's offset");
        fs::rename(draft, self.clock()).expect("set the clock's offset");
    }
}

impl RedisServerBuilder {
    /// Adds arguments to the server's command line.
    pub fn args(mut self, args: &[&str]) -> Self {
        self.args.extend(args.iter().map(|&arg| arg.to_owned()));
        self
    }

    /// Sets the default user's password, which must need no escaping in a URL.
    pub fn password(mut self, password: &str) -> Self {
        self.password = Some(password.to_owned());
        self.args(&["--requirepass", password, "--masterauth", password])
    }

    /// Renames a command away, so that the server does not know it.
    pub fn without(self, command: &str) -> Self {
        self.args(&["--rename-command", command, ""])
    }

    /// Also listens on a Unix socket.
    pub fn socket(mut self) -> Self {
        self.has_socket = true;
        self
    }

    /// Runs under libfaketime, for [`RedisServer::set_clock_offset`].
    pub fn own_clock(mut self) -> Self {
        self.has_own_clock = true;
        self
    }

    /// Runs Kvrocks in place of Redis, with its default settings.
    pub fn kvrocks(mut self) -> Self {
        self.role = Role::Kvrocks;
        self
    }

    /// Speaks TLS to clients and to other servers, and asks each for a certificate.
    pub fn tls(mut self, certificates: &Certificates) -> Self {
        self.tls = Some(certificates.clone());
        self.args(&["--tls-ca-cert-file", &certificates.ca()])
            .args(&["--tls-cert-file", &certificates.cert("server")])
            .args(&["--tls-key-file", &certificates.key("server")])
            .args(&["--tls-replication", "yes", "--tls-cluster", "yes"])
    }

    pub fn start(self) -> RedisServer {
        self.start_after(|_| {})
    }

    /// Starts a server whose directory already contains this file.
    pub(crate) fn start_with_file(self, name: &str, text: &str) -> RedisServer {
        self.start_after(|dir| fs::write(dir.join(name), text).expect("write the server's file"))
    }

    fn start_after(self, prepare_directory: impl Fn(&Path)) -> RedisServer {
        let mut log = String::new();
        // Outside Linux another program may take the port first, so try a few ports.
        for _ in 0..START_ATTEMPTS {
            let env = self.env();
            prepare_directory(env.dir());
            match self.start_at(env) {
                Ok(server) => return server,
                Err(output) => log = output,
            }
        }
        panic!("redis-server did not start:\n{log}");
    }

    pub(crate) fn start_at(&self, env: ServerEnv) -> Result<RedisServer, String> {
        let process = self.launch(&env)?;
        Ok(RedisServer::running(process, self.clone(), env))
    }

    pub(crate) fn env(&self) -> ServerEnv {
        let (port, bus) = if self.role == Role::ClusterNode {
            let (port, bus) = ReservedPort::for_cluster_node();
            (port, Some(bus))
        } else {
            (ReservedPort::for_server(), None)
        };
        ServerEnv {
            port,
            plain_port: self.tls.as_ref().map(|_| ReservedPort::for_server()),
            _bus: bus,
            dir: tempfile::tempdir().expect("make the server's directory"),
        }
    }

    pub(crate) fn login(&self) -> String {
        let password = self.password.as_ref();
        password.map_or_else(String::new, |password| format!(":{password}@"))
    }

    /// The URL of servers that this builder has started. `scheme_suffix` names the deployment, such
    /// as `+cluster`, and is empty for a single server.
    pub(crate) fn url(&self, scheme_suffix: &str, hosts: &[SocketAddr], path: &str) -> String {
        let hosts = Vec::from_iter(hosts.iter().map(SocketAddr::to_string)).join(",");
        let rest = format!("{}{hosts}{path}", self.login());
        match &self.tls {
            Some(tls) => format!("rediss{scheme_suffix}://{rest}?{}", tls.url_options()),
            None if scheme_suffix == "+redlock" => format!("redlock://{rest}"),
            None => format!("redis{scheme_suffix}://{rest}"),
        }
    }

    /// The program to run, and the environment variable that overrides it.
    fn program(&self) -> (PathBuf, &'static str) {
        if self.role == Role::Kvrocks {
            (programs::kvrocks(), programs::KVROCKS_VARIABLE)
        } else if self.has_own_clock {
            (
                programs::redis_for_faketime(),
                programs::FAKETIME_REDIS_VARIABLE,
            )
        } else {
            (programs::redis(), programs::REDIS_VARIABLE)
        }
    }

    fn command(&self, env: &ServerEnv) -> Command {
        let mut command = Command::new(self.program().0);
        if self.has_own_clock {
            if !env.clock().exists() {
                env.set_clock_offset(0.0);
            }
            command
                .env("LD_PRELOAD", programs::faketime_library())
                .env("FAKETIME_TIMESTAMP_FILE", env.clock())
                .env("FAKETIME_NO_CACHE", "1")
                .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        }
        if self.role == Role::Sentinel {
            command.arg(env.dir().join(SENTINEL_FILE)).arg("--sentinel");
        } else if self.role == Role::Kvrocks {
            command.args(["--log-dir", "stdout"]);
        } else {
            command.args(["--save", "", "--appendonly", "no"]);
            // Diskless replication would delay each full synchronization by seconds.
            command.args(["--repl-diskless-sync", "no"]);
        }
        command
            .args(["--bind", &env.address().ip().to_string()])
            .args(["--port", &env.plain_address().port().to_string()])
            .arg("--dir")
            .arg(env.dir());
        if self.tls.is_some() {
            command.args(["--tls-port", &env.address().port().to_string()]);
        }
        if self.has_socket {
            command.arg("--unixsocket").arg(env.socket());
        }
        if self.role == Role::ClusterNode {
            command.args(["--cluster-enabled", "yes"]);
        }
        command.args(&self.args);
        command
    }

    /// Returns the server once it is ready, or its log if it exits.
    pub(crate) fn launch(&self, env: &ServerEnv) -> Result<Process, String> {
        let ready = match self.role {
            Role::Sentinel => "+monitor",
            _ => READY,
        };
        self.launch_until(env, &[ready])
    }

    /// Like [`launch`](Self::launch), but returns as soon as the server begins to load its data.
    pub(crate) fn launch_loading(&self, env: &ServerEnv) -> Result<Process, String> {
        self.launch_until(env, &["Loading RDB", READY])
    }

    fn launch_until(&self, env: &ServerEnv, lines: &[&str]) -> Result<Process, String> {
        let log_path = env.dir().join("server.log");
        let log = File::create(&log_path).expect("create the server's log");
        let mut command = self.command(env);
        command
            .stdin(Stdio::null())
            .stderr(log.try_clone().expect("clone the log"))
            .stdout(log);
        let mut process = Process::spawn(&mut command).unwrap_or_else(|error| {
            panic!(
                "cannot run {:?}: {error}. These tests need a real server: run `scripts/test`, \
                 which installs it, or set {} to the server's path",
                command.get_program(),
                self.program().1
            )
        });

        // Read the log rather than try the port, since a reply there could be from another process.
        wait_for_process("redis-server is ready", || {
            let log = read_log(&log_path);
            lines.iter().any(|line| log.contains(line)) || process.exit_status().is_some()
        });
        match process.exit_status() {
            None => Ok(process),
            Some(_) => Err(read_log(&log_path)),
        }
    }
}
