//! Processes that use distlock. Each is this test binary, run again.

use std::io::Write;
use std::path::Path;

use distlock::Locker;
use distlock_test_support::{TestProcess, is_child};
use futures_util::future::join_all;

use crate::fixture::{KEY, SHORT_TTL, connect};

/// How many times a counting worker adds one.
pub const INCREMENTS: usize = 100;
const TASKS: usize = 4;

/// Starts a worker that acquires [`KEY`] with a short `ttl`, prints `holding`, and keeps the lock.
pub fn holder(url: &str) -> TestProcess {
    TestProcess::start("worker::main", &[("WORKER_URL", url)])
}

/// Starts a worker that prints `ready`, waits for a line, counts up in `file`, and prints `done`.
pub fn counter(url: &str, file: &Path) -> TestProcess {
    let env = [("WORKER_URL", url), ("WORKER_FILE", file.to_str().unwrap())];
    TestProcess::start("worker::main", &env)
}

#[tokio::test]
#[ignore = "not a test: the entry point of the worker processes"]
async fn main() {
    if !is_child() {
        return;
    }
    let locker = connect(&std::env::var("WORKER_URL").unwrap()).await;
    if let Ok(file) = std::env::var("WORKER_FILE") {
        println!("ready");
        read_line().await;
        join_all((0..TASKS).map(|_| count(&locker, &file))).await;
        locker.shutdown().await;
        println!("done");
    } else {
        let _guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
        println!("holding");
        read_line().await;
    }
}

async fn count(locker: &Locker, file: &str) {
    for _ in 0..INCREMENTS / TASKS {
        let increment = locker.lock(KEY).wait_forever().run(|_| async {
            let seen: usize = std::fs::read_to_string(file).unwrap().parse().unwrap();
            tokio::task::yield_now().await;
            // The number only grows, so the file need not be truncated.
            let mut file = std::fs::File::options().write(true).open(file).unwrap();
            write!(file, "{}", seen + 1).unwrap();
        });
        increment.await.unwrap();
    }
}

async fn read_line() {
    let read = || std::io::stdin().read_line(&mut String::new()).unwrap();
    tokio::task::spawn_blocking(read).await.unwrap();
}
