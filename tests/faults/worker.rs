//! The program of the worker processes, which is this test binary run again.
//!
//! A worker prints a line at each step, and goes on when it reads a line from its standard input.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use distlock::Locker;
use distlock_test_support::{KEY, LONG, TestProcess, connect, is_child};
use tokio::sync::oneshot;

/// How many times a counting worker adds one.
pub const INCREMENTS: usize = 100;
const TASKS: usize = 4;
/// The size of a worker's semaphore.
pub const PERMITS: usize = 2;

/// Starts a worker that waits for [`KEY`], prints `holding`, waits for a line, and prints `went
/// on`. When its call ends it prints `done`, or `failed` and the error's kind, and finally `shut
/// down`.
pub fn holder(url: &str, ttl: Duration) -> TestProcess {
    holder_with(url, ttl, "")
}

/// A [`holder`] with one more option: `shared`, `permits`, `min_hold` or `nested_min_hold`.
pub fn holder_with(url: &str, ttl: Duration, option: &str) -> TestProcess {
    let ttl = ttl.as_millis().to_string();
    let env = [
        ("WORKER_URL", url),
        ("WORKER_TTL", &ttl),
        ("WORKER_OPTION", option),
    ];
    TestProcess::start("worker::main", &env)
}

/// Starts a worker that prints `ready`, waits for a line, increments the number in `file` under the
/// lock [`INCREMENTS`] times, and prints `done`.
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
    let variable = |name| std::env::var(name).ok();
    let locker = connect(&variable("WORKER_URL").unwrap()).await;
    match variable("WORKER_FILE") {
        Some(file) => count(&locker, Path::new(&file)).await,
        None => hold(&locker, variable("WORKER_TTL").unwrap().parse().unwrap()).await,
    }
}

async fn hold(locker: &Locker, ttl_ms: u64) {
    let request = locker.lock(KEY).ttl(Duration::from_millis(ttl_ms));
    let request = match std::env::var("WORKER_OPTION").as_deref() {
        Ok("shared") => request.shared(),
        Ok("permits") => request.permits(PERMITS),
        Ok("min_hold") => request.min_hold(LONG),
        _ => request,
    };
    let body = async || {
        // The input is polled before the line is printed. Otherwise a test could freeze the worker
        // between the two, and the body would end within its first poll, which nothing can cancel.
        futures_util::future::join(read_line(), async { println!("holding") }).await;
        println!("went on");
    };
    let call = request.wait_forever().run(|_| async {
        match std::env::var("WORKER_OPTION").as_deref() {
            Ok("nested_min_hold") => {
                let nested = locker.lock(KEY).min_hold(LONG);
                nested.run(|_| body()).await.unwrap();
            }
            _ => body().await,
        }
    });
    match call.await {
        Ok(()) => println!("done"),
        Err(error) => println!("failed {:?}", error.kind()),
    }
    locker.shutdown().await;
    println!("shut down");
}

async fn count(locker: &Locker, file: &Path) {
    println!("ready");
    read_line().await;
    let task = async || {
        for _ in 0..INCREMENTS / TASKS {
            let call = locker.lock(KEY).wait_forever().run(|_| async {
                let seen: usize = std::fs::read_to_string(file).unwrap().parse().unwrap();
                tokio::task::yield_now().await;
                // Truncating would cost a flush on some file systems, and the number only grows.
                let mut file = std::fs::File::options().write(true).open(file).unwrap();
                write!(file, "{}", seen + 1).unwrap();
            });
            call.await.unwrap();
        }
    };
    futures_util::future::join_all((0..TASKS).map(|_| task())).await;
    locker.shutdown().await;
    println!("done");
}

/// Waits for a line on standard input, on a thread that the runtime will not wait for.
async fn read_line() {
    let (sender, line) = oneshot::channel();
    std::thread::spawn(move || sender.send(std::io::stdin().read_line(&mut String::new())));
    line.await.unwrap().unwrap();
}
