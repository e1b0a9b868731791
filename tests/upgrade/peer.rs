//! A worker process of one release, as the test drives it.

use std::io::{BufRead, BufReader, PipeWriter, Write};
use std::process::Command;
use std::sync::mpsc::{self, Receiver};

use distlock_test_support::{PATIENCE, Process, eventually_blocking};

use crate::releases::Release;
use crate::worker::{self, ANSWER, URL_VARIABLE};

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
    answers: Receiver<String>,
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
        let (sender, answers) = mpsc::channel();
        std::thread::spawn(move || {
            let lines = BufReader::new(output).lines().map_while(Result::ok);
            let mut answers = lines.filter_map(|line| Some(line.split_once(ANSWER)?.1.to_owned()));
            answers.try_for_each(|answer| sender.send(answer))
        });
        Self {
            name: format!("{release} (pid {})", process.pid()),
            process,
            requests,
            answers,
        }
    }

    #[track_caller]
    pub fn ask(&self, words: &[&str]) -> String {
        writeln!(&self.requests, "{}", words.join("\t")).unwrap();
        let Ok(answer) = self.answers.recv_timeout(PATIENCE * 2) else {
            panic!("{} did not answer {words:?}", self.name);
        };
        // The harness shows this if the test fails.
        println!("{} {words:?}: {answer}", self.name);
        answer
    }

    /// Asks for something that must succeed.
    #[track_caller]
    pub fn tell(&self, words: &[&str]) {
        assert_eq!(self.ask(words), "ok", "{} {words:?}", self.name);
    }

    /// Asks until the answer is `expected`.
    #[track_caller]
    pub fn until(&self, words: &[&str], expected: &str) {
        let what = format!("{} answers {words:?} with {expected:?}", self.name);
        eventually_blocking(&what, || self.ask(words) == expected);
    }

    #[track_caller]
    pub fn assert_busy(&self, key: &str, kind: &str) {
        let answer = self.ask(&["try", key, kind]);
        assert!(answer.starts_with("Busy"), "{}: {answer}", self.name);
    }

    #[track_caller]
    pub fn fence(&self, key: &str) -> u64 {
        self.ask(&["fence", key]).parse().expect("a fencing number")
    }

    /// What `status` answers while this process holds a key.
    pub fn as_holder(&self, waiters: usize) -> String {
        format!("holder Some({}), waiters {waiters}", self.process.pid())
    }
}
