//! Measures the memory and the threads of this process.

use anyhow::{Context, Result};
use tokio::task::JoinHandle;

pub fn resident_bytes() -> Result<f64> {
    let stats = memory_stats::memory_stats().context("this system does not report memory use")?;
    Ok(stats.physical_mem as f64)
}

/// The number of threads, or "unknown" on systems other than Linux.
pub fn threads() -> String {
    std::fs::read_dir("/proc/self/task").map_or("unknown".into(), |tasks| tasks.count().to_string())
}

/// Spawns `count` tasks that hold no lock, and returns the bytes that each uses with its handle.
/// The tasks are returned too, and must be kept so that their memory is not reused.
pub fn bare_task_bytes<F>(
    count: usize,
    task: impl Fn() -> F,
) -> Result<(f64, Vec<JoinHandle<F::Output>>)>
where
    F: Future<Output: Send> + Send + 'static,
{
    let before = resident_bytes()?;
    let tasks = (0..count).map(|_| tokio::spawn(task())).collect();
    Ok(((resident_bytes()? - before) / count as f64, tasks))
}
