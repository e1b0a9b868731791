//! A process in another language, with one lock.
//!
//! It reads `<serial> <request>`, carries the request out, and then prints `<serial> true` or
//! `<serial> false`. The requests are `lock`, `try`, `owned`, `unlock` and `count <times> <file>`.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use distlock_test_support::{LONG, TestProcess};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub struct Peer {
    pub child: TestProcess,
    serial: u32,
}

/// Waits until `process` prints a line with this start. The limit leaves a loaded machine time to
/// start a JVM or to acquire a lock hundreds of times, and is still shorter than a long `ttl`.
pub async fn wait_for_line(process: &TestProcess, start: &str) {
    let deadline = Instant::now() + LONG * 3 / 4;
    while !process.has_said(start) {
        assert!(Instant::now() < deadline, "no line starts with {start:?}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

fn installed(path: &str) -> String {
    let path = format!("{ROOT}/target/interop/{path}");
    assert!(
        Path::new(&path).exists(),
        "run scripts/test-interop, which installs {path}"
    );
    path
}

impl Peer {
    /// Redisson's `RLock`, whose watchdog renews it to `ttl`.
    pub fn java(address: impl ToString, name: &str, ttl: Duration, is_cluster: bool) -> Self {
        let classes = installed("java/classes");
        let mut java = Command::new("java");
        java.args([
            "-XX:TieredStopAtLevel=1",
            "-XX:+UseSerialGC",
            "-XX:-UsePerfData",
            "-cp",
        ]);
        java.arg(format!("{classes}:{classes}/../dependency/*"))
            .arg("Peer");
        java.args([&format!("redis://{}", address.to_string()), name]);
        java.arg(ttl.as_millis().to_string());
        Self::of(java.arg(if is_cluster { "cluster" } else { "single" }))
    }

    /// redis-py's `Lock`, which expires after `ttl`.
    pub fn python(url: &str, name: &str, ttl: Duration) -> Self {
        let mut python = Command::new("python3");
        python.env("PYTHONPATH", installed("python"));
        python.args([&format!("{ROOT}/tests/interop/peer.py"), url, name]);
        Self::of(python.arg(ttl.as_millis().to_string()))
    }

    fn of(command: &mut Command) -> Self {
        let child = TestProcess::of(command);
        Self { child, serial: 0 }
    }

    pub fn send(&mut self, request: &str) {
        self.serial += 1;
        self.child.tell(&format!("{} {request}", self.serial));
    }

    pub fn has_replied(&self) -> bool {
        self.child.has_said(&format!("{} ", self.serial))
    }

    pub async fn reply(&self) -> bool {
        wait_for_line(&self.child, &format!("{} ", self.serial)).await;
        self.child.has_said(&format!("{} true", self.serial))
    }

    pub async fn request(&mut self, request: &str) -> bool {
        self.send(request);
        self.reply().await
    }
}
