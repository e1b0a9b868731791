//! A process that uses a `file://` store as another user, and answers requests about [`KEY`].

use std::io::{BufRead, BufReader, PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use distlock::{Error, Guard, Locker};
use distlock_test_support::{KEY, LONG, Process, TEST_TIMEOUT, builder};

const DIRECTORY_VARIABLE: &str = "FILE_PEER_DIRECTORY";
const UMASK_VARIABLE: &str = "FILE_PEER_UMASK";
/// It tells a reply from the output of the test harness.
const REPLY_PREFIX: &str = "reply: ";

/// How many times the request `count` adds one.
pub const INCREMENTS: usize = 300;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

pub fn assert_root() {
    assert!(
        rustix::process::geteuid().is_root(),
        "This test starts processes as other users. Run it as root, or with `scripts/test`, which uses sudo."
    );
}

pub struct Peer {
    process: Process,
    requests: PipeWriter,
    replies: Receiver<String>,
}

impl Peer {
    pub fn start(dir: &Path, user: User, umask: u32) -> Self {
        assert_root();
        // Through this link, the user needs no access to the directories above the program.
        let program = match cfg!(target_os = "linux") {
            true => PathBuf::from("/proc/self/exe"),
            false => std::env::current_exe().unwrap(),
        };
        let (input, requests) = std::io::pipe().unwrap();
        let (output, writer) = std::io::pipe().unwrap();
        let mut command = Command::new(program);
        command.args(["file_peer::main", "--exact", "--ignored", "--nocapture"]);
        command.env(DIRECTORY_VARIABLE, dir);
        command.env(UMASK_VARIABLE, umask.to_string());
        command.uid(user.uid).gid(user.gid);
        let process = Process::spawn(command.stdin(input).stdout(writer)).unwrap();
        let (sender, replies) = mpsc::channel();
        std::thread::spawn(move || {
            (BufReader::new(output).lines().map_while(Result::ok))
                .filter_map(|line| Some(line.split_once(REPLY_PREFIX)?.1.to_owned()))
                .try_for_each(|reply| sender.send(reply))
        });
        Self {
            process,
            requests,
            replies,
        }
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn send(&self, request: &str) {
        writeln!(&self.requests, "{request}").unwrap();
    }

    #[track_caller]
    pub fn reply(&self) -> String {
        let reply = self.replies.recv_timeout(TEST_TIMEOUT * 2);
        reply.expect("the peer replies")
    }

    #[track_caller]
    pub fn request(&self, request: &str) -> String {
        self.send(request);
        self.reply()
    }

    #[track_caller]
    pub fn assert_ok(&self, request: &str) {
        assert_eq!(self.request(request), "ok", "{request}");
    }

    #[track_caller]
    pub fn assert_busy(&self, request: &str) {
        let reply = self.request(request);
        assert!(reply.starts_with("Busy"), "{request}: {reply}");
    }

    /// Asserts that the request fails with `Config`, and that the message has this cause and remedy.
    #[track_caller]
    pub fn assert_refused(&self, request: &str, cause: &str, remedy: &str) {
        let reply = self.request(request);
        let is_explained = reply.contains(cause) && reply.contains(remedy);
        assert!(
            reply.starts_with("Config") && is_explained,
            "{request}: {reply}"
        );
    }

    /// Asserts that `status` and `list` name these holders and no others.
    #[track_caller]
    pub fn assert_sees(&self, holders: &[&Peer]) {
        let expected = sorted(holders.iter().map(|peer| peer.pid()));
        assert_eq!(self.request("status"), expected);
        assert_eq!(self.request("list"), expected);
    }

    #[track_caller]
    pub fn fence(&self) -> u64 {
        let reply = self.request("fence");
        reply.parse().expect(&reply)
    }
}

fn sorted(pids: impl Iterator<Item = u32>) -> String {
    let mut pids: Vec<_> = pids.collect();
    pids.sort_unstable();
    format!("{pids:?}")
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "not a test: the entry point of the peer processes"]
async fn main() {
    let Ok(dir) = std::env::var(DIRECTORY_VARIABLE) else {
        return;
    };
    let umask = std::env::var(UMASK_VARIABLE).unwrap().parse().unwrap();
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(umask));
    let locker = builder(&format!("file://{dir}")).connect().await;
    let mut guard = None;
    for request in std::io::stdin().lines() {
        let request = request.unwrap();
        let describe = |error: &Error| format!("{:?} {error}", error.kind());
        let reply = match &locker {
            Ok(locker) => (answer(locker, &mut guard, &request).await)
                .unwrap_or_else(|error| describe(&error)),
            Err(error) => describe(error),
        };
        println!("{REPLY_PREFIX}{reply}");
    }
}

async fn answer(
    locker: &Locker,
    guard: &mut Option<Guard>,
    request: &str,
) -> Result<String, Error> {
    let single_try = || locker.lock(KEY).wait(Duration::ZERO);
    match request.split_once(' ').unwrap_or((request, "")) {
        ("try", "") => *guard = Some(single_try().await?),
        ("try", "shared") => *guard = Some(single_try().shared().await?),
        ("try", "min_hold") => *guard = Some(single_try().min_hold(LONG).await?),
        ("wait", "") => *guard = Some(locker.lock(KEY).await?),
        ("release", "") => guard.take().unwrap().release().await?,
        ("force_release", "") => assert!(locker.force_release(KEY).await?.is_some()),
        ("fence", "") => return Ok(guard.as_ref().unwrap().fence().await?.to_string()),
        ("status" | "list", "") => {
            let found = match request {
                "status" => Vec::from_iter(locker.status(KEY).await?),
                _ => locker.list("").await?,
            };
            let holders = found.iter().flat_map(|status| &status.holders);
            return Ok(sorted(holders.map(|holder| holder.pid)));
        }
        ("count", path) => count(locker, Path::new(path)).await?,
        _ => panic!("unknown request {request:?}"),
    }
    Ok("ok".to_owned())
}

/// Adds to the number in the file under the lock, and checks that each holder's fence is higher than
/// the one before, which the file has too.
async fn count(locker: &Locker, path: &Path) -> Result<(), Error> {
    for _ in 0..INCREMENTS {
        let held = locker.lock(KEY).wait_forever().await?;
        let text = std::fs::read_to_string(path).unwrap();
        let (count, last_fence) = text.split_once(' ').unwrap();
        let fence = held.fence().await?;
        assert!(fence > last_fence.parse().unwrap(), "{fence} after {text}");
        // Truncating would cost a flush on some file systems, and the text only grows.
        let mut file = std::fs::File::options().write(true).open(path).unwrap();
        let text = format!("{} {fence}", count.parse::<usize>().unwrap() + 1);
        file.write_all(text.as_bytes()).unwrap();
        held.release().await?;
    }
    Ok(())
}
