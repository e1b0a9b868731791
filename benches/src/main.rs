//! Measures distlock beside other Redis locks, at scale, and in the build.

mod build_cost;
mod compare;
mod protocol;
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
    /// Holds many locks, queues many waiters, and looks for what a million keys leave behind
    Scale(scale::Options),
    /// Times `cargo check` on annotated functions, beside `tracing::instrument`
    BuildCost(build_cost::Options),
    /// Measures MariaDB, PostgreSQL and ZooKeeper beside Redis
    #[cfg(feature = "stores")]
    Stores,
    #[command(hide = true)]
    Worker,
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
        Some(Command::Stores) => stores::run(),
        Some(Command::Worker) => worker::serve(),
        Some(Command::ScaleCase { case, size }) => scale::run_case(case, size, &cli.server),
    }
}

fn in_repository(path: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent();
    root.expect("the package is in a workspace").join(path)
}
