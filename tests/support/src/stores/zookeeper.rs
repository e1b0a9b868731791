//! One ZooKeeper server.

use std::process::Command;

use zookeeper_client::{Client, Error};

use super::{Recipe, Site, block_on};

pub(super) struct ZooKeeper;

/// Debian's jar names the others that it needs.
const DEBIAN: &str = "/usr/share/java/zookeeper.jar";
const TICK_MS: &str = "250";

fn children(site: &Site, path: &str) -> Result<Vec<String>, Error> {
    block_on(async || {
        let hosts = site.port.address().to_string();
        let client = Client::connector()
            .with_fail_eagerly()
            .connect(&hosts)
            .await?;
        client.list_children(path).await
    })
}

pub(super) fn locks_under(site: &Site, root: &str) -> Vec<String> {
    match children(site, root) {
        Err(Error::NoNode) => Vec::new(),
        locks => locks.expect("list the root"),
    }
}

pub(super) fn configure(site: &Site, more: &str) {
    let (port, dir) = (site.port(), site.path("data"));
    let settings = format!(
        "clientPortAddress=127.0.0.1\nclientPort={port}\ndataDir={}\ntickTime={TICK_MS}\n\
         maxSessionTimeout=60000\nmaxClientCnxns=0\nadmin.enableServer=false\nforceSync=no\n\
         preAllocSize=1024\n{more}",
        dir.display()
    );
    std::fs::write(site.path("zoo.cfg"), settings).expect("write the settings");
}

/// `java`, with ZooKeeper on its class path.
pub fn zookeeper_java() -> Command {
    let jars = std::env::var_os("DISTLOCK_TEST_ZOOKEEPER_CLASSPATH");
    let mut command = Command::new("java");
    command.arg("-cp").arg(jars.unwrap_or(DEBIAN.into()));
    command
}

pub(super) fn command(site: &Site, class: &str) -> Command {
    let mut command = zookeeper_java();
    command.args(["-Xmx256m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]);
    command.args(["-XX:-UsePerfData", "-Dznode.container.checkIntervalMs=500"]);
    command.arg(format!("org.apache.zookeeper.server.{class}"));
    command.arg(site.path("zoo.cfg"));
    command
}

impl Recipe for ZooKeeper {
    fn prepare(&self, site: &Site) {
        configure(site, "");
    }

    fn command(&self, site: &Site) -> Command {
        command(site, "ZooKeeperServerMain")
    }

    /// distlock makes its root itself.
    fn make_space(&self, site: &Site, _name: &str) -> Result<(), String> {
        children(site, "/").map(drop).map_err(|it| it.to_string())
    }

    fn url(&self, hosts: &str, space: &str) -> String {
        format!("zookeeper://{hosts}/tests/{space}")
    }

    fn locks(&self, site: &Site, space: &str) -> Vec<String> {
        locks_under(site, &format!("/tests/{space}"))
    }
}
