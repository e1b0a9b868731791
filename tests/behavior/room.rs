//! Counts who is inside a body.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

#[derive(Clone, Default)]
pub struct Room {
    inside: Arc<AtomicUsize>,
    most: Arc<AtomicUsize>,
}

impl Room {
    /// Stays for a moment, and calls `check` on the way in and on the way out.
    pub async fn visit(&self, check: impl Fn()) {
        self.most
            .fetch_max(self.inside.fetch_add(1, SeqCst) + 1, SeqCst);
        check();
        tokio::time::sleep(Duration::from_millis(1)).await;
        check();
        self.inside.fetch_sub(1, SeqCst);
    }

    pub fn inside(&self) -> usize {
        self.inside.load(SeqCst)
    }

    pub fn most(&self) -> usize {
        self.most.load(SeqCst)
    }
}
