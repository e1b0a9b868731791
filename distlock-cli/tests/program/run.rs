//! `distlock run`.

use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use distlock_test_support::{
    Process, RedisServer, ReservedPort, Store, TestProcess, assert_busy, assert_free, eventually,
    soon, waiters_reach,
};

use crate::rig::*;

fn shell(url: &str, options: &[&str], script: &str) -> Command {
    let mut command = distlock(url, &["run", "job"]);
    command.args(options).args(["--", "sh", "-c", script]);
    command
}

#[tokio::test]
async fn input_output_and_the_exit_code_pass_through_on_every_store() {
    let (redis, dir) = (RedisServer::start(), tempfile::tempdir().unwrap());
    let spaces = [Store::MySql, Store::Postgres, Store::ZooKeeper].map(Store::shared);
    let urls = [redis.url(), format!("file://{}", dir.path().display())];
    for url in urls
        .into_iter()
        .chain(spaces.iter().map(|space| space.url()))
    {
        let script = "echo holding; read line; echo \"got $line\" >&2; exit 7";
        let mut run = TestProcess::of(&mut shell(&url, &[], script));
        run.says("holding").await;
        let (code, out, err) = finish(&url, &["run", "job", "--wait", "0", "--", "echo", "ran"]);
        assert_eq!((code, out.as_str()), (75, ""), "{url}: {err}");
        assert!(printed(&url, &["status", "job"]).contains(&run.process.pid().to_string()));
        run.tell("it");
        run.says("got it").await;
        assert_eq!(exit_code(&mut run.process).await, Some(7));
        assert_free(&connect(&url).await, "job").await;
    }
}

#[test]
fn the_command_inherits_what_it_would_without_distlock() {
    let server = RedisServer::start();
    // The open descriptors, a variable, an ignored signal, a default one, and one that is not blocked.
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
    let mut cases = vec![
        ("kill -s KILL $$", 9),
        ("kill -s KILL 0", 9),
        ("kill 0", 15),
    ];
    if cfg!(target_os = "linux") {
        // A real-time signal.
        cases.push(("kill -40 $$", 40));
    }
    for (script, signal) in cases {
        let (code, _, err) = finish(&server.url(), &["run", "job", "--", "sh", "-c", script]);
        assert_eq!((code, err.as_str()), (128 + signal, ""), "{script}");
        assert_eq!(server.keys(), [""; 0]);
    }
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
    let mut run = TestProcess::of(&mut shell(&server.url(), &[], script));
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
    let mut run = TestProcess::of(&mut shell(
        &server.url(),
        &["--wait", "forever"],
        "echo ran",
    ));
    waiters_reach(&locker, "job", 1).await;
    assert_eq!(run.process.stop_with("TERM").code(), Some(128 + 15));
    assert_eq!(locker.status("job").await.unwrap().unwrap().waiters, 0);
    assert!(!run.has_said("ran"));
}

#[tokio::test]
async fn other_signals_have_their_default_action_during_a_wait() {
    let server = RedisServer::start();
    let locker = connect(&server.url()).await;
    let _held = locker.lock("job").await.unwrap();
    let mut run = TestProcess::of(&mut shell(&server.url(), &["--wait", "forever"], "true"));
    waiters_reach(&locker, "job", 1).await;
    let ended_by = run.process.stop_with("USR1").signal();
    assert_eq!(ended_by, Some(nix::sys::signal::Signal::SIGUSR1 as i32));
}

/// A command that has a child and ignores polite signals. Its pipe closes when both are gone.
struct Stubborn {
    distlock: Process,
    gone: tokio::task::JoinHandle<()>,
}

impl Stubborn {
    fn start(url: &str, wrapper: &[&str]) -> Self {
        let (mut output, writer) = std::io::pipe().unwrap();
        let script = "trap '' TERM INT HUP; sleep 40 & sleep 0.3; echo; wait";
        let mut command = distlock(url, &["run", "job", "--ttl", "2s", "--"]);
        command.args(wrapper).args(["sh", "-c", script]);
        let distlock = Process::spawn(command.stdin(Stdio::null()).stdout(writer)).unwrap();
        drop(command);
        output.read_exact(&mut [0]).unwrap();
        let gone = tokio::task::spawn_blocking(move || drop(output.read_to_end(&mut Vec::new())));
        Self { distlock, gone }
    }
}

/// timeout(1) moves to a process group of its own.
const WRAPPERS: [&[&str]; 2] = [&[], &["timeout", "1h"]];

#[tokio::test]
async fn a_lost_lease_stops_the_whole_group() {
    for wrapper in WRAPPERS {
        let server = RedisServer::start();
        let mut run = Stubborn::start(&server.url(), wrapper);
        let said = printed(&server.url(), &["release", "job", "--force"]);
        let holder = format!("(pid {})", run.distlock.pid());
        assert!(said.contains(&holder), "{said}");
        soon("the group is gone", run.gone).await.unwrap();
        assert_eq!(exit_code(&mut run.distlock).await, Some(76));
    }
}

#[tokio::test]
async fn the_group_does_not_outlive_a_killed_distlock() {
    for wrapper in WRAPPERS {
        let server = RedisServer::start();
        let mut run = Stubborn::start(&server.url(), wrapper);
        run.distlock.kill();
        soon("the group is gone", run.gone).await.unwrap();
    }
}

#[tokio::test]
async fn the_command_is_stopped_when_a_frozen_distlocks_lease_ends() {
    let (server, dir) = (RedisServer::start(), tempfile::tempdir().unwrap());
    let script = "echo holding; while :; do echo >> ticks; sleep 0.01; done";
    let mut command = shell(&server.url(), &["--ttl", "4s"], script);
    let mut run = TestProcess::of(command.current_dir(&dir));
    run.says("holding").await;
    run.process.freeze();
    let _successor = connect(&server.url()).await.lock("job").await.unwrap();
    let ticks = || dir.path().join("ticks").metadata().unwrap().len();
    eventually("the ticks stop", async || {
        let before = ticks();
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
        ticks() == before
    })
    .await;
    run.process.thaw();
    assert_eq!(exit_code(&mut run.process).await, Some(76));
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
    assert_eq!(printed(&server.url(), &job), "ran\n");
    assert_eq!(finish(&server.url(), &job).0, 75);
}

#[test]
fn each_failure_has_its_code_and_names_its_cause() {
    let (server, nobody) = (RedisServer::start(), ReservedPort::any());
    let (url, dead) = (
        &server.url(),
        &format!("redis://:secret@{}", nobody.address()),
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
        let (code, out, err) = finish(url, arguments);
        let said = out + &err;
        assert_eq!(code, expected, "{arguments:?}: {said}");
        assert!(said.contains(cause) && !said.contains("secret"), "{said}");
    }
    assert_eq!(server.keys(), [""; 0]);
}
