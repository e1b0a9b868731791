//! Locks many distinct keys once each, and checks that neither side keeps memory for them.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use distlock::distributed_lock;
use tokio::task::JoinSet;

use super::keys_left;
use super::process::resident_bytes;
use crate::server::Server;
use crate::table::{self, number, whole};

pub const TITLE: &str = "Distinct keys, each locked once";
pub const COLUMNS: &str = "keys | seconds | process KiB before | after | Redis KiB before | after | Redis keys before | after";

const TASKS: usize = 256;

/// These keys are locked before the first reading, so that buffers and scripts are in place.
const WARM_UP_KEYS: usize = 50_000;

/// The growth that is put down to the allocator. A leak of the smallest allocation for each of a
/// million keys would be eight times as much.
const TOLERANCE_BYTES: f64 = 2.0 * 1024.0 * 1024.0;

#[distributed_lock(key = "churn:<id>")]
async fn lock_once(id: usize) -> Result<(), distlock::Error> {
    Ok(())
}

pub async fn run(size: usize, server: &mut Server) -> Result<()> {
    lock_each(size..size + WARM_UP_KEYS).await?;
    let (process, redis, keys) = memory_and_keys(server).await?;
    let began = Instant::now();
    lock_each(0..size).await?;
    let seconds = began.elapsed().as_secs_f64();
    let (process_after, redis_after, keys_after) = memory_and_keys(server).await?;

    let mut cells = vec![whole(size as f64), number(seconds)];
    cells.extend([process, process_after, redis, redis_after].map(|bytes| whole(bytes / 1024.0)));
    cells.extend([keys.to_string(), keys_after.to_string()]);
    table::row(&cells);
    ensure!(
        process_after - process < TOLERANCE_BYTES,
        "the process kept memory"
    );
    ensure!(redis_after - redis < TOLERANCE_BYTES, "Redis kept memory");
    Ok(())
}

async fn lock_each(ids: Range<usize>) -> Result<()> {
    let mut tasks = JoinSet::new();
    for task in 0..TASKS {
        let ids = ids.clone().skip(task).step_by(TASKS);
        tasks.spawn(async move {
            for id in ids {
                lock_once(id).await?;
            }
            anyhow::Ok(())
        });
    }
    tasks.join_all().await.into_iter().collect()
}

/// Returns the bytes that this process uses, the bytes that Redis uses, and the keys in Redis.
async fn memory_and_keys(server: &mut Server) -> Result<(f64, f64, usize)> {
    // Redis shrinks its tables and buffers in the background.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let keys = keys_left(server).await?;
    Ok((resident_bytes()?, server.info("used_memory")?, keys))
}
