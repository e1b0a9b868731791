//! A client that disconnects cancels a locked handler, but not the commit that the handler has sent.
//! `detach` and `lease.keep()` each keep the lock until that commit has ended.
//!
//! `cargo run --example disconnect`, with `DISTLOCK_URL` set to use a real store.

use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::routing::get;
use distlock::{Error, ErrorKind, Locker, distributed_lock};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, Notify};

/// A disconnect drops this body, which releases the lock during the commit.
#[distributed_lock(key = "order:7")]
async fn plain() -> Result<(), Error> {
    commit().await;
    Ok(())
}

/// This body is a task of its own, so it runs to its end with the lock.
#[distributed_lock(key = "order:7", detach)]
async fn detached() -> Result<(), Error> {
    commit().await;
    Ok(())
}

/// A disconnect drops this body too, but the task that it has spawned has a guard of its own.
#[distributed_lock(key = "order:7", lease = lease)]
async fn kept() -> Result<(), Error> {
    let guard = lease.keep();
    let task = tokio::spawn(async move {
        commit().await;
        drop(guard);
    });
    task.await.expect("the commit does not panic");
    Ok(())
}

// The rest of this file plays the database and the client.

static COMMIT_BEGAN: Notify = Notify::const_new();
static COMMIT_MAY_END: Notify = Notify::const_new();
/// Is locked for as long as the server has a handler's future.
static HANDLER: Mutex<()> = Mutex::const_new(());

/// A commit that has been sent goes on, whether or not anyone waits for it.
async fn commit() {
    let database = tokio::spawn(async {
        // This listens first, so that the signal for this commit cannot go to the next one.
        let may_end = COMMIT_MAY_END.notified();
        COMMIT_BEGAN.notify_one();
        may_end.await;
    });
    database.await.expect("the database does not panic");
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = std::env::var("DISTLOCK_URL").unwrap_or_else(|_| "memory://".into());
    let locker = Locker::connect(url).await?;
    distlock::set_global(locker.clone())?;
    let app = Router::new()
        .route("/plain", get(plain))
        .route("/detached", get(detached))
        .route("/kept", get(kept))
        .layer(from_fn(async |request: Request, next: Next| {
            let _running = HANDLER.lock().await;
            next.run(request).await
        }));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, app).into_future());

    for route in ["plain", "detached", "kept"] {
        let mut client = TcpStream::connect(address).await?;
        let request = format!("GET /{route} HTTP/1.1\r\nhost: shop\r\n\r\n");
        client.write_all(request.as_bytes()).await?;
        COMMIT_BEGAN.notified().await;
        drop(client);
        drop(HANDLER.lock().await);

        let during = state(&locker, Duration::ZERO).await?;
        COMMIT_MAY_END.notify_waiters();
        let after = state(&locker, Duration::from_secs(20)).await?;
        println!("{route}: the lock is {during} during the commit, and {after} after it");
    }
    Ok(())
}

/// Whether another caller can get the lock within `wait`.
async fn state(locker: &Locker, wait: Duration) -> Result<&'static str, Error> {
    match locker.lock("order:7").wait(wait).run(|_| async {}).await {
        Ok(()) => Ok("free"),
        Err(error) if error.kind() == ErrorKind::Busy => Ok("held"),
        Err(error) => Err(error),
    }
}
