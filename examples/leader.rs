//! Leader election: one candidate leads, and steps down when its lease is lost.
//!
//! `cargo run --example leader`, with `DISTLOCK_URL` set to use a real store.

use std::time::Duration;

use distlock::{Locker, distributed_lock};

// `max_hold` simulates an outage. A real leader leaves it out, and calls this in a loop.
#[distributed_lock(key = "leader", wait = "forever", max_hold = "1s", on_lost = "finish", lease = lease)]
async fn lead(name: &str) -> anyhow::Result<()> {
    println!("{name} leads, in term {}", lease.fence().await?);
    let work = async {
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! {
        // Check for the loss first, so that no work is done after it. By the time a stalled leader
        // resumes, another may lead.
        biased;
        () = lease.lost() => println!("{name} steps down"),
        () = work => {}
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let url = std::env::var("DISTLOCK_URL").unwrap_or_else(|_| "memory://".into());
    distlock::set_global(Locker::connect(url).await?)?;

    for candidate in ["north", "south"].map(lead).map(tokio::spawn) {
        candidate.await??;
    }
    Ok(())
}
