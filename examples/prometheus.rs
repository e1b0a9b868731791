//! Serves the lock's metrics to Prometheus.
//!
//! ```sh
//! cargo run --example prometheus --features metrics
//! curl http://127.0.0.1:3000/claim/7 http://127.0.0.1:3000/metrics
//! ```

use std::env;
use std::time::Duration;

use axum::Router;
use axum::extract::Path;
use axum::routing::get;
use distlock::{Locker, distributed_lock};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::TcpListener;

// Every coupon counts under the one label template="coupon:<id>".
#[distributed_lock(key = "coupon:<id>", wait = "1s")]
async fn claim(Path(id): Path<u64>) -> Result<String, distlock::Error> {
    tokio::time::sleep(Duration::from_millis(20)).await;
    Ok(format!("claimed {id}\n"))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = env::var("DISTLOCK_URL").unwrap_or_else(|_| "memory://".into());
    distlock::set_global(Locker::connect(url).await?)?;
    let seconds = [0.001, 0.01, 0.1, 1.0, 10.0];
    let metrics = PrometheusBuilder::new().set_buckets(&seconds)?;
    let metrics = metrics.install_recorder()?;

    let app = Router::new()
        .route("/claim/{id}", get(claim))
        .route("/metrics", get(async move || metrics.render()));
    let address = env::var("LISTEN").unwrap_or_else(|_| "127.0.0.1:3000".into());
    let listener = TcpListener::bind(address).await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app).await?)
}
