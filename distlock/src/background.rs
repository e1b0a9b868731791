//! The library's one thread. It renews leases and finishes releases, so that neither depends on an
//! application runtime, which may be blocked, idle or gone.

use once_cell::sync::OnceCell;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinHandle;

use crate::error::{Error, Result};

pub(crate) fn runtime() -> Result<&'static Handle> {
    static HANDLE: OnceCell<Handle> = OnceCell::new();
    HANDLE
        .get_or_try_init(start)
        .map_err(|cause| Error::unavailable("cannot start the lease thread").because(cause))
}

fn start() -> std::io::Result<Handle> {
    // Built on its own thread: dropping a runtime inside the caller's, on failure, would panic.
    let (started, handle) = std::sync::mpsc::channel();
    let serve = move || match Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => {
            let _ = started.send(Ok(runtime.handle().clone()));
            runtime.block_on(std::future::pending::<()>());
        }
        Err(error) => drop(started.send(Err(error))),
    };
    std::thread::Builder::new()
        .name("distlock".to_owned())
        .spawn(serve)?;
    handle.recv().map_err(std::io::Error::other)?
}

/// Runs `work` on the library's thread. It goes on to its end even if the caller stops waiting.
pub(crate) async fn run<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    joined(runtime()?.spawn(work)).await
}

pub(crate) async fn joined<T>(task: JoinHandle<Result<T>>) -> Result<T> {
    let outcome = task.await;
    outcome.map_err(|cause| Error::unavailable("the lease thread failed").because(cause))?
}

/// A pause for a future that may be polled on after its first runtime is gone.
pub(crate) async fn sleep(pause: std::time::Duration) {
    if let Ok(timer) = runtime().map(|runtime| {
        let _inside = runtime.enter();
        tokio::time::sleep(pause)
    }) {
        timer.await;
    }
}

/// Gives up on `request` after `patience`, by a timer like that of [`sleep`].
#[cfg(any(feature = "mysql", feature = "postgres", feature = "zookeeper"))]
pub(crate) async fn within<T>(
    patience: std::time::Duration,
    server: &str,
    request: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        answer = request => answer,
        () = sleep(patience) => Err(Error::silent(server, patience)),
    }
}
