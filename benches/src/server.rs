//! The Redis server that the benchmarks run against, and its usage counters.

use std::net::SocketAddr;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use distlock_test_support::{Process, ReservedPort, eventually_blocking};
use redis::{Connection, FromRedisValue, InfoDict};

/// A server on a free loopback port, with no persistence. It is stopped on drop.
pub struct Server {
    admin: Connection,
    port: ReservedPort,
    _process: Process,
}

/// Totals since the server started.
pub struct Usage {
    /// The commands executed. A script counts once, and so does each command that it calls.
    pub commands: f64,
    /// The reads from client sockets. Each is one round trip, however many requests it carries.
    pub reads: f64,
    pub cpu_seconds: f64,
}

impl Server {
    pub fn start(binary: &Path) -> Result<Self> {
        let port = ReservedPort::for_server();
        let mut command = Command::new(binary);
        command
            .args(["--bind", "127.0.0.1", "--save", "", "--appendonly", "no"])
            .args(["--port", &port.address().port().to_string()])
            .stdout(Stdio::null());
        let mut process = Process::spawn(&mut command)
            .with_context(|| format!("cannot run {binary:?}; name a server with --server"))?;

        let client = redis::Client::open(format!("redis://{}", port.address()))?;
        let mut admin = None;
        eventually_blocking("the server listens", || {
            admin = client.get_connection().ok();
            admin.is_some() || process.exit_status().is_some()
        });
        let Some(admin) = admin else {
            bail!("{binary:?} exited at its start");
        };
        Ok(Self {
            admin,
            port,
            _process: process,
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
    }

    pub fn query<T: FromRedisValue>(&mut self, words: &[&str]) -> Result<T> {
        Ok(redis::Cmd::new().arg(words).query(&mut self.admin)?)
    }

    /// Reads one field of `INFO`.
    pub fn info<T: FromRedisValue>(&mut self, name: &str) -> Result<T> {
        field(&self.query(&["INFO"])?, name)
    }

    pub fn usage(&mut self) -> Result<Usage> {
        let info = self.query(&["INFO"])?;
        let number = |name| field::<f64>(&info, name);
        Ok(Usage {
            commands: number("total_commands_processed")?,
            reads: number("total_reads_processed")?,
            cpu_seconds: number("used_cpu_sys")? + number("used_cpu_user")?,
        })
    }

    /// Returns the usage since `before`, without the `INFO` request that reads it.
    pub fn usage_since(&mut self, before: &Usage) -> Result<Usage> {
        let now = self.usage()?;
        Ok(Usage {
            commands: now.commands - before.commands - 1.0,
            reads: now.reads - before.reads - 1.0,
            cpu_seconds: now.cpu_seconds - before.cpu_seconds,
        })
    }
}

fn field<T: FromRedisValue>(info: &InfoDict, name: &str) -> Result<T> {
    info.get(name)
        .with_context(|| format!("INFO has no {name}"))
}
