//! The `distlock` program. docs/operating.md describes it.

// Each module uses only those listed below it.
mod doctor;
mod inspect;
mod run;

mod arguments;
mod failure;
mod output;

use std::process::ExitCode;

use clap::Parser;
use distlock::Locker;

use crate::arguments::{Arguments, Order};
use crate::failure::{Failure, code};

fn main() -> ExitCode {
    let Arguments { url, order } = Arguments::parse();
    let outcome = match order {
        // Before any thread starts, since it sets the signal mask for all of them.
        Order::Watch => run::watchdog::watch(),
        Order::Lead => Ok(run::lead()),
        Order::Run(job) => (run::Catcher::start().map_err(Failure::from))
            .and_then(|catcher| obey(url, async |locker| run::run(locker, job, catcher).await)),
        Order::Status { key, json } => obey(url, async |it| inspect::status(it, &key, json).await),
        Order::List { prefix, json } => {
            obey(url, async |it| inspect::list(it, &prefix, json).await)
        }
        Order::Release { key, .. } => obey(url, async |it| inspect::release(it, &key).await),
        Order::Doctor => obey(url, doctor::report),
    };
    outcome.unwrap_or_else(|failure| {
        output::say(&failure.message);
        failure.code.into()
    })
}

fn obey(
    url: Option<String>,
    order: impl AsyncFnOnce(&Locker) -> Result<ExitCode, Failure>,
) -> Result<ExitCode, Failure> {
    let url = url.filter(|url| !url.trim().is_empty());
    let url = url.ok_or_else(|| Failure::new(code::CONFIG, "give --url, or set DISTLOCK_URL"))?;
    if url.trim().to_lowercase().starts_with("memory:") {
        let message = "memory:// is seen by no other process; for one host use file:///some/dir";
        return Err(Failure::new(code::CONFIG, message));
    }
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build()?.block_on(async {
        let locker = Locker::connect(url).await?;
        let outcome = order(&locker).await;
        locker.shutdown().await;
        outcome
    })
}
