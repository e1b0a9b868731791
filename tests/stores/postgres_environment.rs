//! libpq's environment variables and files. Each case runs in a child process, while this one holds the
//! key. So a child that finds the key busy has reached the same server and database.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;

use distlock::Guard;
use distlock_test_support::{Certificates, Space, Store, builder, with_option};
use tempfile::TempDir;

use crate::fixture::*;

const URL_VARIABLE: &str = "DISTLOCK_TEST_POSTGRES_URL";

const SAME_LOCK: &str = "busy, held by";

#[tokio::test]
#[ignore = "the other tests run it in a child process"]
async fn child() {
    let Ok(url) = std::env::var(URL_VARIABLE) else {
        return;
    };
    let outcome = async {
        let locker = builder(&url).connect().await?;
        locker.lock(KEY).wait(Duration::ZERO).await
    };
    println!("{}", outcome.await.expect_err("the key is held"));
}

struct Fixture {
    _held: Guard,
    space: Space,
    home: TempDir,
}

impl Fixture {
    async fn new(space: Space) -> Self {
        Self {
            _held: connect(&space.url()).await.lock(KEY).await.unwrap(),
            space,
            home: tempfile::tempdir().unwrap(),
        }
    }

    /// Writes a private file in the child's home directory, and returns its path.
    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.home.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
        path.display().to_string()
    }

    /// `variables` is a list of `NAME=value`, with a space between them.
    #[track_caller]
    fn assert_says(&self, url: &str, variables: &str, expected: &str) {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args([
            "postgres_environment::child",
            "--exact",
            "--ignored",
            "--nocapture",
        ]);
        child.env_clear().env("HOME", self.home.path());
        child.envs(variables.split(' ').filter_map(|it| it.split_once('=')));
        let output = child.env(URL_VARIABLE, url).output().unwrap();
        let said = String::from_utf8_lossy(&output.stdout);
        assert!(said.contains(expected), "{output:?}");
        assert!(!said.contains("secret"), "{said}");
    }
}

#[tokio::test]
async fn variables_fill_in_what_the_url_leaves_out() {
    let it = Fixture::new(Store::Postgres.shared()).await;
    let (url, name, port) = (it.space.url(), &it.space.name, it.space.address().port());
    let all = format!("PGHOST=127.0.0.1 PGPORT={port} PGUSER={name} PGPASSWORD=secret");
    it.assert_says("postgres://", &all, SAME_LOCK);
    it.assert_says(
        "postgres:///",
        &format!("{all} PGDATABASE=nowhere"),
        "\"nowhere\"",
    );
    it.assert_says(
        &format!("postgres://127.0.0.1:{port}/{name}"),
        &all,
        SAME_LOCK,
    );
    let others = "PGHOST=/nowhere PGPORT=1 PGUSER=x PGDATABASE=x PGPASSWORD=x PGAPPNAME=x";
    it.assert_says(&url, others, SAME_LOCK);

    let file = format!("password_file={}", it.write("password", "secret"));
    let from_file = with_option(&url.replace(":secret", ""), &file);
    it.assert_says(&from_file, "PGPASSWORD=wrong", SAME_LOCK);

    for variable in [
        "PGSSLMODE=require",
        "PGSSLMODE=yes",
        "PGREQUIRESSL=1",
        "PGCHANNELBINDING=require",
        "PGREQUIREAUTH=md5",
        "PGGSSENCMODE=require",
        "PGCONNECT_TIMEOUT=soon",
        "PGOPTIONS=--no_such_setting=1",
    ] {
        let (name, _) = variable.split_once('=').unwrap();
        it.assert_says(&url, variable, &format!("environment variable {name}"));
    }
    it.assert_says(
        &with_option(&url, "sslmode=prefer"),
        "PGSSLMODE=require",
        SAME_LOCK,
    );
}

#[tokio::test]
async fn no_variable_moves_the_locks_of_a_url_with_a_host() {
    let it = Fixture::new(Store::Postgres.shared()).await;
    let (name, port) = (&it.space.name, it.space.address().port());
    let (no_port, by_name) = (
        it.space.url_via("127.0.0.1"),
        it.space.url_via(format!("localhost:{port}")),
    );
    let no_database = format!("postgres://{name}:secret@127.0.0.1:{port}");
    let no_user = format!("postgres://127.0.0.1:{port}?password=secret");
    it.write(".pg_service.conf", format!("[locks]\nport={port}\n"));
    for (url, variable, remedy) in [
        (
            &no_port,
            &*format!("PGPORT={port}"),
            &*format!("port={port} in the URL"),
        ),
        (&no_port, "PGSERVICE=locks", "PGSERVICE would move"),
        (&by_name, "PGHOSTADDR=127.0.0.1", "hostaddr=<address>"),
        (&by_name, "PGOPTIONS=endpoint=other", "PGOPTIONS would move"),
        (
            &no_database,
            "PGDATABASE=postgres",
            &format!("dbname={name} (to stay)"),
        ),
        (
            &no_user,
            &format!("PGUSER={name}"),
            &format!("or dbname={name}"),
        ),
    ] {
        it.assert_says(url, variable, remedy);
    }

    // These lead to the same place as the URL alone, or the URL has made the choice.
    it.assert_says(&no_database, &format!("PGDATABASE={name}"), SAME_LOCK);
    it.assert_says(
        &it.space.url(),
        "PGHOSTADDR=127.0.0.1 PGSERVICE=locks",
        SAME_LOCK,
    );
    it.assert_says(
        &with_option(&by_name, "hostaddr="),
        "PGHOSTADDR=127.0.0.1",
        SAME_LOCK,
    );
    it.assert_says(&with_option(&no_port, "service=locks"), "", SAME_LOCK);
}

#[tokio::test]
async fn a_service_comes_between_the_url_and_the_variables() {
    let it = Fixture::new(Store::Postgres.shared()).await;
    let (name, port) = (&it.space.name, it.space.address().port());
    let services = format!(
        "[broken]\npasword=secret\n\n[locks]\n# A comment.\nhost=127.0.0.1\nport={port}\n\
         user={name}\n  password=secret \r\ndbname=nowhere\n[later]\nsslmode=require\n"
    );
    let file = format!(
        "PGSERVICEFILE={}",
        it.write("etc/pg_service.conf", services)
    );
    let directory = format!("PGSYSCONFDIR={}/etc", it.home.path().display());
    let url = format!("postgres:///{name}?service=locks");
    it.assert_says(&url, &format!("{file} PGUSER=x PGPASSWORD=x"), SAME_LOCK);
    it.assert_says(&url, &directory, SAME_LOCK);
    it.assert_says(
        "postgres://",
        &format!("{file} PGSERVICE=locks"),
        "\"nowhere\"",
    );
    it.assert_says(&url, "", "is not defined");
    it.assert_says(
        &with_option(&it.space.url(), "service=broken"),
        &file,
        "line 2",
    );
}

#[tokio::test]
async fn a_missing_password_is_looked_up_in_the_password_file() {
    let it = Fixture::new(Store::Postgres.shared()).await;
    let (name, port) = (&it.space.name, it.space.address().port());
    it.space
        .sql(&format!("ALTER ROLE {name} PASSWORD 'a:secret'"));
    let url = it.space.url().replace(":secret", "");
    it.assert_says(&url, "", "password missing");
    let lines = format!(
        "#*:*:*:*:wrong\n*:1:*:*:wrong\n\\*:*:*:*:wrong\n*:*:*\n\
         127.0.0.1:{port}:*:{name}:a\\:secret:rest\r\n*:*:*:*:wrong\n"
    );
    let named = it.write("passwords", &lines);
    it.assert_says(
        &with_option(&url, &format!("passfile={named}")),
        "",
        SAME_LOCK,
    );
    it.assert_says(&url, &format!("PGPASSFILE={named}"), SAME_LOCK);
    let default = it.write(".pgpass", &lines);
    it.assert_says(&url, "", SAME_LOCK);
    it.assert_says(&url, "PGPASSWORD=wrong", "authentication failed");
    fs::set_permissions(default, Permissions::from_mode(0o644)).unwrap();
    it.assert_says(&url, "", "chmod 600");
}

#[tokio::test]
async fn the_password_and_service_files_may_have_a_byte_order_mark_and_have_a_size_limit() {
    let it = Fixture::new(Store::Postgres.shared()).await;
    let without_password = it.space.url().replace(":secret", "");
    let with_service = with_option(&without_password, "service=locks");
    for (name, text, url) in [
        (".pgpass", "*:*:*:*:secret\n", &without_password),
        (
            ".pg_service.conf",
            "[locks]\npassword=secret\n",
            &with_service,
        ),
    ] {
        it.write(name, format!("\u{feff}{text}"));
        it.assert_says(url, "", SAME_LOCK);
        it.write(name, format!("{text}{}", "#".repeat(16 << 20)));
        it.assert_says(url, "", "is over the limit of 16384 KiB");
    }
}

#[tokio::test]
async fn the_default_tls_files_are_used() {
    let (tls, other) = (Certificates::generate(), Certificates::generate());
    let it = Fixture::new(Store::Postgres.with_tls(&tls)).await;
    let url = |options| with_option(&it.space.url(), options);
    let install = |name, from| it.write(&format!(".postgresql/{name}"), fs::read(from).unwrap());
    it.assert_says(&url(""), "PGSSLMODE=verify-full", "certificate");
    let trusted = format!("PGSSLMODE=verify-full PGSSLROOTCERT={}", tls.ca());
    it.assert_says(&url(""), &trusted, SAME_LOCK);
    it.assert_says(
        &url("sslrootcert=system"),
        "PGSSLMODE=disable",
        "turns TLS off",
    );

    install("root.crt", other.ca());
    it.assert_says(&url("sslmode=require"), "", "root.crt");
    it.assert_says(&url(""), "", SAME_LOCK);
    install("root.crt", tls.ca());
    it.assert_says(&url("sslmode=verify-full"), "", SAME_LOCK);

    install("postgresql.crt", tls.cert("client"));
    it.assert_says(&url(""), "", SAME_LOCK);
    it.assert_says(&url("sslmode=verify-full"), "", SAME_LOCK);
    it.assert_says(&url("sslcertmode=require"), "", "postgresql.crt");
    it.assert_says(&url("sslcertmode=disable"), "", SAME_LOCK);
    install("postgresql.key", tls.key("client"));
    it.assert_says(&url("sslcertmode=require"), "", SAME_LOCK);

    it.write(".postgresql/root.crl", "");
    it.assert_says(&url("sslmode=verify-full"), "", "revocation list");
    it.assert_says(&url("sslmode=verify-full&sslcrl="), "", SAME_LOCK);
}
