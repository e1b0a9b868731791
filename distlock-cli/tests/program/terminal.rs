//! `distlock run` on a terminal, which script(1) of util-linux provides.
#![cfg(target_os = "linux")]

use std::process::Command;

use distlock_test_support::{RedisServer, TestProcess};

use crate::fixture::*;

/// Runs the shell line `session` on a new terminal. In that line, `$RUN` is `distlock run` up to
/// its `--`, and `$SCRIPT` is `script`.
fn on_terminal(session: &str, script: &str) -> Command {
    let run = format!(r#""$PROGRAM" {}"#, run_arguments(LONG_TTL).join(" "));
    let mut command = Command::new("script");
    command.args(["-qec", &session.replace("$RUN", &run), "/dev/null"]);
    command.envs([("SHELL", "/bin/sh"), ("PROGRAM", PROGRAM)]);
    command.env("SCRIPT", format!("echo $$ >command-pid; {script}"));
    command
}

const RUN_SCRIPT: &str = r#"exec $RUN sh -c "$SCRIPT""#;
const CTRL_C: &str = "\x03";
const CTRL_Z: &str = "\x1a";

#[tokio::test]
async fn run_shows_the_holder_and_lends_the_terminal_to_the_command() {
    let (server, dir) = (RedisServer::start(), tempfile::tempdir().unwrap());
    let locker = connect(&server.url()).await;
    let held = locker.lock("job").await.unwrap();
    let script = r#"echo ready; read a; echo "first $a"; read a; echo "second $a""#;
    let session = r#"$RUN sh -c "$SCRIPT"; read b; echo "then $b""#;
    let mut command = on_terminal(session, script);
    command.env("DISTLOCK_URL", server.url()).current_dir(&dir);
    let mut terminal = TestProcess::of(&mut command);

    let holder = locker.status("job").await.unwrap().unwrap().holder.unwrap();
    let message = format!("distlock: waiting for \"job\", held by {holder}");
    terminal.says(&message).await;
    held.release().await.unwrap();
    terminal.says("ready").await;
    terminal.tell("one");
    terminal.says("first one").await;
    terminal.tell(&format!("{CTRL_Z}two"));
    terminal.says("second").await;
    terminal.tell("three");
    terminal.says("then three").await;
}

/// An interactive Bash ignores these three signals for what it runs within `$(...)`.
#[tokio::test]
async fn the_command_reads_the_terminal_even_if_the_job_control_signals_are_ignored() {
    let session = format!("trap '' TSTP TTIN TTOU; {RUN_SCRIPT}");
    let mut job = Job::spawn(&mut on_terminal(&session, r#"read a; echo "got $a""#));
    job.run.tell("one");
    job.run.says("got one").await;
    job.assert_exits_and_releases(0).await;
}

/// With the first script, Ctrl-C goes to `distlock`. The second reads from the terminal, which
/// moves it to the foreground, so Ctrl-C goes to the command's group and not to `distlock`.
#[tokio::test]
async fn the_lock_outlasts_the_shell_after_ctrl_c() {
    for script in [
        "trap 'exit 9' INT; sh worker & wait",
        "trap 'exit 9' INT; read _; sh worker & wait",
    ] {
        println!("running {script}");
        let mut job = Job::spawn(&mut on_terminal(RUN_SCRIPT, script));
        job.run.tell("");
        job.run.says("working").await;
        job.run.tell(CTRL_C);
        job.assert_held_until_worker_ends(9).await;
    }
}

#[tokio::test]
async fn ctrl_c_reaches_another_group_once_the_command_has_ended() {
    let script = "trap 'exit 9' INT; read _; timeout 1h sh worker & wait";
    let mut job = Job::spawn(&mut on_terminal(RUN_SCRIPT, script));
    job.run.tell("");
    job.run.says("working").await;
    job.run.tell(CTRL_C);
    job.wait_until_exit_is_processed().await;
    job.run.tell(CTRL_C);
    job.worker.wait_for_signal().await;
    job.worker.finish().await;
    job.assert_exits_and_releases(9).await;
}
