//! `run`: a command, for as long as its lease lasts.

mod group;
pub mod watchdog;

mod beat;
mod catcher;
mod descendants;
mod launch;
mod report;
mod signals;
mod terminal;

use std::future::pending;
use std::io::IsTerminal;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use distlock::{Guard, Locker};
use nix::sys::signal::Signal;
use tokio::time::sleep;

pub use self::catcher::Catcher;
use self::group::{Group, Outcome};
use crate::arguments::Job;
use crate::failure::{Failure, code};
use crate::output;

pub async fn run(locker: &Locker, job: Job, mut catcher: Catcher) -> Result<ExitCode, Failure> {
    catcher.catch(&signals::ENDING)?;
    let request = locker.lock(&job.key).ttl(job.ttl).min_hold(job.min_hold);
    let request = match job.wait.0 {
        Some(wait) => request.wait(wait),
        None => request.wait_forever(),
    };
    let guard = tokio::select! {
        guard = request => guard?,
        Some(signal) = catcher.next() => return Ok(killed_by(signal as i32)),
        never = show_holders(locker, &job.key) => never,
    };

    // Before the watchdog starts, so that it and the command have the default action for each.
    catcher.catch(&signals::OTHERS)?;
    let mut group = Group::open().await?;
    catcher.catch(&signals::LAST)?;
    if guard.is_held() {
        group.start(job.command, &guard).await?;
        loop {
            tokio::select! {
                biased;
                () = guard.lost() => break,
                () = group.keep_informed(&guard) => break,
                Some(signal) = catcher.next() => group.signal(signal),
            }
        }
    }
    let was_killed = |status: ExitStatus| status.signal() == Some(Signal::SIGKILL as i32);
    let status = match group.disband(&guard).await? {
        Outcome::Ended(status) if guard.is_held() || !was_killed(status) => status,
        _ => return Err(stopped(guard).await),
    };
    if let Err(error) = guard.release().await {
        output::say(&format!("the command has ended, but {error}"));
    }
    Ok(exit_code(status))
}

/// All that the first process of the command's group does. It survives only if `HUP` is ignored.
pub fn lead() -> ExitCode {
    signals::raise_unblocked(Signal::SIGHUP);
    ExitCode::SUCCESS
}

async fn stopped(guard: Guard) -> Failure {
    let why = guard.release().await.err().map(|error| error.to_string());
    let why = why.unwrap_or_else(|| "the watchdog process has ended".to_owned());
    Failure::new(code::LOST, format!("{why}; the command was stopped"))
}

/// Tells a person at a terminal whom the wait is for, whenever that changes. It never ends.
async fn show_holders<T>(locker: &Locker, key: &str) -> T {
    let mut shown = None;
    while std::io::stderr().is_terminal() {
        sleep(Duration::from_millis(if shown.is_none() {
            200
        } else {
            1000
        }))
        .await;
        if let Ok(Some(status)) = locker.status(key).await
            && shown.as_ref() != Some(&status.holder)
        {
            output::say(&format!(
                "waiting for {key:?}, held by {}",
                output::holder(&status)
            ));
            shown = Some(status.holder);
        }
    }
    pending().await
}

fn exit_code(status: ExitStatus) -> ExitCode {
    match status.code() {
        Some(code) => ExitCode::from(code as u8),
        None => killed_by(status.signal().unwrap_or_default()),
    }
}

/// As a shell reports it.
fn killed_by(signal: i32) -> ExitCode {
    ExitCode::from(128_u8.saturating_add(signal as u8))
}
