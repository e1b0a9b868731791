//! Counts the bodies that run at the same time.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

/// Clones share their counts.
#[derive(Clone, Default)]
pub struct Occupancy {
    current: Arc<AtomicUsize>,
    peak: Arc<AtomicUsize>,
}

impl Occupancy {
    /// Counts the caller as running for a millisecond. Calls `check` at the start and at the end.
    pub async fn occupy(&self, check: impl Fn()) {
        let running = self.current.fetch_add(1, SeqCst) + 1;
        self.peak.fetch_max(running, SeqCst);
        check();
        tokio::time::sleep(Duration::from_millis(1)).await;
        check();
        self.current.fetch_sub(1, SeqCst);
    }

    pub fn current(&self) -> usize {
        self.current.load(SeqCst)
    }

    /// The most that have run at the same time.
    pub fn peak(&self) -> usize {
        self.peak.load(SeqCst)
    }
}
