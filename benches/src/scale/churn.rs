//! What many distinct keys leave behind.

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
/// Locked before the first reading, so that buffers and scripts are in place.
const WARM_UP_KEYS: usize = 50_000;
/// The allocator's noise. One allocation left for each of a million keys is eight times as much.
const SLACK_BYTES: f64 = 2.0 * 1024.0 * 1024.0;

#[distributed_lock(key = "churn:<id>")]
async fn touch(id: usize) -> Result<(), distlock::Error> {
    Ok(())
}

pub async fn run(size: usize, server: &mut Server) -> Result<()> {
    touch_all(size..size + WARM_UP_KEYS).await?;
    let (process, redis, keys) = footprint(server).await?;
    let began = Instant::now();
    touch_all(0..size).await?;
    let seconds = began.elapsed().as_secs_f64();
    let (process_after, redis_after, keys_after) = footprint(server).await?;

    let mut cells = vec![whole(size as f64), number(seconds)];
    cells.extend([process, process_after, redis, redis_after].map(|bytes| whole(bytes / 1024.0)));
    cells.extend([keys.to_string(), keys_after.to_string()]);
    table::row(&cells);
    ensure!(
        process_after - process < SLACK_BYTES,
        "the process kept memory"
    );
    ensure!(redis_after - redis < SLACK_BYTES, "Redis kept memory");
    Ok(())
}

async fn touch_all(ids: Range<usize>) -> Result<()> {
    let mut tasks = JoinSet::new();
    for task in 0..TASKS {
        let ids = ids.clone().skip(task).step_by(TASKS);
        tasks.spawn(async move {
            for id in ids {
                touch(id).await?;
            }
            anyhow::Ok(())
        });
    }
    tasks.join_all().await.into_iter().collect()
}

async fn footprint(server: &mut Server) -> Result<(f64, f64, usize)> {
    // Redis shrinks its tables and buffers in the background.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let keys = keys_left(server).await?;
    Ok((resident_bytes()?, server.info("used_memory")?, keys))
}
