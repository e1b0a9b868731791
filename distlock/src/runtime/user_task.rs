//! Runs a future of the user's where it cannot stop a renewal.
//!
//! Each future is polled on a thread of its own, so one that blocks delays no other. Its timers, its
//! sockets and the tasks that it spawns belong to a second runtime, which lasts as long as the process.
//! So a client that the future uses, such as one for HTTP, can keep its connections for the next call.
//! That runtime has one thread, so a spawned task that blocks does delay the other futures.

use std::io;

use once_cell::sync::OnceCell;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use super::thread::start_runtime;

/// Returns the output of `future`, or `None` if it panicked. If the caller stops waiting, `future` is
/// dropped at its next await.
pub(crate) async fn run<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> io::Result<Option<T>> {
    let (mut sender, output) = oneshot::channel();
    spawn(async move {
        tokio::select! {
            biased;
            () = sender.closed() => {}
            output = future => drop(sender.send(output)),
        }
    })?;
    Ok(output.await.ok())
}

/// Starts `future`, and does not wait for it.
pub(crate) fn spawn(future: impl Future<Output = ()> + Send + 'static) -> io::Result<()> {
    static HANDLE: OnceCell<Handle> = OnceCell::new();
    const NAME: &str = "distlock-login";
    let start = || start_runtime(NAME, Builder::new_current_thread(), |_| {});
    let runtime = HANDLE.get_or_try_init(start)?;
    let thread = std::thread::Builder::new().name(NAME.to_owned());
    thread.spawn(move || runtime.block_on(future)).map(drop)
}
