//! A coupon service that does not oversell, however many instances of it run.
//!
//! It starts even while Redis is down. On SIGTERM or Ctrl-C it stops accepting connections, lets the
//! running requests finish, and leaves no lock behind.
//!
//! ```sh
//! redis-cli set coupon:7:stock 100
//! REDIS_URL=redis://127.0.0.1:6379 LISTEN=127.0.0.1:3000 cargo run --example coupon_service
//! curl 'http://127.0.0.1:3000/api/v1/coupon/add?coupon_id=7'
//! ```

use std::env;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response, Result};
use axum::routing::get;
use distlock::{Locker, distributed_lock};
use redis::aio::{ConnectionManager, ConnectionManagerConfig};
use redis::{AsyncCommands, RedisError};
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

#[derive(Deserialize)]
struct Claim {
    coupon_id: u64,
}

// With distlock's `axum` feature a lock error is a response: 409 when busy, 503 in an outage.
// `detach` keeps the lock until the stock is written, even if the client disconnects.
#[distributed_lock(key = "coupon:<coupon_id>", ttl = "30s", wait = "5s", detach)]
async fn add_coupon(
    State(mut redis): State<ConnectionManager>,
    Query(Claim { coupon_id }): Query<Claim>,
) -> Result<(StatusCode, String)> {
    let key = format!("coupon:{coupon_id}:stock");
    let stock: Option<u64> = redis.get(&key).await.map_err(store_failed)?;
    Ok(match stock {
        None => (StatusCode::NOT_FOUND, "no such coupon\n".into()),
        Some(0) => (StatusCode::GONE, "sold out\n".into()),
        Some(stock) => {
            let left = stock - 1;
            let () = redis.set(&key, left).await.map_err(store_failed)?;
            (StatusCode::OK, format!("claimed, {left} left\n"))
        }
    })
}

fn store_failed(error: RedisError) -> Response {
    eprintln!("cannot use the stock: {error}");
    StatusCode::INTERNAL_SERVER_ERROR.into_response()
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = env::var("REDIS_URL")
        .ok()
        .context("set REDIS_URL, such as redis://127.0.0.1:6379")?;
    // While Redis is down, a request gets its 503 after a second, and not after its whole `wait`.
    let locker = Locker::builder(&url)
        .outage_wait(Duration::from_secs(1))
        .connect_lazy()?;
    distlock::set_global(locker.clone())?;
    let config = ConnectionManagerConfig::new().set_response_timeout(Some(Duration::from_secs(20)));
    let redis = ConnectionManager::new_lazy_with_config(redis::Client::open(url)?, config)?;

    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let stop = async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };

    let app = Router::new()
        .route("/api/v1/coupon/add", get(add_coupon))
        .with_state(redis);
    let address = env::var("LISTEN").unwrap_or_else(|_| "127.0.0.1:3000".into());
    let listener = TcpListener::bind(address).await?;
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, app)
        .with_graceful_shutdown(stop)
        .await?;

    // Every client has its response. This waits for the bodies whose clients have disconnected.
    println!("draining");
    let held = locker.drain(Duration::from_secs(25)).await;
    anyhow::ensure!(held == 0, "{held} locks are left to expire");
    Ok(())
}
