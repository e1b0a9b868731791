//! The stores whose locks belong to a session. They are slow to start, so tests can share a server,
//! each in a space of its own.

mod ensemble;
mod mysql;
mod postgres;
mod zookeeper;

use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tempfile::TempDir;

pub use self::ensemble::Ensemble;
pub use self::zookeeper::zookeeper_java;
use crate::certificates::Certificates;
use crate::port::ReservedPort;
use crate::process::{Process, read_log};
use crate::runtime::Flavor;
use crate::wait::until_agreed;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Store {
    /// MariaDB, or the server that `DISTLOCK_TEST_MYSQL_SERVER` names.
    MySql,
    Postgres,
    ZooKeeper,
}

/// What differs between the servers.
trait Recipe: Sync {
    /// Fills a new directory.
    fn prepare(&self, site: &Site);
    fn command(&self, site: &Site) -> Command;
    /// Makes a space, and fails while the server is not ready.
    fn make_space(&self, site: &Site, name: &str) -> Result<(), String>;
    fn url(&self, hosts: &str, space: &str) -> String;
    fn locks(&self, site: &Site, space: &str) -> Vec<String>;

    /// Runs SQL as the administrator, and answers with the first column.
    fn sql(&self, _site: &Site, _space: &str, _statement: &str) -> Vec<String> {
        panic!("this store has no SQL")
    }

    /// The id of each session in the space.
    fn sessions(&self, _site: &Site, _space: &str) -> Vec<String> {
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

struct Site {
    port: ReservedPort,
    dir: TempDir,
    tls: Option<Certificates>,
}

impl Site {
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
    recipe: &'static dyn Recipe,
    process: Mutex<Option<Process>>,
    site: Site,
}

impl Server {
    fn start(store: Store, tls: Option<Certificates>) -> Arc<Self> {
        let server = Self {
            recipe: match store {
                Store::MySql => &mysql::MySql,
                Store::Postgres => &postgres::Postgres,
                Store::ZooKeeper => &zookeeper::ZooKeeper,
            },
            process: Mutex::default(),
            site: Site::new(tls),
        };
        server.recipe.prepare(&server.site);
        server.launch();
        Arc::new(server)
    }

    fn launch(&self) {
        let log_path = self.site.path("server.log");
        let log = File::create(&log_path).expect("create the server's log");
        let mut command = self.recipe.command(&self.site);
        command.stderr(log.try_clone().expect("clone the log"));
        let spawned = Process::spawn(command.stdin(Stdio::null()).stdout(log));
        let mut process = spawned.unwrap_or_else(|error| missing(command.get_program(), error));
        until_agreed("the server is ready", || {
            let log = || read_log(&log_path);
            assert_eq!(process.exit_status(), None, "{HINT}\n{}", log());
            self.recipe.make_space(&self.site, &new_name()).is_ok()
        });
        *self.process.lock().unwrap() = Some(process);
    }

    fn stop(&self) {
        if let Some(mut process) = self.process.lock().unwrap().take() {
            process.stop_with(self.recipe.fatal_signal());
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Store {
    /// A space on a server that lives for as long as any test uses it.
    pub fn shared(self) -> Space {
        static SERVERS: [Mutex<Weak<Server>>; 3] = [const { Mutex::new(Weak::new()) }; 3];
        let slot = SERVERS[self as usize].lock();
        let mut slot = slot.unwrap_or_else(PoisonError::into_inner);
        let server = slot.upgrade().unwrap_or_else(|| Server::start(self, None));
        *slot = Arc::downgrade(&server);
        drop(slot);
        Space::on(server)
    }

    /// A space on a server of its own, for a test that disturbs the server.
    pub fn alone(self) -> Space {
        Space::on(Server::start(self, None))
    }

    /// The same, where the server offers TLS.
    pub fn with_tls(self, certificates: &Certificates) -> Space {
        Space::on(Server::start(self, Some(certificates.clone())))
    }
}

/// A database, or a root node, whose locks meet no other test's.
pub struct Space {
    server: Arc<Server>,
    pub name: String,
}

impl Space {
    fn on(server: Arc<Server>) -> Self {
        let name = new_name();
        (server.recipe.make_space(&server.site, &name)).expect("make a space");
        Self { server, name }
    }

    pub fn address(&self) -> SocketAddr {
        self.server.site.port.address()
    }

    pub fn url(&self) -> String {
        self.url_via(self.address())
    }

    /// For a client that goes through a proxy.
    pub fn url_via(&self, hosts: impl ToString) -> String {
        self.server.recipe.url(&hosts.to_string(), &self.name)
    }

    /// What the server has for single keys.
    pub fn locks(&self) -> Vec<String> {
        self.server.recipe.locks(&self.server.site, &self.name)
    }

    /// Runs SQL as the administrator, and answers with the first column.
    pub fn sql(&self, statement: &str) -> Vec<String> {
        (self.server.recipe).sql(&self.server.site, &self.name, statement)
    }

    /// The ids of its SQL sessions.
    pub fn sessions(&self) -> Vec<String> {
        self.server.recipe.sessions(&self.server.site, &self.name)
    }

    pub fn kill_sessions(&self) {
        for id in self.sessions() {
            self.sql(&self.server.recipe.kill(&id));
        }
    }

    /// Kills the server, and starts it again on the same port and files.
    pub fn restart(&self) {
        self.server.stop();
        self.server.launch();
    }
}

fn new_name() -> String {
    static SPACES: AtomicU32 = AtomicU32::new(0);
    format!("space{}", SPACES.fetch_add(1, Relaxed))
}

const HINT: &str = "These tests need real servers: run `scripts/test`, which installs them.";

fn missing(program: impl AsRef<Path>, error: impl std::fmt::Display) -> ! {
    panic!("cannot run {:?}: {error}. {HINT}", program.as_ref())
}

/// Runs a setup program to its end.
fn run(command: &mut Command) {
    let output = command.stdin(Stdio::null()).output();
    let output = output.unwrap_or_else(|error| missing(command.get_program(), error));
    let (out, err) = (output.stdout.escape_ascii(), output.stderr.escape_ascii());
    assert!(output.status.success(), "{command:?} failed: {out} {err}");
}

/// On a thread of its own, since the caller may be inside a runtime.
fn block_on<T: Send>(work: impl AsyncFnOnce() -> T + Send) -> T {
    let run = || Flavor::CurrentThread.runtime().block_on(work());
    let outcome = std::thread::scope(|scope| scope.spawn(run).join());
    outcome.expect("the request to the server panicked")
}
