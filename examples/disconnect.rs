//! A client that disconnects cancels a locked handler. This shows how to keep a commit inside the
//! lock anyway.
//!
//! ```sh
//! cargo run --example disconnect
//! ```

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::routing::get;
use distlock::{Error, Locker, distributed_lock};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;

/// Stands for a database: a commit that has been sent goes on, whether or not anyone waits for it.
#[derive(Default)]
struct Database {
    began: Notify,
    ended: Notify,
}

impl Database {
    async fn commit(self: Arc<Self>, name: &'static str, locker: Locker) {
        let commit = tokio::spawn(async move {
            self.began.notify_one();
            tokio::time::sleep(Duration::from_secs(1)).await;
            let is_locked = matches!(locker.status("order:7").await, Ok(Some(_)));
            let place = if is_locked { "inside" } else { "outside" };
            println!("{name}: the commit ended {place} the lock");
            self.ended.notify_one();
        });
        let _ = commit.await;
    }
}

#[distributed_lock(key = "order:7")]
async fn pay(database: Arc<Database>, name: &'static str) -> Result<(), Error> {
    database.commit(name, distlock::global()?.clone()).await;
    Ok(())
}

/// axum drops this future when the client disconnects, which releases the lock during the commit.
async fn awaited(State(database): State<Arc<Database>>) -> Result<(), Error> {
    pay(database, "awaited").await
}

/// A spawned task runs to its end, even if the request is dropped.
async fn spawned(State(database): State<Arc<Database>>) -> Result<(), Error> {
    let task = tokio::spawn(pay(database, "spawned"));
    task.await.expect("pay does not panic")
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    distlock::set_global(Locker::connect("memory://").await?)?;
    let database = Arc::<Database>::default();
    let app = Router::new()
        .route("/awaited", get(awaited))
        .route("/spawned", get(spawned));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, app.with_state(database.clone())).into_future());

    for route in ["awaited", "spawned"] {
        let mut client = TcpStream::connect(address).await?;
        let request = format!("GET /{route} HTTP/1.1\r\nhost: shop\r\n\r\n");
        client.write_all(request.as_bytes()).await?;
        database.began.notified().await;
        drop(client);
        database.ended.notified().await;
    }
    Ok(())
}
