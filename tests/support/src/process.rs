//! Child processes that can be frozen and killed, and that never outlive their test.

use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};

use crate::wait::{eventually, eventually_blocking, wait_for_process};

const CHILD_VARIABLE: &str = "DISTLOCK_TEST_CHILD";

/// Whether this process was started as a [`TestProcess`].
pub fn is_child() -> bool {
    std::env::var_os(CHILD_VARIABLE).is_some()
}

/// What a server has logged so far. It may not be UTF-8: Kvrocks logs the names of keys as they
/// are.
pub(crate) fn read_log(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

/// Sends a signal, which is named without `SIG`.
pub fn send_signal(pid: u32, name: &str) {
    // The shell has a built-in `kill`, so this works where procps is not installed.
    let script = format!("kill -s {name} {pid}");
    let status = Command::new("sh").args(["-c", &script]).status();
    assert!(status.expect("run sh").success(), "`{script}` failed");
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
        self.0.try_wait().expect("read the exit status")
    }

    /// Sends SIGKILL, and waits for the process to end.
    pub fn kill(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }

    /// Sends SIGSTOP. On Linux, the process has stopped when this returns.
    pub fn freeze(&self) {
        self.signal("STOP");
        // A signal is delivered asynchronously, and only Linux has a cheap way to see its effect.
        if cfg!(target_os = "linux") {
            eventually_blocking("the process stops", || {
                std::fs::read_to_string(format!("/proc/{}/status", self.pid()))
                    .is_ok_and(|status| status.contains("State:\tT"))
            });
        }
    }

    /// Sends SIGCONT.
    pub fn thaw(&self) {
        self.signal("CONT");
    }

    /// Sends a signal, and waits for the process to end.
    pub fn stop_with(&mut self, signal: &str) -> ExitStatus {
        self.signal(signal);
        self.0.wait().expect("wait for the process")
    }

    /// Sends a signal, which is named without `SIG`.
    pub fn signal(&self, name: &str) {
        send_signal(self.pid(), name);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A child process whose output is collected line by line. It is usually the running test binary,
/// started again to run a single test.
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
                .env(CHILD_VARIABLE, "1")
                .envs(env.iter().copied()),
        )
    }

    /// Runs any program, and collects its standard output and its standard error.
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
        let has_result = |child: &Self| child.has_said("test result:");
        wait_for_process("the child reports or exits", || {
            has_result(&child) || child.process.exit_status().is_some()
        });
        eventually_blocking("its output has been read", || has_result(&child));
        assert!(child.has_said("test result: ok. 1 passed"), "it failed");
        // Its exit could otherwise wait for releases that will never be answered.
        child.process.kill();
    }

    /// Writes a line to its standard input.
    pub fn tell(&mut self, line: &str) {
        let input = self.process.0.stdin.as_mut().expect("a piped stdin");
        writeln!(input, "{line}").expect("write to the child");
    }

    /// Whether it has printed a line that begins with `start`.
    pub fn has_said(&self, start: &str) -> bool {
        let lines = self.lines.lock().unwrap();
        lines.iter().any(|line| line.starts_with(start))
    }

    /// Waits for a line that begins with `start`.
    pub async fn says(&self, start: &str) {
        let what = format!("process {} prints {start:?}", self.process.pid());
        eventually(&what, async || self.has_said(start)).await;
    }
}
