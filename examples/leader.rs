//! Leader election: one candidate leads. If it loses its lease, it steps down and campaigns again.
//!
//! Start several candidates, and stop the leader with Ctrl-C:
//!
//! ```sh
//! DISTLOCK_URL=redis://127.0.0.1:6379 cargo run --example leader
//! ```

use std::convert::Infallible;
use std::time::Duration;

use distlock::{Error, ErrorKind, Locker, distributed_lock};

/// Waits to become the leader, and then works until the lease is lost, which cancels the body.
#[distributed_lock(key = "leader", ttl = "10s", wait = "forever", lease = lease)]
async fn lead() -> Result<Infallible, Error> {
    // Send the term with each write, so that the resource can refuse an earlier leader.
    let term = lease.fence().await?;
    println!("leading in term {term}");
    loop {
        // The leader's work goes here.
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Returns only an error that another campaign would meet too, such as a wrong password.
async fn campaign() -> Error {
    loop {
        println!("campaigning");
        let Err(error) = lead().await;
        match error.kind() {
            ErrorKind::Lost | ErrorKind::Unavailable => println!("stepping down: {error}"),
            _ => return error,
        }
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = std::env::var("DISTLOCK_URL").unwrap_or_else(|_| "memory://".into());
    distlock::set_global(Locker::builder(url).connect_lazy()?)?;

    // Ctrl-C drops the campaign, which releases the lock. So the next leader need not wait for the
    // `ttl` to pass.
    tokio::select! {
        biased;
        interrupted = tokio::signal::ctrl_c() => Ok(interrupted?),
        error = campaign() => Err(error.into()),
    }
}
