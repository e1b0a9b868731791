//! A shell script for a command to start. It records stop signals, and only `SIGKILL` ends it
//! early.

use std::fs;
use std::path::Path;

use distlock_test_support::eventually;
use nix::sys::signal::kill;
use nix::unistd::Pid;
use tempfile::TempDir;

const SCRIPT: &str = "\
trap ': >signalled' HUP INT QUIT TERM USR1 USR2
ulimit -c 0
echo $$ >pid
echo working
while [ -e unfinished ]; do sleep 0.05; done 2>/dev/null
true 2>/dev/null >finished
";

/// A directory in which `sh worker` runs the script. The script prints `working`, and then runs
/// until [`finish`](Self::finish) is called or this value is dropped.
pub struct Worker(TempDir);

impl Worker {
    pub fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("worker"), SCRIPT).unwrap();
        fs::write(dir.path().join("unfinished"), "").unwrap();
        Self(dir)
    }

    pub fn dir(&self) -> &Path {
        self.0.path()
    }

    /// The script records a signal some time after it arrives, so `false` means something only
    /// after [`finish`](Self::finish).
    pub fn was_signalled(&self) -> bool {
        self.dir().join("signalled").exists()
    }

    pub async fn wait_for_signal(&self) {
        eventually("the worker is signalled", async || self.was_signalled()).await;
    }

    /// Tells the script to end, and waits until it reaches its last line. That proves that it was
    /// not killed.
    pub async fn finish(&self) {
        fs::remove_file(self.dir().join("unfinished")).unwrap();
        let has_finished = async || self.dir().join("finished").exists();
        eventually("the worker finishes", has_finished).await;
    }

    /// Call it only after the script has printed `working`.
    pub fn is_running(&self) -> bool {
        self.is_process_running("pid")
    }

    pub async fn wait_for_end(&self) {
        eventually("the worker ends", async || !self.is_running()).await;
    }

    /// Reads a process id from a file in this directory.
    pub fn read_pid(&self, pid_file: &str) -> i32 {
        let text = fs::read_to_string(self.dir().join(pid_file)).unwrap();
        text.trim().parse().unwrap()
    }

    /// Whether the process whose id is in `pid_file` is running.
    pub fn is_process_running(&self, pid_file: &str) -> bool {
        let pid = self.read_pid(pid_file);
        // A zombie has ended, but still accepts signals. In a container, nothing may ever reap it.
        #[cfg(target_os = "linux")]
        if (procfs::process::Process::new(pid).and_then(|process| process.stat()))
            .is_ok_and(|stat| stat.state == 'Z')
        {
            return false;
        }
        kill(Pid::from_raw(pid), None).is_ok()
    }
}
