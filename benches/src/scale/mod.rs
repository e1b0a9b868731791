//! Measures distlock with very many locks, waiters and keys. Each case runs in a new process with a
//! new server, so that it starts with unused memory, and prints its own row.

mod churn;
mod held;
mod long_queue;
mod permits;
mod process;
mod together;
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
        default_value = "held,guards,waiters,queue,together,permits,churn"
    )]
    cases: Vec<Case>,
    /// The sizes to run each case at, separated by commas [default: those of each case]
    #[arg(long, value_delimiter = ',', value_parser = count())]
    sizes: Vec<usize>,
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
    /// Many `Locker`s that wait for one key
    Queue,
    /// Many readers, permits or keys of one request, with 5 ms added to each round trip
    Together,
    /// Many permits on `redlock://`
    Permits,
    /// Many distinct keys, each locked once
    Churn,
}

pub fn run(options: &Options, server: &Path) -> Result<()> {
    println!("\n## Scale");
    let mut all_passed = true;
    for case in &options.cases {
        const HELD: &[usize] = &[10_000, 100_000, 1_000_000];
        let (title, columns, sizes): (_, _, &[usize]) = match case {
            Case::Held => (held::TITLE, held::COLUMNS, HELD),
            Case::Guards => (held::GUARDS_TITLE, held::COLUMNS, HELD),
            Case::Waiters => (waiters::TITLE, waiters::COLUMNS, &[10_000, 100_000]),
            Case::Queue => (long_queue::TITLE, long_queue::COLUMNS, &[800, 8_000]),
            Case::Together => (together::TITLE, together::COLUMNS, &[500]),
            Case::Permits => (permits::TITLE, permits::COLUMNS, &[1_000, 10_000]),
            Case::Churn => (churn::TITLE, churn::COLUMNS, &[1_000_000]),
        };
        let sizes = match &options.sizes[..] {
            [] => sizes,
            chosen => chosen,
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
pub async fn run_case(case: Case, size: usize, binary: &Path) -> Result<()> {
    let mut server = Server::start(binary)?;
    let mut builder = Locker::builder(server.url());
    if matches!(case, Case::Held | Case::Guards) {
        builder = builder.ttl(held::ttl(size));
    }
    distlock::set_global(builder.connect().await?)?;
    match case {
        Case::Held => held::run(size, &mut server).await?,
        Case::Guards => held::run_guards(size, &mut server).await?,
        Case::Waiters => waiters::run(size, &mut server).await?,
        Case::Queue => long_queue::run(size, &mut server).await?,
        Case::Together => together::run(size, &server).await?,
        Case::Permits => permits::run(size, &mut server, binary).await?,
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
