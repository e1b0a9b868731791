//! Holds many locks at once, through several renewals, and checks that none is lost.

use std::future::ready;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use distlock::{Guard, distributed_lock};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinHandle;

use super::process::{bare_task_bytes, resident_bytes, threads};
use crate::server::Server;
use crate::table::{self, number, whole};

pub const TITLE: &str = "Locks held at once: a task each, through the attribute";
pub const GUARDS_TITLE: &str = "The same as guards in a list";
pub const COLUMNS: &str = "locks | ttl s | lost | connections | threads | bare task B | lock B | acquire µs each | release µs each | Redis CPU % | client CPU %";

/// The `ttl` is 3 s, or as much longer as keeps the renewals at 100,000 a second.
pub fn ttl(size: usize) -> Duration {
    Duration::from_micros(30 * size as u64).max(Duration::from_secs(3))
}

/// The most requests in flight at once. Without a limit, the measured memory would be that of the
/// burst of acquires and not that of the held locks.
const IN_FLIGHT: u32 = 256;

/// Reports that the lock is acquired by dropping the permit, and holds it until `end` is closed.
#[distributed_lock(key = "held:<id>")]
async fn hold(
    id: usize,
    in_flight_permit: OwnedSemaphorePermit,
    end: &Semaphore,
) -> Result<(), distlock::Error> {
    drop(in_flight_permit);
    let _ = end.acquire().await;
    Ok(())
}

/// The same function without the attribute.
async fn hold_nothing(
    _id: usize,
    in_flight_permit: OwnedSemaphorePermit,
    end: &Semaphore,
) -> Result<(), distlock::Error> {
    drop(in_flight_permit);
    let _ = end.acquire().await;
    Ok(())
}

/// Holds each lock in its own task, through the attribute.
pub async fn run(size: usize, server: &mut Server) -> Result<()> {
    static END: Semaphore = Semaphore::const_new(0);
    let none = Arc::new(Semaphore::new(0));
    let bare = || {
        let permit = none.clone().try_acquire_many_owned(0);
        hold_nothing(0, permit.expect("it is never closed"), &END)
    };
    let (task_bytes, _bare_tasks) = bare_task_bytes(size, bare)?;
    let acquire = async || {
        let in_flight = Arc::new(Semaphore::new(IN_FLIGHT as usize));
        let mut tasks = Vec::with_capacity(size);
        for id in 0..size {
            tasks.push(tokio::spawn(hold(
                id,
                in_flight.clone().acquire_owned().await?,
                &END,
            )));
        }
        drop(in_flight.acquire_many(IN_FLIGHT).await?);
        Ok(tasks)
    };
    let release = async |tasks: Vec<JoinHandle<_>>| {
        END.close();
        let outcomes = stream::iter(tasks).then(|task| task);
        outcomes
            .filter(|outcome| ready(!matches!(outcome, Ok(Ok(())))))
            .count()
            .await
    };
    measure(size, server, task_bytes, acquire, release).await
}

/// Holds the locks as a list of guards.
pub async fn run_guards(size: usize, server: &mut Server) -> Result<()> {
    let locker = distlock::global()?;
    let lock = |id| locker.lock(format!("held:{id}")).into_future();
    let acquire = async || {
        Ok(stream::iter(0..size)
            .map(lock)
            .buffered(IN_FLIGHT as usize)
            .try_collect()
            .await?)
    };
    let release = async |guards: Vec<Guard>| {
        let outcomes = stream::iter(guards)
            .map(Guard::release)
            .buffered(IN_FLIGHT as usize);
        outcomes
            .filter(|outcome| ready(outcome.is_err()))
            .count()
            .await
    };
    measure(size, server, 0.0, acquire, release).await
}

/// Incurs the one-time costs before memory is measured: code pages, a connection and its buffers.
async fn warm_up() -> Result<()> {
    let locker = distlock::global()?;
    let call = |id| {
        let request = locker.lock(format!("warm-up:{id}")).ttl(ttl(0));
        request.run(|_| tokio::time::sleep(ttl(0) / 2))
    };
    try_join_all((0..IN_FLIGHT).map(call)).await?;
    Ok(())
}

/// Acquires, holds and releases `size` locks, and prints the row. `task_bytes` is subtracted from
/// the memory of each lock. `release` returns how many locks were lost.
async fn measure<T>(
    size: usize,
    server: &mut Server,
    task_bytes: f64,
    acquire: impl AsyncFnOnce() -> Result<T>,
    release: impl AsyncFnOnce(T) -> usize,
) -> Result<()> {
    warm_up().await?;
    let memory = resident_bytes()?;
    let micros_each = |since: Instant| number(since.elapsed().as_secs_f64() * 1e6 / size as f64);
    let began = Instant::now();
    let held = acquire().await?;
    let acquire = micros_each(began);
    let (usage, cpu) = (server.usage()?, cpu_time::ProcessTime::now());
    let hold = ttl(size) + Duration::from_secs(7);
    tokio::time::sleep(hold).await;
    let (usage, cpu) = (server.usage_since(&usage)?, cpu.elapsed());
    let lock_bytes = (resident_bytes()? - memory) / size as f64 - task_bytes;
    let connections = server.info::<usize>("connected_clients")? - 1;
    let (threads, on_server) = (threads(), server.query::<usize>(&["DBSIZE"])?);

    let began = Instant::now();
    let lost = release(held).await.max(size.saturating_sub(on_server));
    table::row(&[
        whole(size as f64),
        ttl(size).as_secs().to_string(),
        lost.to_string(),
        connections.to_string(),
        threads,
        whole(task_bytes),
        whole(lock_bytes),
        acquire,
        micros_each(began),
        number(100.0 * usage.cpu_seconds / hold.as_secs_f64()),
        number(100.0 * cpu.div_duration_f64(hold)),
    ]);
    ensure!(lost == 0, "{lost} locks were lost");
    Ok(())
}
