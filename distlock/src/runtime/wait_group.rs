//! Counts unfinished work, so that a shutdown can wait for it.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::Notify;

use super::sync::AtomicUsize;

#[derive(Default)]
pub(crate) struct WaitGroup {
    unfinished: AtomicUsize,
    /// How much work has succeeded. It only decides when to give up, so it needs no ordering.
    progress: std::sync::atomic::AtomicUsize,
    /// Is notified whenever `unfinished` falls to zero.
    emptied: Notify,
}

impl WaitGroup {
    /// Counts one more piece of work. [`done`](Self::done) must follow.
    pub(crate) fn add(&self) {
        self.unfinished.fetch_add(1, Ordering::SeqCst);
    }

    pub(crate) fn done(&self) {
        if self.unfinished.fetch_sub(1, Ordering::SeqCst) == 1 {
            self.emptied.notify_waiters();
        }
    }

    /// Counts one more piece of work until the result is dropped.
    pub(crate) fn enter(&self) -> Entered<'_> {
        self.add();
        Entered(self)
    }

    pub(crate) fn unfinished(&self) -> usize {
        self.unfinished.load(Ordering::SeqCst)
    }

    /// Records a success, which shows that the rest of the work is worth waiting for.
    pub(crate) fn note_progress(&self) {
        self.progress.fetch_add(1, Ordering::Relaxed);
    }

    /// Waits until no work is left. It returns false if a whole `timeout` passes with no progress.
    pub(crate) async fn wait(&self, timeout: Duration) -> bool {
        loop {
            let progress = self.progress.load(Ordering::Relaxed);
            if (tokio::time::timeout(timeout, self.until_empty()).await).is_ok() {
                return true;
            }
            if self.progress.load(Ordering::Relaxed) == progress {
                return false;
            }
        }
    }

    pub(crate) async fn until_empty(&self) {
        loop {
            // Listen before checking, or a last `done` between the two steps would be missed.
            let emptied = self.emptied.notified();
            if self.unfinished() == 0 {
                return;
            }
            // The count is checked again, because the notification may come from a `done` that was
            // followed by an `add`.
            emptied.await;
        }
    }
}

/// One piece of work, from [`WaitGroup::enter`].
pub(crate) struct Entered<'a>(&'a WaitGroup);

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        self.0.done();
    }
}
