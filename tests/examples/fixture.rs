//! Builds the examples, starts them, and reads what they print.

use std::env;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use distlock_test_support::{SLOW_WORK_TIMEOUT, send_signal, within};
use reqwest::{Client, Response};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::TcpStream;
use tokio::process::{Child, ChildStdout, Command};
use tokio::sync::Mutex;
use tokio::time::timeout;

/// Only a program that hangs takes this long, even on a loaded machine.
pub const HANG: Duration = SLOW_WORK_TIMEOUT;

/// Held by each test that sends many requests at once. A flash sale keeps the cores busy, so
/// running several together is no faster, and brings each claim closer to the end of its `wait`.
pub static HEAVY_LOAD: Mutex<()> = Mutex::const_new(());

/// The directory of the examples, which are built first. `cargo test --test examples` does not
/// build them, and would otherwise run stale ones.
pub static BUILT_EXAMPLES: LazyLock<PathBuf> = LazyLock::new(|| {
    let this_test = env::current_exe().unwrap();
    let profile_dir = this_test.ancestors().nth(2).unwrap();
    let profile = match profile_dir.file_name().unwrap().to_str().unwrap() {
        "debug" => "dev",
        other => other,
    };
    let build = std::process::Command::new(env!("CARGO"))
        .args(["build", "--examples"])
        // The features of `scripts/test`, so that its build is used again.
        .args(
            cfg!(feature = "tls")
                .then_some(["--workspace", "--all-features"])
                .iter()
                .flatten(),
        )
        .args(["--profile", profile, "--target-dir"])
        .arg(profile_dir.parent().unwrap())
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    assert!(
        build.status.success(),
        "{}",
        String::from_utf8_lossy(&build.stderr)
    );
    profile_dir.join("examples")
});

pub fn command(program: impl Into<PathBuf>) -> Command {
    let mut command = Command::new(program.into());
    command
        .env_remove("DISTLOCK_URL")
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    command
}

pub fn example(name: &str) -> Command {
    command(BUILT_EXAMPLES.join(name))
}

/// Whether the program succeeded, and all that it printed.
pub async fn run(command: &mut Command) -> (bool, String) {
    let output = timeout(HANG, command.output()).await.unwrap().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.success(), printed)
}

/// A running program, which is killed on drop.
pub struct Program {
    pub child: Child,
    stdout: Lines<BufReader<ChildStdout>>,
}

impl Program {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap()).lines();
        Self { child, stdout }
    }

    async fn next_line(&mut self) -> Option<String> {
        let line = within("the program prints or ends", HANG, self.stdout.next_line());
        line.await.unwrap()
    }

    /// Skips to the next line that contains `text`, and returns what follows that text.
    pub async fn read_after(&mut self, text: &str) -> String {
        while let Some(line) = self.next_line().await {
            if let Some((_, rest)) = line.split_once(text) {
                return rest.to_owned();
            }
        }
        panic!("the program ended without printing {text:?}");
    }

    /// Kills the program, and returns the lines that have not been read yet.
    pub async fn kill(mut self) -> Vec<String> {
        self.child.kill().await.unwrap();
        let mut lines = Vec::new();
        while let Some(line) = self.next_line().await {
            lines.push(line);
        }
        lines
    }

    /// Sends a signal, which is named without `SIG`.
    pub fn signal(&self, name: &str) {
        send_signal(self.child.id().unwrap(), name);
    }

    pub async fn exit_status(&mut self) -> ExitStatus {
        let status = within("the program ends", HANG, self.child.wait());
        status.await.unwrap()
    }
}

/// An example that serves HTTP on a free port.
pub struct Service {
    pub program: Program,
    pub address: String,
    client: Client,
}

impl Service {
    pub async fn start(command: &mut Command) -> Self {
        let mut program = Program::start(command.env("LISTEN", "127.0.0.1:0"));
        Self {
            address: program.read_after("listening on http://").await,
            program,
            client: Client::builder().no_proxy().timeout(HANG).build().unwrap(),
        }
    }

    pub async fn get(&self, path: &str) -> Response {
        let url = format!("http://{}{path}", self.address);
        self.client.get(url).send().await.unwrap()
    }

    /// Sends a request and reads no response. Dropping the stream disconnects the client.
    pub async fn send(&self, path: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).await.unwrap();
        let request = format!("GET {path} HTTP/1.1\r\nhost: example\r\n\r\n");
        stream.write_all(request.as_bytes()).await.unwrap();
        stream
    }
}
