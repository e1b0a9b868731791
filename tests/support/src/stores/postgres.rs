//! A PostgreSQL server.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Command;

use tokio_postgres::{Config, NoTls, SimpleQueryMessage};

use super::{ServerEnv, ServerKind, block_on, run};

pub(super) struct Postgres;

pub(super) const NOBODY: u32 = 65534;
/// The password `secret`, hashed 16 times. The usual 4,096 take an unoptimized client so long that
/// each new connection delays its renewals.
const SECRET: &str = "SCRAM-SHA-256$16:ZGlzdGxvY2s=$\
    QAUHTbbqJzDz1IglppA1oQDW6zxp5H571+oBF4RFoq4=:QHVNHt2aLPABkre/1/FjsgRbT//0viBukSMglssBeZc=";

/// The command for one of PostgreSQL's programs. They refuse to run as root, so under root they run
/// as the user `nobody`, who then owns the directory `home`.
fn program(name: &str, env: &ServerEnv) -> Command {
    // Debian keeps the server off the `PATH`.
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten();
    let paths = versions
        .flatten()
        .map(|it| it.path().join("bin").join(name));
    let path = paths.filter(|path| path.exists()).max();
    let mut command = Command::new(path.unwrap_or(name.into()));
    if is_root(env) {
        command.uid(NOBODY).gid(NOBODY);
    }
    command.current_dir(env.path("home")).args(["-D", "data"]);
    command
}

pub(super) fn is_root(env: &ServerEnv) -> bool {
    env.dir.path().metadata().is_ok_and(|dir| dir.uid() == 0)
}

fn query(
    env: &ServerEnv,
    database: &str,
    statement: &str,
) -> Result<Vec<String>, tokio_postgres::Error> {
    block_on(async || {
        let mut config = Config::new();
        config.host_path(env.path("home")).port(env.port());
        let (client, connection) = config.user("admin").dbname(database).connect(NoTls).await?;
        tokio::spawn(connection);
        let messages = client.simple_query(statement).await?;
        let first = |message: &_| match message {
            SimpleQueryMessage::Row(row) => row.get(0).map(str::to_owned),
            _ => None,
        };
        Ok(messages.iter().filter_map(first).collect())
    })
}

impl ServerKind for Postgres {
    fn prepare(&self, env: &ServerEnv) {
        let own = |name: &str, mode| {
            let path = env.path(name);
            fs::set_permissions(&path, Permissions::from_mode(mode)).expect("set the mode");
            if is_root(env) && !name.is_empty() {
                chown(path, Some(NOBODY), Some(NOBODY)).expect("give the file away");
            }
        };
        fs::create_dir(env.path("home")).expect("make a directory");
        own("", 0o755);
        own("home", 0o700);
        let logins = ["--auth-local=trust", "--auth-host=scram-sha-256"];
        run(program("initdb", env)
            .args(["-U", "admin", "--no-sync", "--no-locale"])
            .args(logins));
        // This is in the file, and not on the command line, so that `ALTER SYSTEM` can undo it.
        let settings = env.path("home/data/postgresql.auto.conf");
        fs::write(settings, "fsync = off\n").expect("write the settings");
        if let Some(tls) = &env.tls {
            for (from, to) in [
                (tls.cert("server"), "home/data/server.crt"),
                (tls.key("server"), "home/data/server.key"),
                (tls.ca(), "home/data/root.crt"),
            ] {
                fs::copy(from, env.path(to)).expect("copy a PEM file");
                own(to, 0o600);
            }
        }
    }

    fn command(&self, env: &ServerEnv) -> Command {
        let mut command = program("postgres", env);
        command.args(["-h", "127.0.0.1", "-p", &env.port().to_string(), "-k"]);
        command.arg(env.path("home"));
        command.args(["--max-connections=300", "--shared-buffers=16MB"]);
        if env.tls.is_some() {
            command.args(["--ssl=on", "--ssl-ca-file=root.crt"]);
        }
        command
    }

    /// The user gets no privilege except to log in.
    fn create_space(&self, env: &ServerEnv, name: &str) -> Result<(), String> {
        let run = |statement: String| query(env, "postgres", &statement);
        let made = run(format!("CREATE USER {name} PASSWORD '{SECRET}'"))
            .and_then(|_| run(format!("CREATE DATABASE {name}")));
        made.map(drop).map_err(|error| error.to_string())
    }

    fn url(&self, hosts: &str, space: &str) -> String {
        format!("postgres://{space}:secret@{hosts}/{space}")
    }

    fn locks(&self, env: &ServerEnv, space: &str) -> Vec<String> {
        // The exclusive locks with two keys only identify distlock's sessions.
        let statement = "SELECT objid FROM pg_locks JOIN pg_database ON oid = database \
                         WHERE locktype = 'advisory' AND datname = current_database() \
                         AND NOT (objsubid = 2 AND mode = 'ExclusiveLock')";
        self.sql(env, space, statement)
    }

    fn sql(&self, env: &ServerEnv, space: &str, statement: &str) -> Vec<String> {
        query(env, space, statement).expect(statement)
    }

    fn sessions(&self, env: &ServerEnv, space: &str) -> Vec<String> {
        let statement = format!("SELECT pid FROM pg_stat_activity WHERE usename = '{space}'");
        self.sql(env, space, &statement)
    }

    fn kill(&self, id: &str) -> String {
        format!("SELECT pg_terminate_backend({id})")
    }

    fn fatal_signal(&self) -> &'static str {
        "QUIT"
    }
}
