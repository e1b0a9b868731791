//! Runtimes that a test makes and drops itself.

use tokio::runtime::{Builder, Runtime};

/// The two kinds of tokio runtime.
#[derive(Clone, Copy, Debug)]
pub enum Flavor {
    CurrentThread,
    MultiThread,
}

impl Flavor {
    pub const ALL: [Self; 2] = [Self::CurrentThread, Self::MultiThread];

    /// The number of workers of a multi-threaded runtime.
    pub const WORKERS: usize = 2;

    pub fn runtime(self) -> Runtime {
        let mut builder = match self {
            Self::CurrentThread => Builder::new_current_thread(),
            Self::MultiThread => Builder::new_multi_thread(),
        };
        builder.worker_threads(Self::WORKERS).enable_all();
        builder.build().expect("build a runtime")
    }
}

/// Runs `future` on a new runtime, and drops that runtime before it returns.
pub async fn on_new_runtime<T: Send + 'static>(
    flavor: Flavor,
    future: impl Future<Output = T> + Send + 'static,
) -> T {
    let (sender, output) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        let value = flavor.runtime().block_on(future);
        let _ = sender.send(value);
    });
    output.await.expect("the other runtime's future panicked")
}
