//! Child processes that can be frozen and killed, and that never outlive their test.

use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};

use crate::wait::{eventually, eventually_blocking};

const CHILD_MARK: &str = "DISTLOCK_TEST_CHILD";

/// Whether this process was started as a [`TestProcess`].
pub fn is_child() -> bool {
    std::env::var_os(CHILD_MARK).is_some()
}

/// What a server has logged so far. It may not be UTF-8: Kvrocks logs the names of keys as they are.
pub(crate) fn read_log(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

/// A child process, killed on drop.
pub struct Process(Child);

impl Process {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        command.spawn().map(Self)
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().expect("ask for the exit status")
    }

    /// SIGKILL. The process is gone when this returns.
    pub fn kill(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }

    /// SIGSTOP. The process runs no more when this returns.
    pub fn freeze(&self) {
        self.signal("STOP");
        // Signals are asynchronous; only Linux shows this cheaply when one has landed.
        if cfg!(target_os = "linux") {
            eventually_blocking("the process stops", || {
                std::fs::read_to_string(format!("/proc/{}/status", self.pid()))
                    .is_ok_and(|status| status.contains("State:\tT"))
            });
        }
    }

    /// SIGCONT.
    pub fn thaw(&self) {
        self.signal("CONT");
    }

    /// Sends a signal, and waits for the process to end.
    pub fn stop_with(&mut self, signal: &str) -> ExitStatus {
        self.signal(signal);
        self.0.wait().expect("wait for the process")
    }

    /// By its name without `SIG`.
    pub fn signal(&self, name: &str) {
        // The shell's own `kill` is there even where procps is not.
        let script = format!("kill -s {name} {}", self.pid());
        let status = Command::new("sh").args(["-c", &script]).status();
        assert!(status.expect("run sh").success(), "`{script}` failed");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A process whose lines are collected; mostly one test of the running test binary, run again.
pub struct TestProcess {
    pub process: Process,
    lines: Arc<Mutex<Vec<String>>>,
}

impl TestProcess {
    /// Runs the test with this full name, ignored or not. `DISTLOCK_URL` is not inherited.
    pub fn start(test: &str, env: &[(&str, &str)]) -> Self {
        Self::of(
            Command::new(std::env::current_exe().expect("the test binary's path"))
                .args([test, "--exact", "--include-ignored", "--nocapture", "-q"])
                .env_remove("DISTLOCK_URL")
                .env(CHILD_MARK, "1")
                .envs(env.iter().copied()),
        )
    }

    /// Runs any program that talks in lines.
    pub fn of(command: &mut Command) -> Self {
        let (output, writer) = io::pipe().expect("open a pipe");
        command.stderr(writer.try_clone().expect("clone the pipe"));
        let process = Process::spawn(command.stdin(Stdio::piped()).stdout(writer));
        let process = process.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));

        let lines = Arc::<Mutex<Vec<String>>>::default();
        let (sink, pid) = (Arc::clone(&lines), process.pid());
        std::thread::spawn(move || {
            for line in BufReader::new(output).lines().map_while(Result::ok) {
                // The harness captures this, and shows it if the parent test fails.
                println!("[{pid}] {line}");
                sink.lock().unwrap().push(line);
            }
        });
        Self { process, lines }
    }

    /// Runs the calling test again, where [`is_child`] is true, and asserts that it passes there.
    pub fn rerun_this_test(env: &[(&str, &str)]) {
        let thread = std::thread::current();
        let test = thread.name().expect("the harness names a test's thread");
        let mut child = Self::start(test, env);
        eventually_blocking("the child reports", || child.has_said("test result:"));
        assert!(child.has_said("test result: ok. 1 passed"), "it failed");
        child.process.kill();
    }

    /// Writes a line to its standard input.
    pub fn tell(&mut self, line: &str) {
        let input = self.process.0.stdin.as_mut().expect("a piped stdin");
        writeln!(input, "{line}").expect("write to the child");
    }

    /// Whether it has printed a line that starts like this.
    pub fn has_said(&self, start: &str) -> bool {
        let lines = self.lines.lock().unwrap();
        lines.iter().any(|line| line.starts_with(start))
    }

    /// Waits for a line that starts like this.
    pub async fn says(&self, start: &str) {
        let what = format!("process {} says {start:?}", self.process.pid());
        eventually(&what, async || self.has_said(start)).await;
    }
}
