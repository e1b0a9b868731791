//! The primitives of the code that the model check explores. In unit tests they are shuttle's, so
//! that its scheduler may switch threads at each use.

#[cfg(not(test))]
pub(crate) use std::{
    sync::atomic::{AtomicBool, AtomicU32, AtomicUsize},
    thread_local,
};

#[cfg(not(test))]
pub(crate) use parking_lot::Mutex;
#[cfg(test)]
pub(crate) use shuttle::{
    sync::atomic::{AtomicBool, AtomicU32, AtomicUsize},
    thread_local,
};
use tokio::runtime::Handle;
use tokio::task::JoinError;

#[cfg(test)]
#[derive(Default)]
pub(crate) struct Mutex<T>(shuttle::sync::Mutex<T>);

#[cfg(test)]
impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(shuttle::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> shuttle::sync::MutexGuard<'_, T> {
        self.0
            .lock()
            .unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

/// Starts a task on `runtime`. It goes on if the returned future is dropped.
#[cfg(not(test))]
pub(crate) fn spawn<F: Future<Output: Send> + Send + 'static>(
    runtime: &Handle,
    task: F,
) -> impl Future<Output = Result<F::Output, JoinError>> + use<F> {
    runtime.spawn(task)
}

#[cfg(test)]
pub(crate) fn spawn<F: Future<Output: Send> + Send + 'static>(
    _runtime: &Handle,
    task: F,
) -> impl Future<Output = Result<F::Output, JoinError>> + use<F> {
    let (sender, output) = tokio::sync::oneshot::channel();
    shuttle::thread::spawn(|| drop(sender.send(shuttle::future::block_on(task))));
    async { Ok(output.await.unwrap()) }
}
