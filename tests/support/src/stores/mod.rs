//! The servers other than Redis: MySQL, PostgreSQL, ZooKeeper and etcd.
//!
//! Their servers are slow to start, so the tests of one process share a server of each kind. Each
//! test gets a database, a root node or a prefix of its own, which is called a [`Space`].

mod ensemble;
mod etcd;
mod etcd_cluster;
mod lease_table;
mod mysql;
mod pgbouncer;
mod postgres;
mod zookeeper;

use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use tempfile::TempDir;

pub use self::ensemble::Ensemble;
pub use self::etcd_cluster::{EtcdCluster, Outage};
pub use self::lease_table::LeaseTable;
pub use self::pgbouncer::PgBouncer;
pub use self::zookeeper::zookeeper_java;
use crate::certificates::Certificates;
use crate::port::ReservedPort;
use crate::process::{Process, read_log};
use crate::runtime::Flavor;
use crate::wait::wait_for_servers;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Store {
    /// MariaDB, or the server that `DISTLOCK_TEST_MYSQL_SERVER` names.
    MySql,
    Postgres,
    ZooKeeper,
    /// The `etcd` on the `PATH`, or the server that `DISTLOCK_TEST_ETCD_SERVER` names.
    Etcd,
}

/// How to run and inspect one kind of server.
trait ServerKind: Sync {
    /// Initializes a new, empty directory for the server.
    fn prepare(&self, env: &ServerEnv);

    /// The command that runs the server.
    fn command(&self, env: &ServerEnv) -> Command;

    /// Creates a space. It fails while the server is not ready.
    fn create_space(&self, env: &ServerEnv, name: &str) -> Result<(), String>;

    fn url(&self, hosts: &str, space: &str) -> String;

    /// One entry for each lock that the server has in the space.
    fn locks(&self, env: &ServerEnv, space: &str) -> Vec<String>;

    /// Runs SQL as the administrator, and returns the first column.
    fn sql(&self, _env: &ServerEnv, _space: &str, _statement: &str) -> Vec<String> {
        panic!("this store has no SQL")
    }

    /// The id of each session in the space.
    fn sessions(&self, _env: &ServerEnv, _space: &str) -> Vec<String> {
        panic!("this store does not list its sessions")
    }

    /// SQL that ends a session.
    fn kill(&self, _id: &str) -> String {
        panic!("this store does not end a session on request")
    }

    /// The signal that ends the server at once, with all of its processes.
    fn fatal_signal(&self) -> &'static str {
        "KILL"
    }
}

/// A server's port, directory and certificates, which stay the same when it restarts.
struct ServerEnv {
    port: ReservedPort,
    dir: TempDir,
    tls: Option<Certificates>,
}

impl ServerEnv {
    fn new(tls: Option<Certificates>) -> Self {
        Self {
            port: ReservedPort::for_server(),
            dir: tempfile::tempdir().expect("make the server's directory"),
            tls,
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn port(&self) -> u16 {
        self.port.address().port()
    }
}

/// A running server, which is stopped on drop.
struct Server {
    kind: &'static dyn ServerKind,
    process: Mutex<Option<Process>>,
    env: ServerEnv,
}

impl Server {
    fn start(store: Store, tls: Option<Certificates>) -> Arc<Self> {
        let server = Self {
            kind: match store {
                Store::MySql => &mysql::MySql,
                Store::Postgres => &postgres::Postgres,
                Store::ZooKeeper => &zookeeper::ZooKeeper,
                Store::Etcd => &etcd::Etcd,
            },
            process: Mutex::default(),
            env: ServerEnv::new(tls),
        };
        server.kind.prepare(&server.env);
        server.launch();
        Arc::new(server)
    }

    fn launch(&self) {
        let log_path = self.env.path("server.log");
        let log = File::create(&log_path).expect("create the server's log");
        let mut command = self.kind.command(&self.env);
        command.stderr(log.try_clone().expect("clone the log"));
        let spawned = Process::spawn(command.stdin(Stdio::null()).stdout(log));
        let mut process = spawned.unwrap_or_else(|error| missing(command.get_program(), error));
        wait_for_servers("the server is ready", || {
            let log = || read_log(&log_path);
            assert_eq!(process.exit_status(), None, "{INSTALL_HINT}\n{}", log());
            self.kind.create_space(&self.env, &new_name()).is_ok()
        });
        *self.process.lock().unwrap() = Some(process);
    }

    /// Arranges for the server to be killed, and its directory removed, when this process ends.
    ///
    /// A server in a `static` is never dropped. So a shell does the work once its standard input
    /// closes, which happens however this process ends. The returned handle keeps that input open.
    fn stop_at_exit(&self) -> Process {
        let pid = self.process.lock().unwrap().as_ref().map(Process::pid);
        let script = r#"read -r _; kill -s "$1" "$2"; sleep 1; rm -rf "$3""#;
        let mut shell = Command::new("sh");
        shell.args(["-c", script, "sh", self.kind.fatal_signal()]);
        shell.arg(pid.expect("the server runs").to_string());
        shell.arg(self.env.dir.path()).stdin(Stdio::piped());
        Process::spawn(shell.stdout(Stdio::null()).stderr(Stdio::null())).expect("run sh")
    }

    fn stop(&self) {
        if let Some(mut process) = self.process.lock().unwrap().take() {
            process.stop_with(self.kind.fatal_signal());
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Store {
    /// A space on the server that all tests of this process share. That server starts at its first
    /// use, and runs until the process ends.
    pub fn shared(self) -> Space {
        type Slot = Mutex<Option<(Arc<Server>, Process)>>;
        static SERVERS: [Slot; 4] = [const { Mutex::new(None) }; 4];
        let slot = SERVERS[self as usize].lock();
        let mut slot = slot.unwrap_or_else(PoisonError::into_inner);
        let (server, _) = slot.get_or_insert_with(|| {
            let server = Server::start(self, None);
            let stopper = server.stop_at_exit();
            (server, stopper)
        });
        let server = Arc::clone(server);
        drop(slot);
        Space::on(server)
    }

    /// A space on a server of its own, for a test that disturbs the server.
    pub fn alone(self) -> Space {
        Space::on(Server::start(self, None))
    }

    /// A space on a server of its own that offers TLS.
    pub fn with_tls(self, certificates: &Certificates) -> Space {
        Space::on(Server::start(self, Some(certificates.clone())))
    }
}

/// A database, a root node or a prefix, whose locks are separate from those of every other test.
pub struct Space {
    server: Arc<Server>,
    pub name: String,
}

impl Space {
    fn on(server: Arc<Server>) -> Self {
        let name = new_name();
        (server.kind.create_space(&server.env, &name)).expect("make a space");
        Self { server, name }
    }

    pub fn address(&self) -> SocketAddr {
        self.server.env.port.address()
    }

    pub fn url(&self) -> String {
        self.url_via(self.address())
    }

    /// The URL with other hosts, such as the address of a proxy.
    pub fn url_via(&self, hosts: impl ToString) -> String {
        self.server.kind.url(&hosts.to_string(), &self.name)
    }

    /// One entry for each lock that the server has in this space.
    pub fn locks(&self) -> Vec<String> {
        self.server.kind.locks(&self.server.env, &self.name)
    }

    /// Runs SQL as the administrator, and returns the first column.
    pub fn sql(&self, statement: &str) -> Vec<String> {
        (self.server.kind).sql(&self.server.env, &self.name, statement)
    }

    /// The ids of its SQL sessions.
    pub fn sessions(&self) -> Vec<String> {
        self.server.kind.sessions(&self.server.env, &self.name)
    }

    pub fn kill_sessions(&self) {
        for id in self.sessions() {
            self.sql(&self.server.kind.kill(&id));
        }
    }

    /// Kills the server, and starts it again on the same port and files.
    pub fn restart(&self) {
        assert_eq!(Arc::strong_count(&self.server), 1, "the server is shared");
        self.server.stop();
        self.server.launch();
    }
}

fn new_name() -> String {
    static SPACES: AtomicU32 = AtomicU32::new(0);
    format!("space{}", SPACES.fetch_add(1, Relaxed))
}

const INSTALL_HINT: &str =
    "These tests need real servers: run `scripts/test`, which installs them.";

fn missing(program: impl AsRef<Path>, error: impl std::fmt::Display) -> ! {
    panic!("cannot run {:?}: {error}. {INSTALL_HINT}", program.as_ref())
}

/// Runs a setup program to its end.
fn run(command: &mut Command) {
    let output = command.stdin(Stdio::null()).output();
    let output = output.unwrap_or_else(|error| missing(command.get_program(), error));
    let (out, err) = (output.stdout.escape_ascii(), output.stderr.escape_ascii());
    assert!(output.status.success(), "{command:?} failed: {out} {err}");
}

/// Runs `work` on a thread of its own, since the caller may be inside a runtime.
fn block_on<T: Send>(work: impl AsyncFnOnce() -> T + Send) -> T {
    let run = || Flavor::CurrentThread.runtime().block_on(work());
    let outcome = std::thread::scope(|scope| scope.spawn(run).join());
    outcome.expect("the request to the server panicked")
}
