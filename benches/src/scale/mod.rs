//! Measures distlock with very many locks, waiters and keys. Each case runs in a new process with a
//! new server, so that it starts with unused memory, and prints its own row.

mod churn;
mod held;
mod process;
mod waiters;

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum};
use distlock::Locker;

use crate::server::Server;
use crate::table;

#[derive(Args)]
pub struct Options {
    /// The cases to run, separated by commas
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "held,guards,waiters,churn"
    )]
    cases: Vec<Case>,
    /// How many locks are held, and how many tasks wait
    #[arg(long, value_delimiter = ',', default_value = "10000,100000", value_parser = count())]
    sizes: Vec<usize>,
    /// How many distinct keys the case `churn` locks
    #[arg(long, default_value_t = 1_000_000, value_parser = count())]
    keys: usize,
}

fn count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..)
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Case {
    /// Many locks, each held by its own task
    Held,
    /// Many locks, held as a list of guards
    Guards,
    /// Many tasks that wait for one key
    Waiters,
    /// Many distinct keys, each locked once
    Churn,
}

pub fn run(options: &Options, server: &Path) -> Result<()> {
    println!("\n## Scale");
    let mut all_passed = true;
    for case in &options.cases {
        let (title, columns, sizes) = match case {
            Case::Held => (held::TITLE, held::COLUMNS, &options.sizes[..]),
            Case::Guards => (held::GUARDS_TITLE, held::COLUMNS, &options.sizes[..]),
            Case::Waiters => (waiters::TITLE, waiters::COLUMNS, &options.sizes[..]),
            Case::Churn => (churn::TITLE, churn::COLUMNS, &[options.keys][..]),
        };
        table::begin(title, columns);
        for size in sizes {
            let mut command = Command::new(std::env::current_exe()?);
            command.args([
                "scale-case",
                &format!("{case:?}").to_lowercase(),
                &size.to_string(),
            ]);
            all_passed &= command.arg("--server").arg(server).status()?.success();
        }
    }
    ensure!(all_passed, "a case failed");
    Ok(())
}

#[tokio::main]
pub async fn run_case(case: Case, size: usize, server: &Path) -> Result<()> {
    let mut server = Server::start(server)?;
    distlock::set_global(Locker::connect(server.url()).await?)?;
    match case {
        Case::Held => held::run(size, &mut server).await?,
        Case::Guards => held::run_guards(size, &mut server).await?,
        Case::Waiters => waiters::run(size, &mut server).await?,
        Case::Churn => churn::run(size, &mut server).await?,
    }
    let left = keys_left(&mut server).await?;
    ensure!(left == 0, "{left} keys were left in Redis");
    Ok(())
}

/// Returns the number of keys in Redis, after waiting for releases that run in the background. The
/// wait is shorter than any case's `ttl`, so that a leaked key cannot expire unnoticed.
async fn keys_left(server: &mut Server) -> Result<usize> {
    let began = Instant::now();
    loop {
        let keys = server.query(&["DBSIZE"])?;
        if keys == 0 || began.elapsed() > Duration::from_millis(1500) {
            return Ok(keys);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
