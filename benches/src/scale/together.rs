//! Measures callers that do not conflict, beside the same number of callers on distinct keys.

use std::time::{Duration, Instant};

use anyhow::Result;
use distlock::{Guard, LockRequest, Locker};
use futures_util::future::try_join_all;

use crate::proxy::Proxy;
use crate::server::Server;
use crate::stats::median;
use crate::table::{self, number, whole};

pub const TITLE: &str = "Callers that do not conflict, +5 ms";
pub const COLUMNS: &str = "callers or keys | distinct keys ms | readers of one key | permits of one semaphore | one `lock_all`";

const ROUNDS: usize = 5;

pub async fn run(size: usize, server: &Server) -> Result<()> {
    let proxy = Proxy::start(server.address(), Duration::from_millis(5))?;
    let builder = Locker::builder(format!("redis://{}", proxy.address));
    let locker = builder.wait(Duration::MAX).connect().await?;
    let keys = Vec::from_iter((0..size).map(|n| format!("key:{n}")));
    let cases: [&dyn Fn() -> Vec<LockRequest>; 4] = [
        &|| keys.iter().map(|key| locker.lock(key)).collect(),
        &|| keys.iter().map(|_| locker.lock("r").shared()).collect(),
        &|| Vec::from_iter(keys.iter().map(|_| locker.lock("p").permits(size))),
        &|| vec![locker.lock_all(&keys)],
    ];

    let mut millis = cases.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for (requests, millis) in cases.iter().zip(&mut millis) {
            millis.push(time_until_all_are_held(requests()).await?.as_secs_f64() * 1e3);
        }
    }
    let [distinct, others @ ..] = millis.map(median);
    let mut cells = vec![whole(size as f64), number(distinct)];
    cells.extend(others.map(|millis| format!("{}×", number(millis / distinct))));
    table::row(&cells);
    Ok(())
}

/// Each request runs in a task of its own. The locks are released afterwards.
async fn time_until_all_are_held(requests: Vec<LockRequest>) -> Result<Duration> {
    let began = Instant::now();
    let tasks = (requests.into_iter()).map(|request| tokio::spawn(request.into_future()));
    let guards: Result<Vec<Guard>, _> = try_join_all(tasks).await?.into_iter().collect();
    let time = began.elapsed();
    try_join_all(guards?.into_iter().map(Guard::release)).await?;
    Ok(time)
}
