//! The `distlock` program. docs/operating.md describes it for its users.
//!
//! `run`, `inspect` and `doctor` implement the subcommands, and do not use each other. They share
//! `arguments`, `failure` and `output`.

mod arguments;
mod doctor;
mod failure;
mod inspect;
mod output;
mod run;

use std::process::ExitCode;

use clap::Parser;
use distlock::Locker;

use crate::arguments::{Arguments, Command};
use crate::failure::{Failure, code};

fn main() -> ExitCode {
    dispatch(Arguments::parse()).unwrap_or_else(|failure| {
        output::eprint(&failure.message);
        failure.code.into()
    })
}

/// Runs the subcommand. No other thread may have started yet: `run` and its watchdog block signals,
/// and only the threads that start afterwards inherit that signal mask.
fn dispatch(Arguments { url, command }: Arguments) -> Result<ExitCode, Failure> {
    match command {
        Command::Run(arguments) => {
            let receiver = run::SignalReceiver::start()?;
            with_locker(url, async |it| run::run(it, arguments, receiver).await)
        }
        Command::Status { key, json } => {
            with_locker(url, async |it| inspect::status(it, &key, json).await)
        }
        Command::List { prefix, json } => {
            with_locker(url, async |it| inspect::list(it, &prefix, json).await)
        }
        Command::Release { key, .. } => {
            with_locker(url, async |it| inspect::force_release(it, &key).await)
        }
        Command::Doctor => {
            let url = check_url(url)?;
            block_on(async {
                match Locker::connect(&url).await {
                    Ok(locker) => shut_down_after(locker, doctor::report).await,
                    Err(refusal) => doctor::report_refusal(&url, refusal).await,
                }
            })
        }
        Command::Watchdog => run::watchdog_main(),
        Command::GroupLeader => Ok(run::group_leader_main()),
    }
}

/// Connects to the store and runs `subcommand`.
fn with_locker(
    url: Option<String>,
    subcommand: impl AsyncFnOnce(&Locker) -> Result<ExitCode, Failure>,
) -> Result<ExitCode, Failure> {
    let url = check_url(url)?;
    block_on(async { shut_down_after(Locker::connect(url).await?, subcommand).await })
}

fn check_url(url: Option<String>) -> Result<String, Failure> {
    let url = url.filter(|url| !url.trim().is_empty());
    let url = url.ok_or_else(|| Failure::new(code::CONFIG, "give --url, or set DISTLOCK_URL"))?;
    if url.trim().to_lowercase().starts_with("memory:") {
        let message = "memory:// is seen by no other process; for one host use file:///some/dir";
        return Err(Failure::new(code::CONFIG, message));
    }
    Ok(url)
}

fn block_on(work: impl Future<Output = Result<ExitCode, Failure>>) -> Result<ExitCode, Failure> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build()?.block_on(work)
}

/// The shutdown gives releases that are still in flight time to reach the store before the process exits.
async fn shut_down_after(
    locker: Locker,
    subcommand: impl AsyncFnOnce(&Locker) -> Result<ExitCode, Failure>,
) -> Result<ExitCode, Failure> {
    let outcome = subcommand(&locker).await;
    locker.shutdown().await;
    outcome
}
