//! `distlock run`: runs a command while a lock is held, and kills it if the lease is lost.
//!
//! # Terms
//!
//! - The *command* is the program that the user named, and its one process.
//! - The *job* is the command together with all of its descendants.
//! - A *stop signal* asks the job to terminate, as `TERM` does. `signals.rs` lists them.
//!
//! # The processes
//!
//! ```text
//! distlock run        renews the lock and forwards signals          (job_handle.rs)
//!  └─ watchdog        knows the lease's deadline, and kills the job (watchdog.rs)
//!      └─ command     starts in the watchdog's process group
//!          └─ ...     may move to other groups and sessions         (descendants.rs)
//! ```
//!
//! The watchdog exists because `distlock run` may be killed or frozen. Its lease then expires and
//! another host gets the lock, so some other process has to stop the job.
//!
//! # Algorithm
//!
//! 1. `distlock run` acquires the lock, starts the watchdog and waits until it is ready.
//! 2. It writes a `CommandSpec` to the watchdog's standard input, and from then on `Heartbeat`s,
//!    which carry the lease's deadline. The watchdog writes `Report`s to its standard output.
//! 3. The watchdog starts the command, and exits when the job is over. It kills the job first if
//!    the last deadline passes, or if its input closes.
//! 4. `distlock run` closes that input when the lease is lost, and the kernel closes it when
//!    `distlock run` dies. If the watchdog dies, `distlock run` kills the job itself.
//! 5. Once the watchdog is gone and the job is over or killed, `distlock run` releases the lock.
//!
//! # Invariants
//!
//! - The command starts only under a running watchdog, and only before the lease's deadline.
//! - The job is killed when the lease ends, as long as one of the two processes can still run.
//! - After a stop signal, or if a signal ends the command, the lock is held until the whole job has
//!   ended, because a shell often exits before its children have finished cleaning up. Only a
//!   command that exits normally, with no stop signal, may leave processes running without the
//!   lock.

mod command_spec;
mod descendants;
mod heartbeat;
mod job_handle;
mod report;
mod signal_receiver;
mod signals;
mod terminal;
mod watchdog;

use std::future::pending;
use std::io::IsTerminal;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use distlock::{Guard, Locker};
use tokio::time::sleep;

pub use self::job_handle::group_leader_main;
use self::job_handle::{JobHandle, Outcome};
pub use self::signal_receiver::SignalReceiver;
pub use self::watchdog::watchdog_main;
use crate::arguments::RunArguments;
use crate::failure::{Failure, code};
use crate::output;

pub async fn run(
    locker: &Locker,
    arguments: RunArguments,
    mut receiver: SignalReceiver,
) -> Result<ExitCode, Failure> {
    let RunArguments {
        key,
        ttl,
        wait,
        min_hold,
        command,
    } = arguments;
    receiver.catch(&signals::CAUGHT_FROM_START)?;
    let request = locker.lock(&key).ttl(ttl).min_hold(min_hold);
    let request = match wait.0 {
        Some(wait) => request.wait(wait),
        None => request.wait_forever(),
    };
    let guard = tokio::select! {
        guard = request => guard?,
        Some(signal) = receiver.next() => return Ok(exit_code_of_signal(signal as i32)),
        never = show_holders(locker, &key) => never,
    };

    receiver.catch(&signals::CAUGHT_BEFORE_WATCHDOG)?;
    let mut job = JobHandle::start_watchdog().await?;
    receiver.catch(&signals::CAUGHT_AFTER_WATCHDOG)?;
    if guard.is_held() {
        job.start_command(command, &guard).await?;
        loop {
            // After each signal `send_heartbeats` starts again, and so tells the watchdog at once.
            tokio::select! {
                biased;
                () = guard.lost() => break,
                () = job.send_heartbeats(&guard) => break,
                Some(signal) = receiver.next() => job.handle_signal(signal),
            }
        }
    }
    let status = match job.finish(&guard).await? {
        // If the lease is lost too, an end by `SIGKILL` is reported as the loss of the lease.
        Outcome::Ended(status) if guard.is_held() || !signals::is_sigkill(status) => status,
        _ => return Err(release_after_kill(guard).await),
    };
    if let Err(error) = guard.release().await {
        output::eprint(&format!("the command has ended, but {error}"));
    }
    Ok(exit_code(status))
}

/// Releases the lock of a job that had to be killed, and returns the failure to report. The release
/// tells the cause: it fails if the lease was lost, and otherwise it was the watchdog that ended.
async fn release_after_kill(guard: Guard) -> Failure {
    let why = guard.release().await.err().map(|error| error.to_string());
    let why = why.unwrap_or_else(|| "the watchdog process has ended".to_owned());
    Failure::new(code::LOST, format!("{why}; the command was stopped"))
}

/// If the standard error is a terminal, prints who holds the lock, and again whenever the holder
/// changes. It never returns.
async fn show_holders<T>(locker: &Locker, key: &str) -> T {
    let mut shown = None;
    while std::io::stderr().is_terminal() {
        let interval_ms = if shown.is_none() { 200 } else { 1000 };
        sleep(Duration::from_millis(interval_ms)).await;
        if let Ok(Some(status)) = locker.status(key).await
            && shown.as_ref() != Some(&status.holder)
        {
            let holder = output::format_holder(&status);
            output::eprint(&format!("waiting for {key:?}, held by {holder}"));
            shown = Some(status.holder);
        }
    }
    pending().await
}

fn exit_code(status: ExitStatus) -> ExitCode {
    match status.code() {
        Some(code) => ExitCode::from(code as u8),
        None => exit_code_of_signal(status.signal().unwrap_or_default()),
    }
}

/// The code that a shell reports for a process that `signal` has ended.
fn exit_code_of_signal(signal: i32) -> ExitCode {
    ExitCode::from(128_u8.saturating_add(signal as u8))
}
