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
        order => tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(Failure::from)
            .and_then(|runtime| runtime.block_on(obey(url, order))),
    };
    outcome.unwrap_or_else(|failure| {
        output::say(&failure.message);
        failure.code.into()
    })
}

async fn obey(url: Option<String>, order: Order) -> Result<ExitCode, Failure> {
    let url = url.filter(|url| !url.trim().is_empty());
    let url = url.ok_or_else(|| Failure::new(code::CONFIG, "give --url, or set DISTLOCK_URL"))?;
    if url.trim().to_lowercase().starts_with("memory:") {
        let message = "memory:// is seen by no other process; for one host use file:///some/dir";
        return Err(Failure::new(code::CONFIG, message));
    }
    let locker = Locker::connect(url).await?;
    let outcome = match order {
        Order::Run(job) => run::run(&locker, job).await,
        Order::Status { key, json } => inspect::status(&locker, &key, json).await,
        Order::List { prefix, json } => inspect::list(&locker, &prefix, json).await,
        Order::Release { key, .. } => inspect::release(&locker, &key).await,
        Order::Doctor => doctor::report(&locker).await,
        Order::Watch => Ok(ExitCode::SUCCESS),
    };
    locker.shutdown().await;
    outcome
}
