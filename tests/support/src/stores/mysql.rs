//! A MariaDB or MySQL server.

use std::ffi::OsString;
use std::process::Command;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, OptsBuilder, Row};

use super::{ServerEnv, ServerKind, block_on, run};

pub(super) struct MySql;

/// The path of MySQL's `mysqld`, to run that in place of MariaDB.
fn mysql_binary() -> Option<OsString> {
    std::env::var_os("DISTLOCK_TEST_MYSQL_SERVER")
}

fn base_command(program: OsString, env: &ServerEnv) -> Command {
    let mut command = Command::new(program);
    command.arg("--no-defaults");
    command.arg(format!("--datadir={}", env.path("data").display()));
    // A server that starts deletes every temporary table in this directory, even another server's.
    command.arg(format!("--tmpdir={}", env.dir.path().display()));
    command.args(["--innodb-buffer-pool-size=16M", "--innodb-doublewrite=0"]);
    command
}

fn query(env: &ServerEnv, statement: &str) -> Result<Vec<String>, mysql_async::Error> {
    block_on(async || {
        let socket = env.path("socket").display().to_string();
        let options = OptsBuilder::default().user(Some("root"));
        let mut connection = Conn::new(options.socket(Some(socket))).await?;
        let rows: Vec<Row> = connection.query(statement).await?;
        connection.disconnect().await?;
        Ok(rows.iter().filter_map(|row| row.get(0)).collect())
    })
}

impl ServerKind for MySql {
    fn prepare(&self, env: &ServerEnv) {
        match mysql_binary() {
            Some(mysqld) => {
                run(base_command(mysqld, env).args(["--initialize-insecure", "--user=root"]))
            }
            None => run(base_command("mariadb-install-db".into(), env)
                .args(["--auth-root-authentication-method=normal", "--skip-test-db"])
                .arg("--innodb-log-file-size=4M")),
        }
    }

    fn command(&self, env: &ServerEnv) -> Command {
        let mut command = base_command(mysql_binary().unwrap_or("mariadbd".into()), env);
        // It refuses to run as root unless it is told to, and ignores this for anyone else.
        command.args([
            "--user=root",
            "--bind-address=127.0.0.1",
            "--max-connections=500",
        ]);
        command.arg(format!("--port={}", env.port()));
        command.arg(format!("--socket={}", env.path("socket").display()));
        match mysql_binary() {
            Some(_) => command.args(["--mysqlx=off", "--skip-log-bin"]),
            None => command.args([
                "--plugin-load-add=metadata_lock_info",
                "--innodb-log-file-size=4M",
            ]),
        };
        if let Some(tls) = &env.tls {
            command.arg(format!("--ssl-ca={}", tls.ca()));
            command.arg(format!("--ssl-cert={}", tls.cert("server")));
            command.arg(format!("--ssl-key={}", tls.key("server")));
        }
        command
    }

    /// The user gets only the one privilege that lets it connect to its database.
    fn create_space(&self, env: &ServerEnv, name: &str) -> Result<(), String> {
        let user = format!("'{name}'@'%' IDENTIFIED BY 'secret'");
        let grant = format!("GRANT SHOW VIEW ON {name}.* TO '{name}'@'%'");
        let made = query(
            env,
            &format!("CREATE DATABASE {name}; CREATE USER {user}; {grant}"),
        );
        made.map(drop).map_err(|error| error.to_string())
    }

    /// Named locks belong to the whole server, so only a prefix keeps spaces apart.
    fn url(&self, hosts: &str, space: &str) -> String {
        format!("mysql://{space}:secret@{hosts}/{space}?prefix={space}:")
    }

    fn locks(&self, env: &ServerEnv, space: &str) -> Vec<String> {
        let held = match mysql_binary() {
            Some(_) => {
                "(SELECT object_name AS name, processlist_id AS id \
                 FROM performance_schema.metadata_locks \
                 JOIN performance_schema.threads ON thread_id = owner_thread_id)"
            }
            None => {
                "(SELECT table_schema AS name, thread_id AS id \
                 FROM information_schema.metadata_lock_info)"
            }
        };
        let statement = format!(
            "SELECT name FROM {held} AS held JOIN information_schema.processlist USING (id) \
             WHERE user = '{space}' AND name LIKE 'dl1:%'"
        );
        self.sql(env, space, &statement)
    }

    fn sql(&self, env: &ServerEnv, _space: &str, statement: &str) -> Vec<String> {
        match query(env, statement) {
            // The session that was to be killed has ended by itself.
            Err(mysql_async::Error::Server(error)) if error.code == 1094 => Vec::new(),
            reply => reply.expect(statement),
        }
    }

    fn sessions(&self, env: &ServerEnv, space: &str) -> Vec<String> {
        let all = "SELECT id FROM information_schema.processlist";
        self.sql(env, space, &format!("{all} WHERE user = '{space}'"))
    }

    fn kill(&self, id: &str) -> String {
        format!("KILL {id}")
    }
}
