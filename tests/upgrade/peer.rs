//! Starts a worker process of one release, and sends it requests.

use std::io::{BufRead, BufReader, PipeWriter, Write};
use std::process::Command;
use std::sync::mpsc::{self, Receiver};

use distlock_test_support::{Process, TEST_TIMEOUT, eventually_blocking};

use crate::releases::Release;
use crate::worker::{self, REPLY_PREFIX, URL_VARIABLE};

#[test]
#[ignore = "not a test: the entry point of the workers that run today's code"]
fn current_worker() {
    if std::env::var_os(URL_VARIABLE).is_some() {
        worker::main();
    }
}

pub struct Peer {
    name: String,
    process: Process,
    requests: PipeWriter,
    replies: Receiver<String>,
}

impl Peer {
    pub fn current(url: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["peer::current_worker", "--exact", "--ignored"]);
        Self::start("current", command.args(["--nocapture", "-q"]), url)
    }

    pub fn of(release: &Release, url: &str) -> Self {
        Self::start(release.name, &mut Command::new(&release.worker), url)
    }

    fn start(release: &str, command: &mut Command, url: &str) -> Self {
        let (input, requests) = std::io::pipe().unwrap();
        let (output, writer) = std::io::pipe().unwrap();
        command.env(URL_VARIABLE, url).stdin(input).stdout(writer);
        let process = Process::spawn(command).unwrap();
        let (sender, replies) = mpsc::channel();
        std::thread::spawn(move || {
            let lines = BufReader::new(output).lines().map_while(Result::ok);
            let mut replies =
                lines.filter_map(|line| Some(line.split_once(REPLY_PREFIX)?.1.to_owned()));
            replies.try_for_each(|reply| sender.send(reply))
        });
        Self {
            name: format!("{release} (pid {})", process.pid()),
            process,
            requests,
            replies,
        }
    }

    #[track_caller]
    pub fn request(&self, words: &[&str]) -> String {
        writeln!(&self.requests, "{}", words.join("\t")).unwrap();
        let Ok(reply) = self.replies.recv_timeout(TEST_TIMEOUT * 2) else {
            panic!("{} did not reply to {words:?}", self.name);
        };
        // The harness shows this if the test fails.
        println!("{} {words:?}: {reply}", self.name);
        reply
    }

    /// Sends a request that must succeed.
    #[track_caller]
    pub fn request_ok(&self, words: &[&str]) {
        assert_eq!(self.request(words), "ok", "{} {words:?}", self.name);
    }

    /// Repeats a request until the reply is `expected`.
    #[track_caller]
    pub fn request_until(&self, words: &[&str], expected: &str) {
        let what = format!("{} replies to {words:?} with {expected:?}", self.name);
        eventually_blocking(&what, || self.request(words) == expected);
    }

    #[track_caller]
    pub fn assert_busy(&self, key: &str, kind: &str) {
        let reply = self.request(&["try", key, kind]);
        assert!(reply.starts_with("Busy"), "{}: {reply}", self.name);
    }

    #[track_caller]
    pub fn fence(&self, key: &str) -> u64 {
        self.request(&["fence", key])
            .parse()
            .expect("a fencing number")
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// The reply to `status` while this process holds a key.
    pub fn status_as_holder(&self, waiters: usize) -> String {
        format!("holder Some({}), waiters {waiters}", self.process.pid())
    }
}
