//! One etcd server, with its default timing and durability.

use std::net::SocketAddr;
use std::process::{Command, Stdio};

use super::{ServerEnv, ServerKind, Space, missing};
use crate::programs;

pub(super) struct Etcd;

/// A file in the server's directory with more arguments for it, one a line.
const OPTIONS_FILE: &str = "options";

/// The command that runs a member. It serves clients on the port of `env`.
pub(super) fn command(env: &ServerEnv) -> Command {
    let mut command = Command::new(programs::etcd());
    let url = client_url(env);
    command.arg("--data-dir").arg(env.path("data"));
    command.args(["--listen-client-urls", &url]);
    command.args(["--advertise-client-urls", &url]);
    command.args(["--logger", "zap", "--log-level", "warn"]);
    // These two concern only logins. They make a login cheap, and let a test wait out a token.
    command.args(["--bcrypt-cost", "4", "--auth-token-ttl", "2"]);
    if let Some(tls) = &env.tls {
        command.args(["--client-cert-auth", "--trusted-ca-file", &tls.ca()]);
        command.args(["--cert-file", &tls.cert("server")]);
        command.args(["--key-file", &tls.key("server")]);
    }
    command
}

fn client_url(env: &ServerEnv) -> String {
    let scheme = if env.tls.is_some() { "https" } else { "http" };
    format!("{scheme}://{}", env.port.address())
}

/// `etcdctl`, with the options that lead it to the server.
pub(super) fn etcdctl(env: &ServerEnv) -> Command {
    let mut command = Command::new("etcdctl");
    command.args(["--endpoints", &client_url(env)]);
    if let Some(tls) = &env.tls {
        command.args(["--cacert", &tls.ca(), "--insecure-skip-tls-verify"]);
        command.args(["--cert", &tls.cert("client"), "--key", &tls.key("client")]);
    }
    command
}

/// Runs `etcdctl`, and returns its output, or its error message if it fails.
pub(super) fn ask(env: &ServerEnv, arguments: &[&str]) -> Result<String, String> {
    let output = etcdctl(env).args(arguments).stdin(Stdio::null()).output();
    let output = output.unwrap_or_else(|error| missing("etcdctl", error));
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        false => Err(String::from_utf8_lossy(&output.stderr).into_owned()),
    }
}

pub(super) fn keys_under(env: &ServerEnv, prefix: &str) -> Vec<String> {
    let arguments = ["get", "--prefix", "--keys-only", "-w", "fields", prefix];
    let fields = ask(env, &arguments).expect("list the keys");
    let keys = fields
        .lines()
        .filter_map(|it| it.strip_prefix("\"Key\" : "));
    keys.map(|key| key.trim_matches('"').to_owned()).collect()
}

/// Whether the server accepts connections. `etcdctl` would wait for a second before it tried again.
pub(super) fn is_listening(address: SocketAddr) -> bool {
    std::net::TcpStream::connect(address).is_ok()
}

impl ServerKind for Etcd {
    fn prepare(&self, _env: &ServerEnv) {}

    fn command(&self, env: &ServerEnv) -> Command {
        let mut command = command(env);
        // A server that runs alone has no peer, so any port will do.
        command.args(["--listen-peer-urls", "http://127.0.0.1:0"]);
        let options = std::fs::read_to_string(env.path(OPTIONS_FILE)).unwrap_or_default();
        command.args(options.lines());
        command
    }

    /// Only checks that the server is ready, since a space is just a prefix.
    fn create_space(&self, env: &ServerEnv, _name: &str) -> Result<(), String> {
        if !is_listening(env.port.address()) {
            return Err("it does not listen".to_owned());
        }
        match ask(env, &["get", "ready"]) {
            // A server that asks for a login is ready too.
            Err(error) if !error.contains("user name is empty") => Err(error),
            _ => Ok(()),
        }
    }

    fn url(&self, hosts: &str, space: &str) -> String {
        format!("etcd://{hosts}?prefix={space}:")
    }

    fn locks(&self, env: &ServerEnv, space: &str) -> Vec<String> {
        keys_under(env, &format!("{space}:"))
    }
}

impl Space {
    /// Restarts this space's etcd server with more arguments.
    pub fn restart_etcd_with(&self, arguments: &[&str]) {
        let file = self.server.env.path(OPTIONS_FILE);
        std::fs::write(file, arguments.join("\n")).expect("write the server's options");
        self.restart();
    }

    /// `etcdctl`, with the options that lead it to this space's etcd server.
    pub fn etcdctl_command(&self) -> Command {
        etcdctl(&self.server.env)
    }

    /// Runs `etcdctl` on this space's etcd server, and returns its output.
    pub fn etcdctl(&self, arguments: &[&str]) -> String {
        ask(&self.server.env, arguments).unwrap_or_else(|error| panic!("{arguments:?}: {error}"))
    }
}
