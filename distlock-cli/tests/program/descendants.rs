//! `distlock run` and the descendants that leave the command's process group.
#![cfg(target_os = "linux")]

use std::process::Command;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::fixture::*;
use crate::worker::Worker;

const IN_ANOTHER_GROUP: &str = "timeout 1h sh worker; true";
const IN_ANOTHER_SESSION: &str = "setsid sh worker; true";
/// The worker's parent has ended, as a daemon's has.
const ORPHANED: &str = "(setsid sh worker &); read _";
const SCRIPTS: [&str; 3] = [IN_ANOTHER_GROUP, IN_ANOTHER_SESSION, ORPHANED];

fn kill_watchdog(job: &Job) {
    kill(Pid::from_raw(job.watchdog().pid), Signal::SIGKILL).unwrap();
}

#[tokio::test]
async fn descendants_get_a_stop_signal_and_are_waited_for() {
    for script in SCRIPTS {
        println!("running {script}");
        let mut job = Job::start(LONG_TTL, script).await;
        job.run.process.signal("TERM");
        job.worker.wait_for_signal().await;
        job.assert_held_until_worker_ends(128 + 15).await;
    }
}

#[tokio::test]
async fn a_lost_lease_kills_descendants() {
    let [a, b, c] = SCRIPTS.map(async |script| {
        let mut job = Job::start(SHORT_TTL, script).await;
        job.force_release();
        job.assert_killed().await;
    });
    tokio::join!(a, b, c);
}

#[tokio::test]
async fn a_lost_lease_kills_descendants_while_the_watchdogs_group_is_frozen() {
    let mut job = Job::start(SHORT_TTL, ORPHANED).await;
    killpg(Pid::from_raw(job.watchdog().pgrp), Signal::SIGSTOP).unwrap();
    job.force_release();
    job.assert_killed().await;
}

#[tokio::test]
async fn descendants_do_not_outlive_a_killed_distlock() {
    for script in SCRIPTS {
        println!("running {script}");
        let job = Job::start(LONG_TTL, script).await;
        // Unlike `Process::kill`, this leaves the command's input open, so its `read` goes on.
        job.run.process.signal("KILL");
        job.worker.wait_for_end().await;
    }
}

#[tokio::test]
async fn descendants_do_not_outlive_a_frozen_distlocks_lease() {
    let [a, b, c] = SCRIPTS.map(async |script| {
        let mut job = Job::start(SHORT_TTL, script).await;
        job.assert_killed_while_frozen().await;
    });
    tokio::join!(a, b, c);
}

#[tokio::test]
async fn descendants_do_not_outlive_a_killed_watchdog() {
    for script in SCRIPTS {
        println!("running {script}");
        let mut job = Job::start(LONG_TTL, script).await;
        kill_watchdog(&job);
        job.assert_killed().await;
        job.assert_exits_and_releases(76).await;
    }
}

/// A script that ends in `exec distlock run` leaves its own children to `distlock`.
#[tokio::test]
async fn a_child_that_the_command_did_not_start_is_left_alone() {
    for fault in ["stop signal", "lost lease", "killed watchdog"] {
        println!("causing a {fault}");
        let bystander = Worker::new();
        let mut command = Command::new("sh");
        let script = r#"(cd "$0"; exec sh worker) | (read _; echo bystander) & read _; exec "$@""#;
        command.args(["-c", script]).arg(bystander.dir());
        command.arg(PROGRAM).args(run_arguments(SHORT_TTL));
        let mut job = Job::spawn(command.args(["sh", "-c", IN_ANOTHER_GROUP]));
        job.run.says("bystander").await;
        job.run.tell("");
        job.run.says("working").await;
        match fault {
            "stop signal" => {
                job.run.process.signal("TERM");
                job.worker.wait_for_signal().await;
                job.worker.finish().await;
            }
            "lost lease" => drop(job.force_release()),
            _ => kill_watchdog(&job),
        }
        let code = if fault == "stop signal" { 128 + 15 } else { 76 };
        job.assert_exits_and_releases(code).await;
        job.worker.wait_for_end().await;
        bystander.finish().await;
        assert!(!bystander.was_signalled());
    }
}
