//! How long `distlock run` keeps the lock after its command has ended.

use std::process::Command;

use distlock_test_support::{RedisServer, TestProcess, assert_free, eventually};

use crate::rig::*;
use crate::worker::Worker;

/// Sends `signal` to `distlock`, and lets the worker end only after more than a `ttl`.
pub async fn assert_waits_for_the_worker(script: &str, signal: &str, code: i32) {
    let (server, worker) = (RedisServer::start(), Worker::new());
    let locker = connect(&server.url()).await;
    let mut run = start(&server, &worker, script).await;
    run.process.signal(signal);
    assert_renewed(&locker).await;
    // A shell starts a background job with these two ignored.
    let is_ignored = ["INT", "QUIT"].contains(&signal);
    assert!(worker.was_signalled() || is_ignored, "{signal}");
    worker.finish();
    assert_eq!(exit_code(&mut run.process).await, Some(code), "{script}");
    assert_free(&locker, "job").await;
}

/// Runs `script` under the lock `job`, until its worker is working.
pub async fn start(server: &RedisServer, worker: &Worker, script: &str) -> TestProcess {
    // Under nohup(1), the tests would otherwise pass `HUP` on as ignored.
    start_with_action("HUP", "DEFAULT", server, worker, &["sh", "-c", script]).await
}

/// Like [`start`], with `action` set for `signal` when `distlock` starts. It is `DEFAULT` or `IGNORE`.
/// Perl sets it, because a shell cannot change the action of a signal that it inherits as ignored.
async fn start_with_action(
    signal: &str,
    action: &str,
    server: &RedisServer,
    worker: &Worker,
    words: &[&str],
) -> TestProcess {
    let set_action = "($signal, $action, @words) = @ARGV; $SIG{$signal} = $action; exec @words";
    let mut command = Command::new("perl");
    command.args(["-e", set_action, signal, action]);
    command.args([PROGRAM, "run", "job", "--ttl", "2s", "--"]);
    command.args(words).env("DISTLOCK_URL", server.url());
    let run = TestProcess::of(command.current_dir(worker.dir()));
    run.says("working").await;
    run
}

#[tokio::test]
async fn the_lock_outlasts_a_foreground_worker_after_term() {
    assert_waits_for_the_worker("sh worker; true", "TERM", 128 + 15).await;
}

#[tokio::test]
async fn the_lock_outlasts_the_group_after_each_stop_signal() {
    let script = "trap 'exit 9' HUP INT QUIT TERM USR1 USR2; sh worker & wait";
    let after = |signal| assert_waits_for_the_worker(script, signal, 9);
    tokio::join!(
        after("HUP"),
        after("INT"),
        after("QUIT"),
        after("TERM"),
        after("USR1"),
        after("USR2"),
    );
}

#[tokio::test]
async fn the_lock_outlasts_the_worker_of_a_shell_that_was_killed() {
    let (server, worker) = (RedisServer::start(), Worker::new());
    let mut run = start(&server, &worker, "sh worker & read _; kill -s KILL $$").await;
    run.tell("");
    assert_renewed(&connect(&server.url()).await).await;
    worker.finish();
    assert_eq!(exit_code(&mut run.process).await, Some(128 + 9));
}

#[tokio::test]
async fn a_lease_lost_while_the_worker_stops_kills_it() {
    let (server, worker) = (RedisServer::start(), Worker::new());
    let mut run = start(&server, &worker, "sh worker; true").await;
    run.process.signal("TERM");
    eventually("the worker is told", async || worker.was_signalled()).await;
    printed(&server.url(), &["release", "job", "--force"]);
    assert_eq!(exit_code(&mut run.process).await, Some(76));
    #[cfg(target_os = "linux")]
    assert!(worker.stat().is_none());
}

#[tokio::test]
async fn a_command_that_ends_by_itself_leaves_its_background_job_running() {
    let (server, worker) = (RedisServer::start(), Worker::new());
    let mut run = start(&server, &worker, "sh worker & read _").await;
    run.process.signal("WINCH");
    run.process.signal("CONT");
    run.tell("");
    assert_eq!(exit_code(&mut run.process).await, Some(0));
    assert_free(&connect(&server.url()).await, "job").await;
    #[cfg(target_os = "linux")]
    assert!(worker.stat().is_some());
}

/// `distlock` is frozen, so the shell ends before the signal can be passed on.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_lock_outlasts_the_worker_when_the_shell_gets_the_signal_too() {
    let (server, worker) = (RedisServer::start(), Worker::new());
    let locker = connect(&server.url()).await;
    let script = "trap 'exit 143' TERM; sh worker & read _; kill -s TERM $$; wait";
    let mut command = distlock(&server.url(), &["run", "job", "--", "sh", "-c", script]);
    let mut run = TestProcess::of(command.current_dir(worker.dir()));
    run.says("working").await;
    let parent = || worker.stat().unwrap().ppid;
    let shell = parent();
    run.process.freeze();
    run.process.signal("TERM");
    run.tell("");
    eventually("the shell ends", async || parent() != shell).await;
    run.process.thaw();
    assert_renewed(&locker).await;
    assert!(worker.was_signalled());
    worker.finish();
    assert_eq!(exit_code(&mut run.process).await, Some(143));
    assert_free(&locker, "job").await;
}

/// A shell cannot trap a signal that it inherits as ignored, but Perl can.
#[tokio::test]
async fn under_nohup_a_hangup_is_passed_on_but_is_no_stop_signal() {
    let (server, worker) = (RedisServer::start(), Worker::new());
    let script = "$SIG{HUP} = sub { exit 9 }; system 'sh worker &'; sleep 1 while 1";
    let words = ["perl", "-e", script];
    let mut run = start_with_action("HUP", "IGNORE", &server, &worker, &words).await;
    run.process.signal("HUP");
    assert_eq!(exit_code(&mut run.process).await, Some(9));
    assert_free(&connect(&server.url()).await, "job").await;
    #[cfg(target_os = "linux")]
    assert!(worker.stat().is_some());
}

/// A shell starts a background job with these two ignored.
#[tokio::test]
async fn int_and_quit_stop_a_distlock_that_was_started_in_the_background() {
    let [int, quit] = ["INT", "QUIT"].map(async |signal| {
        let (server, worker) = (RedisServer::start(), Worker::new());
        let words = ["sh", "-c", "trap 'exit 9' INT QUIT; sh worker & wait"];
        let mut run = start_with_action(signal, "IGNORE", &server, &worker, &words).await;
        run.process.signal(signal);
        assert_renewed(&connect(&server.url()).await).await;
        worker.finish();
        assert_eq!(exit_code(&mut run.process).await, Some(9), "{signal}");
    });
    tokio::join!(int, quit);
}
