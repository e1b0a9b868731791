//! Measures what a waiter costs the server when many `Locker`s queue for one key.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use distlock::Locker;
use distlock_test_support::waiters_reach;
use tokio::task::JoinSet;

use crate::server::Server;
use crate::table::{self, number, whole};

pub const TITLE: &str = "`Locker`s waiting on one key";
pub const COLUMNS: &str =
    "waiters | body ms | served | seconds | commands each | Redis CPU µs each";

/// A waiter that has not been served by then counts as not served.
const LIMIT: Duration = Duration::from_secs(40);

pub async fn run(size: usize, server: &mut Server) -> Result<()> {
    // Each `Locker` has two connections.
    let clients = 2 * size + 100;
    rlimit::increase_nofile_limit(clients as u64)?;
    let () = server.query(&["CONFIG", "SET", "maxclients", &clients.to_string()])?;
    let mut lockers = Vec::new();
    for _ in 0..size {
        let locker = Locker::connect(server.url()).await?;
        // This opens the second connection, so that connecting is not measured.
        locker.status("hot").await?;
        lockers.push(locker);
    }
    for body in [Duration::ZERO, Duration::from_millis(2)] {
        serve_all(&lockers, body, server).await?;
    }
    Ok(())
}

/// Queues a call of each `Locker` behind a holder, releases the key, and prints the row.
async fn serve_all(lockers: &[Locker], body: Duration, server: &mut Server) -> Result<()> {
    let holder = distlock::global()?;
    let guard = holder.lock("hot").await?;
    let (usage, began) = (server.usage()?, Instant::now());
    let mut calls = JoinSet::new();
    for locker in lockers {
        let request = locker.lock("hot").wait(LIMIT);
        calls.spawn(request.run(move |_| async move {
            if !body.is_zero() {
                tokio::time::sleep(body).await;
            }
        }));
    }
    waiters_reach(holder, "hot", lockers.len()).await;
    guard.release().await?;
    let served = calls.join_all().await.iter().flatten().count();

    let (usage, size) = (server.usage_since(&usage)?, lockers.len() as f64);
    table::row(&[
        whole(size),
        body.as_millis().to_string(),
        whole(served as f64),
        number(began.elapsed().as_secs_f64()),
        number(usage.commands / size),
        number(usage.cpu_seconds * 1e6 / size),
    ]);
    ensure!(served == lockers.len(), "some waiters were not served");
    Ok(())
}
