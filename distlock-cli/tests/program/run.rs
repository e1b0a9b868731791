//! `distlock run`: what the command inherits, the exit codes, and the end of the lease.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use distlock_test_support::{
    RedisServer, ReservedPort, Store, TestProcess, assert_busy, assert_free, waiters_reach,
};

use crate::fixture::*;

/// A `distlock run` whose command is the shell script `script`.
fn shell(url: &str, script: &str) -> Command {
    let mut command = distlock(url, &[]);
    command.args(run_arguments(LONG_TTL));
    command.args(["sh", "-c", script]);
    command
}

#[tokio::test]
async fn input_output_and_the_exit_code_pass_through_on_every_store() {
    let (redis, dir) = (RedisServer::start(), tempfile::tempdir().unwrap());
    let spaces = [Store::MySql, Store::Postgres, Store::ZooKeeper, Store::Etcd].map(Store::shared);
    let urls = [redis.url(), format!("file://{}", dir.path().display())];
    for url in urls
        .into_iter()
        .chain(spaces.iter().map(|space| space.url()))
    {
        let script = "echo holding; read line; echo \"got $line\" >&2; exit 7";
        let mut run = TestProcess::of(&mut shell(&url, script));
        run.says("holding").await;
        let (code, out, err) = output_of(&url, &["run", "job", "--wait", "0", "--", "echo", "ran"]);
        assert_eq!((code, out.as_str()), (75, ""), "{url}: {err}");
        let status = stdout_of(&url, &["status", "job"]);
        let pid = run.process.pid().to_string();
        assert!(status.split_whitespace().any(|it| it == pid), "{status}");
        run.tell("it");
        run.says("got it").await;
        assert_eq!(exit_code(&mut run.process).await, Some(7));
        assert_free(&connect(&url).await, "job").await;
    }
}

#[test]
fn the_command_inherits_what_it_would_without_distlock() {
    let server = RedisServer::start();
    // The script shows its open descriptors and a variable. It then shows that `HUP` is ignored,
    // that `PIPE` has its default action, and that `ALRM` is not blocked.
    let report = r#"ls /dev/fd; echo "$VALUE"; kill -s HUP $$; yes | head -n 1; kill -s ALRM $$"#;
    let through = |wrapper: &[&str]| {
        let mut command = Command::new("sh");
        command.args(["-c", r#"trap '' HUP; exec "$@" 7</dev/null"#, "sh"]);
        command.args(wrapper).args(["sh", "-c", report]);
        command.env("VALUE", std::ffi::OsStr::from_bytes(b"a=\xff"));
        command.env("DISTLOCK_URL", server.url()).output().unwrap()
    };
    let (direct, locked) = (through(&[]), through(&[PROGRAM, "run", "job", "--"]));
    assert!(direct.stdout.ends_with(b"a=\xff\ny\n"), "{direct:?}");
    assert_eq!(
        (locked.stdout, locked.stderr),
        (direct.stdout, direct.stderr)
    );
    assert_eq!(locked.status.code(), Some(128 + 14));
}

#[test]
fn a_command_that_a_signal_ends_gives_128_and_its_number() {
    let server = RedisServer::start();
    let mut cases = vec![("kill -s KILL $$", 9), ("kill 0", 15)];
    if cfg!(target_os = "linux") {
        // A real-time signal.
        cases.push(("kill -40 $$", 40));
    }
    for (script, signal) in cases {
        let (code, _, err) = output_of(&server.url(), &["run", "job", "--", "sh", "-c", script]);
        assert_eq!((code, err.as_str()), (128 + signal, ""), "{script}");
        assert_eq!(server.keys(), [""; 0]);
    }
}

/// `SIGKILL` to the group also kills the watchdog. `distlock` then gives the command only a short
/// time to die, so the test keeps `distlock` frozen until it has.
#[tokio::test]
async fn a_command_that_kills_its_whole_group_gives_137_and_not_a_lost_lease() {
    let mut job = Job::start(LONG_TTL, "echo working; read _; kill -s KILL 0").await;
    job.run.process.freeze();
    job.run.tell("");
    job.wait_for_command_to_end().await;
    job.run.process.thaw();
    job.assert_exits_and_releases(128 + 9).await;
}

#[test]
fn arguments_reach_the_command_as_they_are() {
    let server = RedisServer::start();
    let mut command = distlock(&server.url(), &["run", "券 $(x)", "--", "printf", "%s|"]);
    command
        .args(["a b", "$HOME", "--url", "*"])
        .arg(std::ffi::OsStr::from_bytes(b"\xff"));
    assert_eq!(command.output().unwrap().stdout, b"a b|$HOME|--url|*|\xff|");
}

#[tokio::test]
async fn signals_reach_the_command_and_the_lock_outlasts_its_clean_up() {
    let server = RedisServer::start();
    let locker = connect(&server.url()).await;
    let script = "trap 'echo usr1' USR1; trap 'echo term; read _; exit 3' TERM; echo holding; \
                  while :; do sleep 0.05; done 2>/dev/null";
    let mut run = TestProcess::of(&mut shell(&server.url(), script));
    run.says("holding").await;
    run.process.signal("USR1");
    run.says("usr1").await;
    run.process.signal("TERM");
    run.says("term").await;
    assert_busy(&locker, "job").await;
    run.tell("");
    assert_eq!(exit_code(&mut run.process).await, Some(3));
    assert_free(&locker, "job").await;
}

#[tokio::test]
async fn a_signal_ends_a_wait_and_leaves_the_queue() {
    let server = RedisServer::start();
    let locker = connect(&server.url()).await;
    let _held = locker.lock("job").await.unwrap();
    let dir = tempfile::tempdir().unwrap();
    let mut run = TestProcess::of(shell(&server.url(), ": >ran").current_dir(&dir));
    waiters_reach(&locker, "job", 1).await;
    assert_eq!(run.process.stop_with("TERM").code(), Some(128 + 15));
    assert_eq!(locker.status("job").await.unwrap().unwrap().waiters, 0);
    assert!(!dir.path().join("ran").exists());
}

#[tokio::test]
async fn other_signals_have_their_default_action_during_a_wait() {
    let server = RedisServer::start();
    let locker = connect(&server.url()).await;
    let _held = locker.lock("job").await.unwrap();
    let mut run = TestProcess::of(&mut shell(&server.url(), "true"));
    waiters_reach(&locker, "job", 1).await;
    let ended_by = run.process.stop_with("USR1").signal();
    assert_eq!(ended_by, Some(nix::sys::signal::Signal::SIGUSR1 as i32));
}

/// Commands that start a worker. timeout(1) first moves to a process group of its own.
const COMMANDS: [&[&str]; 2] = [
    &["sh", "-c", "sh worker & wait"],
    &["timeout", "1h", "sh", "-c", "sh worker & wait"],
];

#[tokio::test]
async fn a_lost_lease_kills_the_whole_group() {
    let [a, b] = COMMANDS.map(async |argv| {
        let mut job = Job::start_program(SHORT_TTL, argv).await;
        let message = job.force_release();
        let holder = format!("(pid {})", job.run.process.pid());
        assert!(message.contains(&holder), "{message}");
        job.assert_killed().await;
        job.wait_for_command_to_end().await;
    });
    tokio::join!(a, b);
}

#[tokio::test]
async fn the_group_does_not_outlive_a_killed_distlock() {
    for argv in COMMANDS {
        let mut job = Job::start_program(LONG_TTL, argv).await;
        job.run.process.kill();
        job.worker.wait_for_end().await;
        job.wait_for_command_to_end().await;
    }
}

#[tokio::test]
async fn the_command_is_killed_when_a_frozen_distlocks_lease_ends() {
    let mut job = Job::start_program(SHORT_TTL, &["sh", "worker"]).await;
    job.assert_killed_while_frozen().await;
}

#[test]
fn min_hold_makes_a_quick_job_run_once() {
    let server = RedisServer::start();
    let job = [
        "run",
        "job",
        "--min-hold",
        "2 minutes",
        "--wait",
        "0s",
        "--",
        "echo",
        "ran",
    ];
    assert_eq!(stdout_of(&server.url(), &job), "ran\n");
    assert_eq!(output_of(&server.url(), &job).0, 75);
}

#[test]
fn each_failure_has_its_code_and_names_its_cause() {
    let (server, closed_port) = (RedisServer::start(), ReservedPort::any());
    let (url, dead) = (
        &server.url(),
        &format!("redis://:secret@{}", closed_port.address()),
    );
    let huge = "18446744073709551615s 1000000000ns";
    for (url, arguments, expected, cause) in [
        (
            &**url,
            &["run", "job", "--", "no-such-program"][..],
            127,
            "no-such-program",
        ),
        (url, &["run", "job", "--", "/"], 126, "cannot run"),
        (url, &["run", "job"], 2, "COMMAND"),
        (url, &["run", "", "--", "true"], 2, "empty"),
        (url, &["run", "job", "--ttl", "30", "--", "true"], 2, "unit"),
        (url, &["run", "job", "--ttl", "0s", "--", "true"], 2, "ttl"),
        (
            url,
            &["run", "job", "--wait", huge, "--", "true"],
            2,
            "digits",
        ),
        (url, &["release", "job"], 2, "--force"),
        (dead, &["status", "job"], 69, "cannot reach"),
        ("", &["list"], 78, "DISTLOCK_URL"),
        ("memory://", &["run", "job", "--", "true"], 78, "file://"),
        (dead, &["--help"], 0, "DISTLOCK_URL"),
    ] {
        let (code, out, err) = output_of(url, arguments);
        let output = out + &err;
        assert_eq!(code, expected, "{arguments:?}: {output}");
        assert!(
            output.contains(cause) && !output.contains("secret"),
            "{output}"
        );
    }
    assert_eq!(server.keys(), [""; 0]);
}
