//! MariaDB, or MySQL itself.

use std::ffi::OsString;
use std::process::Command;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, OptsBuilder, Row};

use super::{Recipe, Site, block_on, run};

pub(super) struct MySql;

/// The path of MySQL's `mysqld`, to run that in place of MariaDB.
fn oracles() -> Option<OsString> {
    std::env::var_os("DISTLOCK_TEST_MYSQL_SERVER")
}

fn basic(program: OsString, site: &Site) -> Command {
    let mut command = Command::new(program);
    command.arg("--no-defaults");
    command.arg(format!("--datadir={}", site.path("data").display()));
    // A server that starts deletes every temporary table that it finds there, even another's.
    command.arg(format!("--tmpdir={}", site.dir.path().display()));
    command.args(["--innodb-buffer-pool-size=16M", "--innodb-doublewrite=0"]);
    command
}

fn query(site: &Site, statement: &str) -> Result<Vec<String>, mysql_async::Error> {
    block_on(async || {
        let socket = site.path("socket").display().to_string();
        let options = OptsBuilder::default().user(Some("root"));
        let mut connection = Conn::new(options.socket(Some(socket))).await?;
        let rows: Vec<Row> = connection.query(statement).await?;
        connection.disconnect().await?;
        Ok(rows.iter().filter_map(|row| row.get(0)).collect())
    })
}

impl Recipe for MySql {
    fn prepare(&self, site: &Site) {
        match oracles() {
            Some(mysqld) => run(basic(mysqld, site).args(["--initialize-insecure", "--user=root"])),
            None => run(basic("mariadb-install-db".into(), site)
                .args(["--auth-root-authentication-method=normal", "--skip-test-db"])
                .arg("--innodb-log-file-size=4M")),
        }
    }

    fn command(&self, site: &Site) -> Command {
        let mut command = basic(oracles().unwrap_or("mariadbd".into()), site);
        // It refuses to run as root unless it is told to, and ignores this for anyone else.
        command.args([
            "--user=root",
            "--bind-address=127.0.0.1",
            "--max-connections=500",
        ]);
        command.arg(format!("--port={}", site.port()));
        command.arg(format!("--socket={}", site.path("socket").display()));
        match oracles() {
            Some(_) => command.args(["--mysqlx=off", "--skip-log-bin"]),
            None => command.args([
                "--plugin-load-add=metadata_lock_info",
                "--innodb-log-file-size=4M",
            ]),
        };
        if let Some(tls) = &site.tls {
            command.arg(format!("--ssl-ca={}", tls.ca()));
            command.arg(format!("--ssl-cert={}", tls.cert("server")));
            command.arg(format!("--ssl-key={}", tls.key("server")));
        }
        command
    }

    /// The user has no right but to enter its database.
    fn make_space(&self, site: &Site, name: &str) -> Result<(), String> {
        let user = format!("'{name}'@'%' IDENTIFIED BY 'secret'");
        let grant = format!("GRANT SHOW VIEW ON {name}.* TO '{name}'@'%'");
        let made = query(
            site,
            &format!("CREATE DATABASE {name}; CREATE USER {user}; {grant}"),
        );
        made.map(drop).map_err(|error| error.to_string())
    }

    /// Named locks belong to the whole server, so only a prefix keeps spaces apart.
    fn url(&self, hosts: &str, space: &str) -> String {
        format!("mysql://{space}:secret@{hosts}/{space}?prefix={space}:")
    }

    fn locks(&self, site: &Site, space: &str) -> Vec<String> {
        let held = match oracles() {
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
        self.sql(site, space, &statement)
    }

    fn sql(&self, site: &Site, _space: &str, statement: &str) -> Vec<String> {
        match query(site, statement) {
            // The session that was to be killed has ended by itself.
            Err(mysql_async::Error::Server(error)) if error.code == 1094 => Vec::new(),
            answer => answer.expect(statement),
        }
    }

    fn sessions(&self, site: &Site, space: &str) -> Vec<String> {
        let all = "SELECT id FROM information_schema.processlist";
        self.sql(site, space, &format!("{all} WHERE user = '{space}'"))
    }

    fn kill(&self, id: &str) -> String {
        format!("KILL {id}")
    }
}
