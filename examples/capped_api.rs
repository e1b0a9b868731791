//! A semaphore: an outside API that allows three calls at once, across all instances.
//!
//! `cargo run --example capped_api`, with `DISTLOCK_URL` set to use a real store.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use distlock::{Locker, distributed_lock};
use futures_util::future::try_join_all;

static IN_FLIGHT: AtomicUsize = AtomicUsize::new(0);

/// Returns how many calls were under way, itself included.
#[distributed_lock(key = "api:<vendor>", permits = 3, wait = "30s")]
async fn call(vendor: &str) -> anyhow::Result<usize> {
    let in_flight = IN_FLIGHT.fetch_add(1, SeqCst) + 1;
    tokio::time::sleep(Duration::from_millis(300)).await;
    IN_FLIGHT.fetch_sub(1, SeqCst);
    Ok(in_flight)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = std::env::var("DISTLOCK_URL").unwrap_or_else(|_| "memory://".into());
    distlock::set_global(Locker::connect(url).await?)?;

    let seen = try_join_all((0..12).map(|_| call("geocoder"))).await?;
    let most = seen.iter().max().unwrap_or(&0);
    println!("{} calls, at most {most} at once", seen.len());
    Ok(())
}
