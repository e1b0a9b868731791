//! Warns about a wait without limit that has lasted long. It may be a deadlock or a holder that hangs,
//! and no error will ever report it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::LockerState;
use crate::runtime::timer::{Timer, TimerCallback};

/// How long a call waits before it warns. It is also the least time between two warnings about the
/// same key, so that a long queue does not flood the log.
const LONG_WAIT: Duration = Duration::from_secs(30);

/// Pauses for [`LONG_WAIT`], and then logs who holds `key`. The caller drops it when its wait ends.
pub(crate) async fn warn_after_long_wait(locker: &LockerState, key: &str) {
    let due = Arc::new(Due::default());
    let _timer = CancelOnDrop(Some(
        locker.set_timer(locker.now() + LONG_WAIT, due.clone()),
    ));
    due.0.notified().await;

    let queue = locker.queues.find(key);
    if queue.is_some_and(|queue| !queue.claim_warning(locker.now(), LONG_WAIT)) {
        return;
    }
    // Not every store names the holder when it refuses an acquire, but each does in a status.
    match Box::pin(locker.with_timeout(locker.backend.status(key))).await {
        Ok(status) => {
            let holder = status.and_then(|status| status.holder);
            let holder = holder.map_or_else(|| "unknown".to_owned(), |holder| holder.to_string());
            tracing::warn!(key, holder, waited = ?LONG_WAIT, "still waiting for the lock, with no limit");
        }
        Err(error) => {
            tracing::warn!(key, %error, waited = ?LONG_WAIT, "still waiting for the store, with no limit");
        }
    }
}

#[derive(Default)]
struct Due(Notify);

impl TimerCallback for Due {
    fn fire(self: Arc<Self>) {
        self.0.notify_one();
    }
}

struct CancelOnDrop(Option<Timer>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Timer::cancel);
    }
}
