//! `distlock run` on a terminal, which script(1) of util-linux provides.
#![cfg(target_os = "linux")]

use std::process::Command;

use distlock_test_support::{RedisServer, TestProcess, assert_free, eventually};

use crate::rig::*;
use crate::worker::Worker;

/// Runs the shell line `session`, which can use `$PROGRAM` and `$JOB`.
fn on_terminal(server: &RedisServer, session: &str, job: &str) -> Command {
    let mut script = Command::new("script");
    script.args(["-qec", session, "/dev/null"]);
    script.envs([
        ("SHELL", "/bin/sh"),
        ("PROGRAM", PROGRAM),
        ("JOB", job),
        ("DISTLOCK_URL", &server.url()),
    ]);
    script
}

const ONE_JOB: &str = r#"exec "$PROGRAM" run job --ttl 2s -- sh -c "$JOB""#;

#[tokio::test]
async fn it_shows_the_holder_and_lends_the_terminal_to_the_command() {
    let server = RedisServer::start();
    let held = connect(&server.url()).await.lock("job").await.unwrap();
    let job = r#"echo ready; read a; echo "first $a"; read a; echo "second $a""#;
    let session = r#""$PROGRAM" run job --wait forever -- sh -c "$JOB"; read b; echo "then $b""#;
    let mut terminal = TestProcess::of(&mut on_terminal(&server, session, job));

    let holder = server_holder(&server).await;
    terminal
        .says(&format!("distlock: waiting for \"job\", held by {holder}"))
        .await;
    held.release().await.unwrap();
    terminal.says("ready").await;
    terminal.tell("one");
    terminal.says("first one").await;
    // Ctrl-Z.
    terminal.tell("\x1atwo");
    terminal.says("second").await;
    terminal.tell("three");
    terminal.says("then three").await;
}

/// An interactive Bash ignores these three signals for what it runs within `$(...)`.
#[tokio::test]
async fn the_command_reads_the_terminal_even_if_the_job_control_signals_are_ignored() {
    let server = RedisServer::start();
    let session = format!("trap '' TSTP TTIN TTOU; {ONE_JOB}");
    let job = r#"read a; echo "got $a""#;
    let mut terminal = TestProcess::of(&mut on_terminal(&server, &session, job));
    terminal.tell("one");
    terminal.says("got one").await;
    assert_eq!(exit_code(&mut terminal.process).await, Some(0));
}

/// A command that has read from the terminal gets Ctrl-C directly, and `distlock` does not.
#[tokio::test]
async fn the_lock_outlasts_the_shell_after_ctrl_c() {
    for job in [
        "trap 'echo; echo ending; exit 9' INT; sh worker & wait",
        "trap 'echo; echo ending; exit 9' INT; read _; sh worker & wait",
    ] {
        let (server, worker) = (RedisServer::start(), Worker::new());
        let locker = connect(&server.url()).await;
        let mut script = on_terminal(&server, ONE_JOB, job);
        let mut terminal = TestProcess::of(script.current_dir(worker.dir()));
        terminal.tell("");
        terminal.says("working").await;
        terminal.tell("\x03");
        terminal.says("ending").await;
        assert_renewed(&locker).await;
        worker.finish();
        assert_eq!(exit_code(&mut terminal.process).await, Some(9));
        assert_free(&locker, "job").await;
    }
}

#[tokio::test]
async fn ctrl_c_reaches_another_group_once_the_command_has_ended() {
    let (server, worker) = (RedisServer::start(), Worker::new());
    let job = "trap 'exit 9' INT; read _; timeout 1h sh worker & wait";
    let mut script = on_terminal(&server, ONE_JOB, job);
    let mut terminal = TestProcess::of(script.current_dir(worker.dir()));
    terminal.tell("");
    terminal.says("working").await;
    eventually("the worker is told", async || {
        terminal.tell("\x03");
        worker.was_signalled()
    })
    .await;
    worker.finish();
    assert_eq!(exit_code(&mut terminal.process).await, Some(9));
}

async fn server_holder(server: &RedisServer) -> distlock::Holder {
    let status = connect(&server.url()).await.status("job").await.unwrap();
    status.unwrap().holder.unwrap()
}
