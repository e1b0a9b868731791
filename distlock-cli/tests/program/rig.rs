//! Running the program.

use std::process::{Command, Stdio};
use std::time::Duration;

use distlock::{ErrorKind, Locker};
use distlock_test_support::{LONG, PATIENCE, Process, assert_fails, eventually};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_distlock");

pub fn distlock(url: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(PROGRAM);
    command.env("DISTLOCK_URL", url).args(arguments);
    command
}

/// The exit code, the standard output and the standard error.
pub fn finish(url: &str, arguments: &[&str]) -> (i32, String, String) {
    let output = distlock(url, arguments)
        .stdin(Stdio::null())
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.code().unwrap(),
        text(output.stdout),
        text(output.stderr),
    )
}

/// The standard output of a run that must succeed.
pub fn printed(url: &str, arguments: &[&str]) -> String {
    let (code, out, err) = finish(url, arguments);
    assert_eq!((code, err.as_str()), (0, ""), "{out}");
    out
}

pub async fn exit_code(process: &mut Process) -> Option<i32> {
    eventually("it ends", async || process.exit_status().is_some()).await;
    process.exit_status().unwrap().code()
}

pub async fn connect(url: &str) -> Locker {
    let builder = Locker::builder(url).ttl(LONG).wait(PATIENCE);
    builder.request_timeout(PATIENCE).connect().await.unwrap()
}

/// Asserts that `job` stays held for longer than a `ttl` of 2 s, and so is being renewed.
pub async fn assert_renewed(locker: &Locker) {
    let attempt = locker.lock("job").wait(Duration::from_secs(3)).await;
    assert_fails(attempt, ErrorKind::Busy);
}
