//! Paces the tasks that watch a deployment from the library's thread, and passes on their news.

use std::time::Duration;

use tokio::sync::watch;

use crate::types::error::Result;
/// However many requests fail, a watcher looks no more often than this.
const LEAST_PAUSE: Duration = Duration::from_millis(50);

pub(crate) struct Survey {
    suspicion: watch::Sender<()>,
    outcome: watch::Sender<Result<()>>,
}

/// A watcher's end. It does not keep the deployment alive.
pub(crate) struct Pace(watch::Receiver<()>);

impl Survey {
    pub(crate) fn new() -> Self {
        Self {
            suspicion: watch::Sender::new(()),
            outcome: watch::Sender::new(Ok(())),
        }
    }

    pub(crate) fn pace(&self) -> Pace {
        Pace(self.suspicion.subscribe())
    }

    pub(crate) fn suspect(&self) {
        self.suspicion.send_replace(());
    }

    pub(crate) fn report(&self, outcome: Result<()>) {
        drop(self.outcome.send_replace(outcome));
    }

    pub(crate) async fn next(&self) -> Result<()> {
        let mut outcome = self.outcome.subscribe();
        self.suspect();
        let _ = outcome.changed().await;
        outcome.borrow().clone()
    }
}

impl Pace {
    /// Waits for `interval`, or less on suspicion. Returns whether there was one.
    pub(crate) async fn rest(&mut self, interval: Duration) -> bool {
        tokio::time::sleep(LEAST_PAUSE).await;
        tokio::time::timeout(interval, self.0.changed())
            .await
            .is_ok()
    }
}
