//! `distlock run` and the processes that leave the command's group.
#![cfg(target_os = "linux")]

use std::process::Command;

use distlock_test_support::{RedisServer, TestProcess, assert_free, eventually};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use procfs::process::all_processes;

use crate::rig::*;
use crate::stop::{assert_waits_for_the_worker, start};
use crate::worker::Worker;

const IN_ANOTHER_GROUP: &str = "timeout 1h sh worker; true";
const IN_ANOTHER_SESSION: &str = "setsid sh worker; true";
/// The worker's parent has ended, as a daemon's has.
const ORPHANED: &str = "(setsid sh worker &); read _";
const SCRIPTS: [&str; 3] = [IN_ANOTHER_GROUP, IN_ANOTHER_SESSION, ORPHANED];

async fn assert_ends(worker: &Worker, script: &str) {
    let what = format!("the worker of `{script}` ends");
    eventually(&what, async || worker.stat().is_none()).await;
}

/// Its process id, and that of the command's group.
fn watchdog_of(run: &TestProcess) -> (Pid, Pid) {
    let is_watchdog = |words: Vec<String>| words.last().is_some_and(|word| word == "__watch");
    let stat = (all_processes().unwrap().flatten())
        .filter(|process| process.cmdline().is_ok_and(is_watchdog))
        .filter_map(|process| process.stat().ok())
        .find(|stat| stat.ppid == run.process.pid() as i32)
        .expect("distlock has a watchdog");
    (Pid::from_raw(stat.pid), Pid::from_raw(stat.pgrp))
}

#[tokio::test]
async fn they_get_a_stop_signal_and_are_waited_for() {
    let [a, b, c] = SCRIPTS.map(|script| assert_waits_for_the_worker(script, "TERM", 128 + 15));
    tokio::join!(a, b, c);
}

#[tokio::test]
async fn a_lost_lease_kills_them() {
    for script in SCRIPTS {
        let (server, worker) = (RedisServer::start(), Worker::new());
        let mut run = start(&server, &worker, script).await;
        printed(&server.url(), &["release", "job", "--force"]);
        assert_eq!(exit_code(&mut run.process).await, Some(76));
        assert!(worker.stat().is_none(), "{script}");
    }
}

#[tokio::test]
async fn a_lost_lease_kills_them_while_the_group_is_frozen() {
    let (server, worker) = (RedisServer::start(), Worker::new());
    let mut run = start(&server, &worker, ORPHANED).await;
    killpg(watchdog_of(&run).1, Signal::SIGSTOP).unwrap();
    printed(&server.url(), &["release", "job", "--force"]);
    assert_eq!(exit_code(&mut run.process).await, Some(76));
    assert!(worker.stat().is_none());
}

#[tokio::test]
async fn they_do_not_outlive_a_killed_distlock() {
    for script in SCRIPTS {
        let (server, worker) = (RedisServer::start(), Worker::new());
        let run = start(&server, &worker, script).await;
        // This leaves the command's input open.
        run.process.signal("KILL");
        assert_ends(&worker, script).await;
    }
}

#[tokio::test]
async fn they_do_not_outlive_a_frozen_distlocks_lease() {
    let [a, b, c] = SCRIPTS.map(async |script| {
        let (server, worker) = (RedisServer::start(), Worker::new());
        let mut run = start(&server, &worker, script).await;
        run.process.freeze();
        assert_ends(&worker, script).await;
        let _successor = connect(&server.url()).await.lock("job").await.unwrap();
        run.process.thaw();
        assert_eq!(exit_code(&mut run.process).await, Some(76));
    });
    tokio::join!(a, b, c);
}

#[tokio::test]
async fn they_do_not_outlive_a_killed_watchdog() {
    for script in SCRIPTS {
        let (server, worker) = (RedisServer::start(), Worker::new());
        let mut run = start(&server, &worker, script).await;
        kill(watchdog_of(&run).0, Signal::SIGKILL).unwrap();
        assert_eq!(exit_code(&mut run.process).await, Some(76));
        assert!(worker.stat().is_none(), "{script}");
        assert_free(&connect(&server.url()).await, "job").await;
    }
}

/// A script that ends in `exec distlock run` passes its own children on to `distlock`.
#[tokio::test]
async fn a_child_that_the_command_did_not_start_is_left_alone() {
    for fault in ["stop signal", "lost lease", "killed watchdog"] {
        let (server, worker, bystander) = (RedisServer::start(), Worker::new(), Worker::new());
        let mut command = Command::new("sh");
        let script = r#"(cd "$0"; exec sh worker) | (read _; echo bystander) & read _; exec "$@""#;
        command.args(["-c", script]).arg(bystander.dir());
        command.args([PROGRAM, "run", "job", "--ttl", "2s", "--"]);
        command.args(["sh", "-c", IN_ANOTHER_GROUP]);
        command.env("DISTLOCK_URL", server.url());
        let mut run = TestProcess::of(command.current_dir(worker.dir()));
        run.says("bystander").await;
        run.tell("");
        run.says("working").await;
        match fault {
            "stop signal" => {
                run.process.signal("TERM");
                eventually("the worker is told", async || worker.was_signalled()).await;
                worker.finish();
            }
            "lost lease" => drop(printed(&server.url(), &["release", "job", "--force"])),
            _ => kill(watchdog_of(&run).0, Signal::SIGKILL).unwrap(),
        }
        let code = if fault == "stop signal" { 128 + 15 } else { 76 };
        assert_eq!(exit_code(&mut run.process).await, Some(code), "{fault}");
        assert_ends(&worker, fault).await;
        assert!(bystander.stat().is_some(), "{fault}");
        assert!(!bystander.was_signalled(), "{fault}");
    }
}
