//! A backend, with the settings that every layer above it shares.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore};

use crate::backend::{Backend, Capabilities};
use crate::runtime::timeout::before;
use crate::types::error::{Error, Result};

/// How many releases the library's thread sends at a time. Without a limit, those of many guards
/// that are dropped together would time out behind each other, and hold up the renewals.
pub(crate) const BACKGROUND_RELEASES: usize = 512;

pub(crate) struct Store {
    pub(crate) backend: Box<dyn Backend>,
    pub(crate) capabilities: Capabilities,
    pub(crate) request_timeout: Duration,
    /// For how long from its grant a lease may pass from task to task.
    pub(crate) local_handoff: Duration,
    pub(crate) background: &'static Handle,
    pub(crate) releases: Pending,
    /// Each has [`BACKGROUND_RELEASES`] permits. Retries have their own, so that those for a shard
    /// that is down do not hold up the releases for the others.
    pub(crate) first_releases: Semaphore,
    pub(crate) repeated_releases: Semaphore,
    /// How many are under way.
    pub(crate) renewals: AtomicUsize,
}

impl Store {
    /// Gives up on `request`, which has not been polled yet, after the request timeout.
    pub(crate) fn in_time<T>(
        &self,
        request: impl Future<Output = Result<T>> + Unpin,
    ) -> impl Future<Output = Result<T>> + Unpin {
        let limit = tokio::time::Instant::now() + self.request_timeout;
        before(Some(limit), request)
            .trusting(self.capabilities.wakes_before_timeout)
            .map(|answer| answer.unwrap_or_else(|| Err(self.timed_out())))
    }

    /// How long `shutdown` and the exit of the process wait while no release is answered.
    pub(crate) fn release_patience(&self) -> Duration {
        self.request_timeout * 2
    }

    pub(crate) fn timed_out(&self) -> Error {
        Error::timed_out("the server", self.request_timeout)
    }
}

/// Counts work that `shutdown` waits for.
#[derive(Default)]
pub(crate) struct Pending {
    count: AtomicUsize,
    /// How many have succeeded.
    progress: AtomicUsize,
    idle: Notify,
}

impl Pending {
    pub(crate) fn begin(&self) {
        self.count.fetch_add(1, Ordering::SeqCst);
    }

    pub(crate) fn end(&self) {
        if self.count.fetch_sub(1, Ordering::SeqCst) == 1 {
            self.idle.notify_waiters();
        }
    }

    pub(crate) fn note_progress(&self) {
        self.progress.fetch_add(1, Ordering::Relaxed);
    }

    /// Waits until none is left. False if `patience` passes with no progress.
    pub(crate) async fn drain(&self, patience: Duration) -> bool {
        loop {
            let progress = self.progress.load(Ordering::Relaxed);
            if (tokio::time::timeout(patience, self.finished()).await).is_ok() {
                return true;
            }
            if self.progress.load(Ordering::Relaxed) == progress {
                return false;
            }
        }
    }

    pub(crate) async fn finished(&self) {
        // Listen before looking, or the last `end` could fall between the two.
        let idle = self.idle.notified();
        if self.count.load(Ordering::SeqCst) > 0 {
            idle.await;
        }
    }
}
