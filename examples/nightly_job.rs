//! A job that every instance's scheduler fires, and that runs once.
//!
//! `cargo run --example nightly_job`, with `DISTLOCK_URL` set to use a real store.

use std::time::Duration;

use distlock::{Error, ErrorKind, Locker, distributed_lock};

// `min_hold` is above the difference between the instances' clocks, and below the job's period.
#[distributed_lock(key = "job:invoices", min_hold = "50s", wait = "0s", or_else = skipped)]
async fn send_invoices(instance: u32) {
    println!("instance {instance} sends the invoices");
}

fn skipped(error: Error) {
    match error.kind() {
        ErrorKind::Busy => println!("skipped: another instance has it"),
        _ => eprintln!("the job may not have run: {error}"),
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = std::env::var("DISTLOCK_URL").unwrap_or_else(|_| "memory://".into());
    distlock::set_global(Locker::connect(url).await?)?;

    for instance in 1..=3 {
        send_invoices(instance).await;
        // The next instance's clock is behind, so it fires when the job is already done.
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}
