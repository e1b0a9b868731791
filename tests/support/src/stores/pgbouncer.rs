//! PgBouncer, a connection pooler for PostgreSQL.

use std::fs::{self, File, Permissions};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use super::postgres::{NOBODY, is_root};
use super::{INSTALL_HINT, ServerEnv, Space, missing};
use crate::process::{Process, read_log};
use crate::wait::wait_for_servers;

/// A PgBouncer in front of one space. It is stopped on drop.
pub struct PgBouncer {
    _process: Process,
    env: ServerEnv,
}

impl PgBouncer {
    /// `settings` are further lines for the section `[pgbouncer]`.
    pub fn start(space: &Space, pool_mode: &str, pool_size: usize, settings: &str) -> Self {
        let env = ServerEnv::new(None);
        let (name, server_port, port) = (&space.name, space.address().port(), env.port());
        let configuration = format!(
            "[databases]\n{name} = host=127.0.0.1 port={server_port}\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
             auth_type = md5\nauth_file = users.txt\n\
             pool_mode = {pool_mode}\ndefault_pool_size = {pool_size}\n{settings}\n"
        );
        let users = format!("\"{name}\" \"secret\"\n");
        let share = |file| fs::set_permissions(env.path(file), Permissions::from_mode(0o755));
        share("").expect("set the mode");
        for (file, text) in [("pgbouncer.ini", configuration), ("users.txt", users)] {
            fs::write(env.path(file), text).expect("write the settings");
            share(file).expect("set the mode");
        }

        // Debian keeps it in sbin, which is not on every user's `PATH`.
        let debian = Some("/usr/sbin/pgbouncer").filter(|path| Path::new(path).exists());
        let mut command = Command::new(debian.unwrap_or("pgbouncer"));
        // It refuses to run as root.
        if is_root(&env) {
            command.uid(NOBODY).gid(NOBODY);
        }
        let log_path = env.path("pgbouncer.log");
        command.arg("pgbouncer.ini").current_dir(env.path(""));
        command.stderr(File::create(&log_path).expect("create the pooler's log"));
        let spawned = Process::spawn(command.stdin(Stdio::null()));
        let mut process = spawned.unwrap_or_else(|error| missing("pgbouncer", error));
        wait_for_servers("PgBouncer is ready", || {
            let log = || read_log(&log_path);
            assert_eq!(process.exit_status(), None, "{INSTALL_HINT}\n{}", log());
            TcpStream::connect(env.port.address()).is_ok()
        });
        Self {
            _process: process,
            env,
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.env.port.address()
    }
}
