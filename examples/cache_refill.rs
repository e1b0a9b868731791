//! A cache refill: however many requests miss, on however many instances, one of them computes the
//! value and all of them get it.
//!
//! ```sh
//! REDIS_URL=redis://127.0.0.1:6379 LISTEN=127.0.0.1:3000 cargo run --example cache_refill
//! curl --parallel --parallel-immediate 'http://127.0.0.1:3000/report/7?request=[1-150]'
//! ```

use std::env;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use distlock::{Error, ErrorKind, Locker, distributed_lock};
use redis::AsyncCommands;
use redis::aio::{ConnectionManager, ConnectionManagerConfig};
use tokio::net::TcpListener;

/// A hit takes no lock. After a miss, the request either gets the lock or reads the cache again.
async fn read_or_refill(mut cache: ConnectionManager, id: u64) -> Result<String> {
    loop {
        if let Some(report) = cache.get(format!("report:{id}")).await? {
            return Ok(report);
        }
        match refill(cache.clone(), id).await {
            Err(error) if error.downcast_ref().map(Error::kind) == Some(ErrorKind::Busy) => {}
            result => return result,
        }
    }
}

// The `wait` is short, so that the waiters leave the queue and read the new value in parallel.
// `detach` finishes the refill even if its own client disconnects, and `max_hold` ends one that hangs.
#[distributed_lock(key = "report:<id>", wait = "250ms", max_hold = "1m", detach)]
async fn refill(mut cache: ConnectionManager, id: u64) -> Result<String> {
    let key = format!("report:{id}");
    // The previous holder may have stored the value since this request missed.
    if let Some(report) = cache.get(&key).await? {
        return Ok(report);
    }
    let report = compute(id).await;
    let () = cache.set_ex(&key, &report, 600).await?;
    Ok(report)
}

/// Stands for an expensive query.
async fn compute(id: u64) -> String {
    println!("computing report {id}");
    tokio::time::sleep(Duration::from_secs(1)).await;
    format!("report {id}\n")
}

async fn report(
    State(cache): State<ConnectionManager>,
    Path(id): Path<u64>,
) -> Result<String, StatusCode> {
    read_or_refill(cache, id).await.map_err(|error| {
        eprintln!("cannot serve report {id}: {error:#}");
        StatusCode::SERVICE_UNAVAILABLE
    })
}

#[tokio::main]
async fn main() -> Result<()> {
    let url = env::var("REDIS_URL")
        .ok()
        .context("set REDIS_URL, such as redis://127.0.0.1:6379")?;
    distlock::set_global(Locker::connect(&url).await?)?;
    let config = ConnectionManagerConfig::new().set_response_timeout(Some(Duration::from_secs(20)));
    let cache = ConnectionManager::new_with_config(redis::Client::open(url)?, config).await?;

    let app = Router::new().route("/report/{id}", get(report));
    let address = env::var("LISTEN").unwrap_or_else(|_| "127.0.0.1:3000".into());
    let listener = TcpListener::bind(address).await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app.with_state(cache)).await?)
}
