//! The background thread, which runs a tokio runtime of its own. There is one for the whole process.
//!
//! It renews leases and finishes releases. Neither can be left to the application's runtime, which
//! may be blocked, idle or shut down.
//!
//! None of the user's code may run on it, since that could block or panic. `wakers` keeps the user's
//! wakers away, and `logging` keeps the `tracing` subscriber away from distlock's own events. This
//! module discards the events that the stores' client libraries emit on the thread.

use std::cell::{Cell, OnceCell as LocalOnceCell};
use std::future::poll_fn;
use std::sync::OnceLock;
use std::task::{Poll, RawWakerVTable, Waker};

use once_cell::sync::OnceCell;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::JoinHandle;
use tracing::dispatcher::{self, DefaultGuard, Dispatch};
use tracing::subscriber::NoSubscriber;

use crate::types::error::{Error, Result};

thread_local! {
    static IS_CURRENT: Cell<bool> = const { Cell::new(false) };
    static NO_SUBSCRIBER: LocalOnceCell<DefaultGuard> = const { LocalOnceCell::new() };
}

/// The vtable that the wakers of all tokio tasks share. It is read from a task on this thread.
static TASK_WAKER_VTABLE: OnceLock<&'static RawWakerVTable> = OnceLock::new();

/// Whether the caller is running on the background thread.
pub(crate) fn is_current() -> bool {
    IS_CURRENT.get()
}

/// Whether `waker` is that of a tokio task, which only schedules the task and runs no user code.
pub(crate) fn is_task_waker(waker: &Waker) -> bool {
    (TASK_WAKER_VTABLE.get()).is_some_and(|&vtable| std::ptr::eq(vtable, waker.vtable()))
}

/// Lets the other tasks of the caller's runtime run. It does nothing unless a tokio task awaits it
/// directly, because tokio would not wake a caller that blocks one of its threads.
pub(crate) async fn yield_to_other_tasks() {
    if poll_fn(|cx| Poll::Ready(is_task_waker(cx.waker()))).await {
        tokio::task::yield_now().await;
    }
}

/// The runtime of the background thread. The first call starts the thread.
pub(crate) fn runtime() -> Result<&'static Handle> {
    static HANDLE: OnceCell<Handle> = OnceCell::new();
    HANDLE
        .get_or_try_init(start)
        .map_err(|cause| Error::unavailable("cannot start the lease thread").with_source(cause))
}

fn start() -> std::io::Result<Handle> {
    let mut builder = Builder::new_current_thread();
    builder.on_thread_unpark(disable_subscriber);
    start_runtime("distlock", builder, |runtime| {
        IS_CURRENT.set(true);
        disable_subscriber();
        runtime.spawn(poll_fn(|cx| {
            Poll::Ready(TASK_WAKER_VTABLE.set(cx.waker().vtable()))
        }));
    })
}

/// Starts a thread that calls `prepare`, and then runs a runtime until the process ends.
pub(super) fn start_runtime(
    name: &str,
    mut builder: Builder,
    prepare: fn(&Runtime),
) -> std::io::Result<Handle> {
    // The runtime is built on the new thread. If it were built here and the thread then failed to
    // start, dropping it inside the caller's runtime would panic.
    let (started, handle) = std::sync::mpsc::channel();
    let run_thread = move || match builder.enable_all().build() {
        Ok(runtime) => {
            prepare(&runtime);
            let _ = started.send(Ok(runtime.handle().clone()));
            runtime.block_on(std::future::pending::<()>());
        }
        Err(error) => drop(started.send(Err(error))),
    };
    std::thread::Builder::new()
        .name(name.to_owned())
        .spawn(run_thread)?;
    handle.recv().map_err(std::io::Error::other)?
}

/// Discards what other crates log on this thread. It does nothing until the user has set a
/// subscriber, because `tracing` stops passing events to the `log` crate once any thread has one.
/// So it is called again each time that the thread wakes.
fn disable_subscriber() {
    if !dispatcher::get_default(Dispatch::is::<NoSubscriber>) {
        NO_SUBSCRIBER.with(|guard| {
            guard.get_or_init(|| dispatcher::set_default(&Dispatch::none()));
        });
    }
}

/// Runs `work` on the background thread. It runs to its end even if the caller stops waiting.
pub(crate) async fn run<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    joined(runtime()?.spawn(work)).await
}

/// Awaits a task on the background thread, and turns its panic into an error.
pub(crate) async fn joined<T>(task: JoinHandle<Result<T>>) -> Result<T> {
    let outcome = task.await;
    outcome.map_err(|cause| Error::unavailable("the lease thread failed").with_source(cause))?
}
