//! Measures the cost of many tasks that wait for a key which another `Locker` holds.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use distlock::{Locker, distributed_lock};
use distlock_test_support::waiters_reach;

use super::process::{bare_task_bytes, resident_bytes};
use crate::server::Server;
use crate::table::{self, number, whole};

pub const TITLE: &str = "Tasks waiting on one key";
pub const COLUMNS: &str = "waiters | commands in 4 s | the same, 1 waiter | bare task B | waiter B | queue µs each | cancel µs each";

const COUNTING_PERIOD: Duration = Duration::from_secs(4);

#[distributed_lock(key = "hot", wait = "forever")]
async fn wait() -> Result<(), distlock::Error> {
    Ok(())
}

pub async fn run(size: usize, server: &mut Server) -> Result<()> {
    let holder = Locker::connect(server.url()).await?;
    // The `ttl` is so long that no renewal is counted among the waiters' commands.
    let guard = holder.lock("hot").ttl(Duration::from_secs(600)).await?;
    let micros_each = |since: Instant| number(since.elapsed().as_secs_f64() * 1e6 / size as f64);

    let mut tasks = vec![tokio::spawn(wait())];
    waiters_reach(&holder, "hot", 1).await;
    // The waiter polls periodically. Counting from just after a poll would stop just before
    // another, and so count one poll too few.
    tokio::time::sleep(Duration::from_millis(250)).await;
    let commands_with_one = commands(server).await?;

    let (task_bytes, _bare_tasks) = bare_task_bytes(size, std::future::pending::<()>)?;
    let (memory, began) = (resident_bytes()?, Instant::now());
    tasks.extend((1..size).map(|_| tokio::spawn(wait())));
    waiters_reach(distlock::global()?, "hot", size).await;
    let queue = micros_each(began);
    let commands_with_all = commands(server).await?;
    let waiter_bytes = (resident_bytes()? - memory) / size as f64 - task_bytes;

    // Cancel in a random order, so that a linear search of the wait queue would show in the time.
    fastrand::shuffle(&mut tasks);
    let began = Instant::now();
    tasks.iter().for_each(|task| task.abort());
    for task in tasks {
        ensure!(
            task.await.is_err_and(|error| error.is_cancelled()),
            "a waiter did not wait"
        );
    }
    table::row(&[
        whole(size as f64),
        whole(commands_with_all),
        whole(commands_with_one),
        whole(task_bytes),
        whole(waiter_bytes),
        queue,
        micros_each(began),
    ]);
    Ok(guard.release().await?)
}

/// Counts the commands that the server executes in one [`COUNTING_PERIOD`].
async fn commands(server: &mut Server) -> Result<f64> {
    let before = server.usage()?;
    tokio::time::sleep(COUNTING_PERIOD).await;
    Ok(server.usage_since(&before)?.commands)
}
