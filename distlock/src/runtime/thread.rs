//! The library's one thread. It renews leases and finishes releases, so that neither depends on an
//! application runtime, which may be blocked, idle or gone.
//!
//! No code of the user's runs on it, since that could block or panic. Wakers are kept away by
//! `wakers`, distlock's own events by `logging`, and the events of the stores' drivers here.

use std::cell::{Cell, OnceCell as LocalOnceCell};
use std::future::poll_fn;
use std::sync::OnceLock;
use std::task::{Poll, RawWakerVTable, Waker};

use once_cell::sync::OnceCell;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinHandle;
use tracing::dispatcher::{self, DefaultGuard, Dispatch};
use tracing::subscriber::NoSubscriber;

use crate::types::error::{Error, Result};

thread_local! {
    static IS_CURRENT: Cell<bool> = const { Cell::new(false) };
    static NO_SUBSCRIBER: LocalOnceCell<DefaultGuard> = const { LocalOnceCell::new() };
}

/// What the wakers of all tokio tasks have in common.
static TASK_WAKERS: OnceLock<&'static RawWakerVTable> = OnceLock::new();

/// Whether this is the library's thread.
pub(crate) fn is_current() -> bool {
    IS_CURRENT.get()
}

/// Whether `waker` is that of a tokio task, which only puts the task on its runtime's queue.
pub(crate) fn is_task_waker(waker: &Waker) -> bool {
    (TASK_WAKERS.get()).is_some_and(|&vtable| std::ptr::eq(vtable, waker.vtable()))
}

pub(crate) fn runtime() -> Result<&'static Handle> {
    static HANDLE: OnceCell<Handle> = OnceCell::new();
    HANDLE
        .get_or_try_init(start)
        .map_err(|cause| Error::unavailable("cannot start the lease thread").with_source(cause))
}

fn start() -> std::io::Result<Handle> {
    // Built on its own thread: dropping a runtime inside the caller's, on failure, would panic.
    let (started, handle) = std::sync::mpsc::channel();
    let mut builder = Builder::new_current_thread();
    builder.enable_all().on_thread_unpark(hide_subscriber);
    let serve = move || match builder.build() {
        Ok(runtime) => {
            IS_CURRENT.set(true);
            hide_subscriber();
            runtime.spawn(poll_fn(|cx| {
                Poll::Ready(TASK_WAKERS.set(cx.waker().vtable()))
            }));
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

/// Discards what other crates log on this thread. It waits until the user has set a subscriber,
/// because `tracing` stops passing events to the `log` crate once any thread has one.
fn hide_subscriber() {
    if !dispatcher::get_default(Dispatch::is::<NoSubscriber>) {
        NO_SUBSCRIBER.with(|guard| {
            guard.get_or_init(|| dispatcher::set_default(&Dispatch::none()));
        });
    }
}

/// Runs `work` on the library's thread. It goes on to its end even if the caller stops waiting.
pub(crate) async fn run<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    joined(runtime()?.spawn(work)).await
}

pub(crate) async fn joined<T>(task: JoinHandle<Result<T>>) -> Result<T> {
    let outcome = task.await;
    outcome.map_err(|cause| Error::unavailable("the lease thread failed").with_source(cause))?
}
