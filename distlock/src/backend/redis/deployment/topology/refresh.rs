//! Connects requests with the background tasks that refresh a topology.
//!
//! A request can ask for an early refresh and wait for its result. Both directions are `watch`
//! channels, so many requests at once cause a single refresh.

use std::time::Duration;

use tokio::sync::watch;

use crate::types::error::Result;

/// The shortest pause between two refreshes, however many requests fail.
const MIN_INTERVAL: Duration = Duration::from_millis(50);

/// The topology's side of the two channels.
pub(super) struct Refresh {
    /// Changes whenever an early refresh is requested.
    requests: watch::Sender<()>,
    /// The result of the latest refresh.
    result: watch::Sender<Result<()>>,
}

/// Tells a background task when to refresh. It does not keep the topology alive.
pub(super) struct RefreshTimer(watch::Receiver<()>);

impl Refresh {
    pub(super) fn new() -> Self {
        Self {
            requests: watch::Sender::new(()),
            result: watch::Sender::new(Ok(())),
        }
    }

    pub(super) fn timer(&self) -> RefreshTimer {
        RefreshTimer(self.requests.subscribe())
    }

    pub(super) fn request_refresh(&self) {
        self.requests.send_replace(());
    }

    /// Publishes the result of a refresh that has just ended.
    pub(super) fn report(&self, result: Result<()>) {
        drop(self.result.send_replace(result));
    }

    /// Requests a refresh, and returns the next result that is reported.
    pub(super) async fn next(&self) -> Result<()> {
        let mut result = self.result.subscribe();
        self.request_refresh();
        let _ = result.changed().await;
        result.borrow().clone()
    }
}

impl RefreshTimer {
    /// Waits until a refresh is requested, so that a `Locker` that is not used makes no request. It
    /// also returns if the topology is dropped first, and then returns false.
    pub(super) async fn wait_for_first_request(&mut self) -> bool {
        self.0.changed().await.is_ok()
    }

    /// Waits for `MIN_INTERVAL`, and then until `interval` has passed or a refresh is requested.
    /// It returns whether the wait ended early.
    pub(super) async fn wait(&mut self, interval: Duration) -> bool {
        tokio::time::sleep(MIN_INTERVAL).await;
        tokio::time::timeout(interval, self.0.changed())
            .await
            .is_ok()
    }
}
