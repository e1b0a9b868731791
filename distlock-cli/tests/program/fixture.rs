//! Starts the program, and waits for what it does.

use std::process::{Command, Stdio};
use std::time::Duration;

use distlock::Locker;
pub use distlock_test_support::connect;
use distlock_test_support::{
    LONG, Process, RedisServer, TestProcess, assert_busy, assert_free, eventually,
};

use crate::worker::Worker;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_distlock");

/// The `--ttl` of most tests. It is far longer than any of their waits, so a slow machine cannot
/// lose the lease, and its expiry cannot be why a test passes.
pub const LONG_TTL: Duration = LONG;

/// The `--ttl` of tests that must wait for a renewal or for the lease's end. It is still long
/// enough for the lease to survive a pause of several seconds.
pub const SHORT_TTL: Duration = Duration::from_secs(10);

pub fn distlock(url: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(PROGRAM);
    command.env("DISTLOCK_URL", url).args(arguments);
    command
}

/// The arguments of `distlock run` on the key `job`, up to and including `--`.
pub fn run_arguments(ttl: Duration) -> [String; 5] {
    let ttl = format!("--ttl={}s", ttl.as_secs());
    ["run", "job", &ttl, "--wait=forever", "--"].map(str::to_owned)
}

/// Runs the program to its end, and returns its exit code, standard output and standard error.
pub fn output_of(url: &str, arguments: &[&str]) -> (i32, String, String) {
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

/// Runs the program, which must succeed with nothing on its standard error, and returns its output.
pub fn stdout_of(url: &str, arguments: &[&str]) -> String {
    let (code, out, err) = output_of(url, arguments);
    assert_eq!((code, err.as_str()), (0, ""), "{out}");
    out
}

/// Waits for the process to end. Returns `None` if a signal ended it.
pub async fn exit_code(process: &mut Process) -> Option<i32> {
    eventually("the process ends", async || process.exit_status().is_some()).await;
    process.exit_status().unwrap().code()
}

/// A `distlock run` on a server of its own, whose command starts a [`Worker`].
pub struct Job {
    /// `distlock run`, or the program that has started it.
    pub run: TestProcess,
    pub worker: Worker,
    pub server: RedisServer,
}

impl Job {
    /// Runs the shell script `script` as the command, and returns when its worker is working.
    pub async fn start(ttl: Duration, script: &str) -> Self {
        Self::start_program(ttl, &["sh", "-c", script]).await
    }

    /// Like [`start`](Self::start), for any program and arguments.
    pub async fn start_program(ttl: Duration, argv: &[&str]) -> Self {
        // Under nohup(1), `distlock` would otherwise inherit `HUP` as ignored.
        Self::start_with_action("HUP", "DEFAULT", ttl, argv).await
    }

    /// Starts `distlock` with the action of `signal` set to `DEFAULT` or `IGNORE`. Perl sets it,
    /// because a shell cannot change the action of a signal that it inherits as ignored.
    pub async fn start_with_action(
        signal: &str,
        action: &str,
        ttl: Duration,
        argv: &[&str],
    ) -> Self {
        let set_action = "($signal, $action, @argv) = @ARGV; $SIG{$signal} = $action; exec @argv";
        let mut command = Command::new("perl");
        command.args(["-e", set_action, signal, action, PROGRAM]);
        command.args(run_arguments(ttl));
        command.args(["sh", "-c", r#"echo $$ >command-pid; exec "$@""#, "sh"]);
        let job = Self::spawn(command.args(argv));
        job.run.says("working").await;
        job
    }

    /// Starts `command` in a new worker's directory, with a new server in `DISTLOCK_URL`.
    pub fn spawn(command: &mut Command) -> Self {
        let (server, worker) = (RedisServer::start(), Worker::new());
        command.env("DISTLOCK_URL", server.url());
        let run = TestProcess::of(command.current_dir(worker.dir()));
        Self {
            run,
            worker,
            server,
        }
    }

    pub async fn locker(&self) -> Locker {
        connect(&self.server.url()).await
    }

    /// Takes the lock from `distlock run`, which notices that at its next renewal.
    pub fn force_release(&self) -> String {
        stdout_of(&self.server.url(), &["release", "job", "--force"])
    }

    /// Waits for the end of the command's own process, whose id must be in the file `command-pid`.
    pub async fn wait_for_command_to_end(&self) {
        let has_ended = async || !self.worker.is_process_running("command-pid");
        eventually("the command ends", has_ended).await;
    }

    /// Waits for the command's own process to end, and asserts that `distlock` still runs and still
    /// holds the lock some time after that.
    pub async fn assert_held_after_command_ends(&mut self, time: Duration) {
        self.wait_for_command_to_end().await;
        // No event shows that a release will not come. A slow machine cannot make this check fail.
        tokio::time::sleep(time).await;
        assert_busy(&self.locker().await, "job").await;
        assert_eq!(self.run.process.exit_status(), None);
    }

    /// Asserts that the lock outlasts the command, and is released only when the worker has
    /// finished.
    pub async fn assert_held_until_worker_ends(&mut self, code: i32) {
        self.assert_held_after_command_ends(Duration::from_secs(1))
            .await;
        self.worker.finish().await;
        self.assert_exits_and_releases(code).await;
    }

    pub async fn assert_exits_and_releases(&mut self, code: i32) {
        assert_eq!(exit_code(&mut self.run.process).await, Some(code));
        assert_free(&self.locker().await, "job").await;
    }

    /// Asserts that `distlock` exits with the code for a lost lease, and that the worker is killed.
    pub async fn assert_killed(&mut self) {
        assert_eq!(exit_code(&mut self.run.process).await, Some(76));
        // Only on Linux can `distlock` wait for processes other than the command's own.
        if cfg!(target_os = "linux") {
            assert!(!self.worker.is_running(), "the worker outlived distlock");
        }
        self.worker.wait_for_end().await;
    }

    /// Freezes `distlock`, and asserts that the worker is killed once the lease has expired.
    pub async fn assert_killed_while_frozen(&mut self) {
        self.run.process.freeze();
        let _next_holder = self.locker().await.lock("job").wait(LONG).await.unwrap();
        self.worker.wait_for_end().await;
        self.run.process.thaw();
        self.assert_killed().await;
    }

    /// Waits until the watchdog has reaped the command, and both it and `distlock` have acted on
    /// that.
    ///
    /// The event passes from the watchdog's reaping thread to its main thread, and then to
    /// `distlock`. A thread with an event to handle is runnable, so it is enough to see them asleep
    /// in that order.
    #[cfg(target_os = "linux")]
    pub async fn wait_until_exit_is_processed(&self) {
        use procfs::process::{Process, all_processes};

        let watchdog = self.watchdog();
        // The command may have written its id in a PID namespace of its own. The last of a
        // process's ids is the one in its own namespace.
        let command = self.worker.read_pid("command-pid");
        let is_command = |process: Process| {
            process.status().is_ok_and(|status| {
                let own_id = status.nspid.and_then(|ids| ids.last().copied());
                status.ppid == watchdog.pid && own_id.unwrap_or(status.pid) == command
            })
        };
        eventually("the command is reaped", async || {
            !all_processes().unwrap().flatten().any(is_command)
        })
        .await;
        for pid in [watchdog.pid, watchdog.ppid] {
            let tasks = Process::new(pid).unwrap().tasks().unwrap();
            for task in tasks.flatten().collect::<Vec<_>>().iter().rev() {
                let is_idle = async || task.stat().map_or(true, |stat| stat.state == 'S');
                eventually("the thread is asleep or gone", is_idle).await;
            }
        }
    }

    /// Finds the watchdog, by its argument and its working directory.
    #[cfg(target_os = "linux")]
    pub fn watchdog(&self) -> procfs::process::Stat {
        let dir = self.worker.dir().canonicalize().unwrap();
        let is_watchdog = |argv: Vec<String>| argv.last().is_some_and(|last| last == "__watch");
        (procfs::process::all_processes().unwrap().flatten())
            .filter(|process| process.cwd().is_ok_and(|cwd| cwd == dir))
            .filter(|process| process.cmdline().is_ok_and(is_watchdog))
            .find_map(|process| process.stat().ok())
            .expect("distlock has a watchdog")
    }
}
