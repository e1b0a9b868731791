//! The server processes: this same program, started again with `SERVE_FLAG`.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};
use std::{env, io, thread};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpListener;
use tokio::process::{Child, Command};

use crate::ledger::Ledger;
use crate::shop;

const SERVE_FLAG: &str = "--serve";

/// A running server process, killed on drop.
pub struct Server {
    pub address: SocketAddr,
    _process: Child,
}

impl Server {
    pub async fn start_many(count: usize, records: &Path, lock_url: &str) -> Result<Vec<Self>> {
        try_join_all((0..count).map(|_| Self::start(records, lock_url))).await
    }

    async fn start(records: &Path, lock_url: &str) -> Result<Self> {
        let mut process = Command::new(env::current_exe()?)
            .arg(SERVE_FLAG)
            .arg(records)
            .env("DISTLOCK_URL", lock_url)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .context("cannot start a server process")?;
        let stdout = process.stdout.take().expect("stdout is piped");
        let line = BufReader::new(stdout).lines().next_line().await?;
        let address = line
            .context("a server exited before it listened")?
            .parse()?;
        Ok(Self {
            address,
            _process: process,
        })
    }
}

/// The directory of records, if this process was started as a server.
pub fn assigned_records() -> Option<PathBuf> {
    let mut args = env::args_os().skip(1);
    if args.next()? != SERVE_FLAG {
        return None;
    }
    args.next().map(PathBuf::from)
}

/// Runs the shop on a free port, and prints the address for the parent.
pub async fn serve(ledger: Ledger) -> Result<()> {
    exit_with_parent();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    println!("{}", listener.local_addr()?);
    Ok(axum::serve(listener, shop::router(ledger)).await?)
}

/// A killed parent runs no destructors, but its end of our stdin closes however it dies.
fn exit_with_parent() {
    thread::spawn(|| {
        let closed = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(closed.is_err().into());
    });
}
