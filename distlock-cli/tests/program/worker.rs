//! A script for a command to start, which outlasts every signal but `SIGKILL`.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

const SCRIPT: &str = "\
trap ': >signalled' HUP INT QUIT TERM USR1 USR2
ulimit -c 0
echo $$ >pid
echo working
while [ -e unfinished ]; do sleep 0.05; done 2>/dev/null
";

/// `sh worker` runs it in [`dir`](Self::dir). It says `working`, and ends with the test at the latest.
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

    pub fn was_signalled(&self) -> bool {
        self.dir().join("signalled").exists()
    }

    /// Lets it end.
    pub fn finish(&self) {
        fs::remove_file(self.dir().join("unfinished")).unwrap();
    }

    /// Its state, once it has said `working`. `None` if it has ended.
    #[cfg(target_os = "linux")]
    pub fn stat(&self) -> Option<procfs::process::Stat> {
        let pid = fs::read_to_string(self.dir().join("pid")).unwrap();
        let process = procfs::process::Process::new(pid.trim().parse().unwrap());
        let stat = process.and_then(|process| process.stat()).ok();
        stat.filter(|stat| stat.state != 'Z')
    }
}
