//! `run`: a command, for as long as its lease lasts.

mod group;
pub mod watchdog;

mod beat;
mod terminal;

use std::future::pending;
use std::io::IsTerminal;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use distlock::{Guard, Locker};
use nix::sys::signal::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::sleep;

use self::group::Group;
use crate::arguments::Job;
use crate::failure::{Failure, code};
use crate::output;

/// Those that end a wait.
const ENDING: [Signal; 2] = [Signal::SIGINT, Signal::SIGTERM];
const OTHERS: [Signal; 6] = [
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGWINCH,
    Signal::SIGCONT,
    Signal::SIGTSTP,
];

pub async fn run(locker: &Locker, job: Job) -> Result<ExitCode, Failure> {
    let (catcher, mut caught) = mpsc::unbounded_channel();
    catch(&ENDING, &catcher)?;
    let request = locker.lock(&job.key).ttl(job.ttl).min_hold(job.min_hold);
    let request = match job.wait.0 {
        Some(wait) => request.wait(wait),
        None => request.wait_forever(),
    };
    let guard = tokio::select! {
        guard = request => guard?,
        Some(signal) = caught.recv() => return Ok(killed_by(signal as i32)),
        never = show_holders(locker, &job.key) => never,
    };

    let mut group = Group::open().await?;
    group.beat(&guard).await?;
    if !guard.is_held() {
        return Err(stopped(guard).await);
    }
    catch(&OTHERS, &catcher)?;
    let mut command = group.start(&job.command)?;
    // Only now, so that the command inherits what `nohup` has set.
    catch(&[Signal::SIGHUP], &catcher)?;
    let mut is_unguarded = false;
    let status = loop {
        tokio::select! {
            biased;
            status = command.wait() => break status?,
            () = guard.lost() => {}
            () = group.keep_informed(&guard) => {}
            Some(signal) = caught.recv() => {
                group.signal(signal);
                if ENDING.contains(&signal) || signal == Signal::SIGHUP {
                    // A stopped command would not see it.
                    group.signal(Signal::SIGCONT);
                }
                continue;
            }
        }
        is_unguarded = true;
        group.signal(Signal::SIGKILL);
        break command.wait().await?;
    };
    let was_killed = status.signal() == Some(Signal::SIGKILL as i32);
    group.disband(was_killed).await;
    if was_killed && (is_unguarded || !guard.is_held()) {
        return Err(stopped(guard).await);
    }
    if let Err(error) = guard.release().await {
        output::say(&format!("the command has ended, but {error}"));
    }
    Ok(exit_code(status))
}

fn catch(signals: &[Signal], catcher: &mpsc::UnboundedSender<Signal>) -> std::io::Result<()> {
    for &which in signals {
        let (mut stream, catcher) = (signal(SignalKind::from_raw(which as i32))?, catcher.clone());
        tokio::spawn(async move {
            while stream.recv().await.is_some() && catcher.send(which).is_ok() {}
        });
    }
    Ok(())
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
