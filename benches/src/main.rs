//! distlock's benchmarks: comparisons with other locks, its behaviour at scale, and its cost
//! to the build. Each prints Markdown for docs/performance.md, and reports progress on stderr.

mod build_cost;
mod compare;
mod protocol;
mod proxy;
mod scale;
mod server;
mod stats;
#[cfg(feature = "stores")]
mod stores;
mod table;
mod worker;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Parser, Subcommand};

/// With no subcommand, compares distlock with its peers.
#[derive(Parser)]
struct Cli {
    /// The Redis or Valkey server to start
    #[arg(long, global = true, default_value = "redis-server")]
    server: PathBuf,
    #[command(flatten)]
    compare: compare::Options,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Measures many held locks, many waiters and many callers that do not conflict, and checks that a
    /// million keys leave nothing behind
    Scale(scale::Options),
    /// Times `cargo check` on annotated functions, beside `tracing::instrument`
    BuildCost(build_cost::Options),
    /// Measures the other stores beside Redis
    #[cfg(feature = "stores")]
    Stores(stores::Options),
    /// Compares the lease table with ShedLock, and the etcd store with etcd's own lock
    #[cfg(feature = "stores")]
    StorePeers(compare::store_peers::Options),
    /// Runs one worker process of the comparison
    #[command(hide = true)]
    Worker,
    /// Runs one case of `scale` in this process
    #[command(hide = true)]
    ScaleCase { case: scale::Case, size: usize },
}

fn main() -> Result<()> {
    let cli = Cli::parse();
    if cfg!(debug_assertions) {
        eprintln!("This is a debug build: its figures mean nothing. Use --release.");
    }
    match cli.command {
        None => compare::run(&cli.compare, &cli.server),
        Some(Command::Scale(options)) => scale::run(&options, &cli.server),
        Some(Command::BuildCost(options)) => build_cost::run(&options),
        #[cfg(feature = "stores")]
        Some(Command::Stores(options)) => stores::run(&options),
        #[cfg(feature = "stores")]
        Some(Command::StorePeers(options)) => compare::store_peers::run(&options),
        Some(Command::Worker) => worker::serve(),
        Some(Command::ScaleCase { case, size }) => scale::run_case(case, size, &cli.server),
    }
}

/// Resolves a path that is relative to the root of the repository.
fn in_repository(path: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent();
    root.expect("the package is in a workspace").join(path)
}
