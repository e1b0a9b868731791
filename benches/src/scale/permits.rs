//! Measures what a permit costs on `redlock://`, where each permit has an index of its own.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use distlock::{Guard, Locker};
use futures_util::future::try_join_all;

use crate::server::Server;
use crate::table::{self, number, whole};

pub const TITLE: &str = "All the permits of one semaphore on `redlock://`, one after another";
pub const COLUMNS: &str = "permits | acquire µs each | Redis CPU µs each";

pub async fn run(size: usize, server: &mut Server, binary: &Path) -> Result<()> {
    let others = [Server::start(binary)?, Server::start(binary)?];
    let hosts = [&*server, &others[0], &others[1]].map(|it| it.address().to_string());
    let builder = Locker::builder(format!("redlock://{}", hosts.join(",")));
    // The `ttl` is so long that no renewal is measured.
    let locker = builder.ttl(Duration::from_secs(3600)).connect().await?;

    let (usage, began) = (server.usage()?, Instant::now());
    let mut guards = Vec::new();
    for _ in 0..size {
        guards.push(locker.lock("pool").permits(size).await?);
    }
    let micros_each = |seconds: f64| number(seconds * 1e6 / size as f64);
    table::row(&[
        whole(size as f64),
        micros_each(began.elapsed().as_secs_f64()),
        micros_each(server.usage_since(&usage)?.cpu_seconds),
    ]);
    try_join_all(guards.into_iter().map(Guard::release)).await?;
    Ok(())
}
