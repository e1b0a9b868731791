//! One ZooKeeper server.

use std::process::Command;

use zookeeper_client::{Client, Error};

use super::{ServerEnv, ServerKind, block_on};

pub(super) struct ZooKeeper;

/// The manifest of Debian's jar lists the other jars that it needs.
const DEBIAN: &str = "/usr/share/java/zookeeper.jar";
const TICK_MS: &str = "250";

fn children(env: &ServerEnv, path: &str) -> Result<Vec<String>, Error> {
    block_on(async || {
        let hosts = env.port.address().to_string();
        let client = Client::connector()
            .with_fail_eagerly()
            .connect(&hosts)
            .await?;
        client.list_children(path).await
    })
}

pub(super) fn locks_under(env: &ServerEnv, root: &str) -> Vec<String> {
    match children(env, root) {
        Err(Error::NoNode) => Vec::new(),
        locks => locks.expect("list the root"),
    }
}

pub(super) fn configure(env: &ServerEnv, more: &str) {
    let (port, dir) = (env.port(), env.path("data"));
    let settings = format!(
        "clientPortAddress=127.0.0.1\nclientPort={port}\ndataDir={}\ntickTime={TICK_MS}\n\
         maxSessionTimeout=60000\nmaxClientCnxns=0\nadmin.enableServer=false\nforceSync=no\n\
         preAllocSize=1024\n{more}",
        dir.display()
    );
    std::fs::write(env.path("zoo.cfg"), settings).expect("write the settings");
}

/// `java`, with ZooKeeper on its class path, and with options that save CPU time at start-up.
pub fn zookeeper_java() -> Command {
    let jars = std::env::var_os("DISTLOCK_TEST_ZOOKEEPER_CLASSPATH");
    let mut command = Command::new("java");
    command.arg("-cp").arg(jars.unwrap_or(DEBIAN.into()));
    command.args([
        "-XX:+UseSerialGC",
        "-XX:TieredStopAtLevel=1",
        "-XX:-UsePerfData",
    ]);
    command
}

pub(super) fn command(env: &ServerEnv, class: &str) -> Command {
    let mut command = zookeeper_java();
    command.args([
        "-Xms64m",
        "-Xmx256m",
        "-Dznode.container.checkIntervalMs=500",
    ]);
    command.arg(format!("org.apache.zookeeper.server.{class}"));
    command.arg(env.path("zoo.cfg"));
    command
}

impl ServerKind for ZooKeeper {
    fn prepare(&self, env: &ServerEnv) {
        configure(env, "");
    }

    fn command(&self, env: &ServerEnv) -> Command {
        command(env, "ZooKeeperServerMain")
    }

    /// Only checks that the server is ready, since distlock creates the root node itself.
    fn create_space(&self, env: &ServerEnv, _name: &str) -> Result<(), String> {
        children(env, "/").map(drop).map_err(|it| it.to_string())
    }

    fn url(&self, hosts: &str, space: &str) -> String {
        format!("zookeeper://{hosts}/tests/{space}")
    }

    fn locks(&self, env: &ServerEnv, space: &str) -> Vec<String> {
        locks_under(env, &format!("/tests/{space}"))
    }
}
