//! Waiting on conditions, with a bound that a loaded machine does not reach.

use std::time::{Duration, Instant};

/// How long a test waits for something that should happen promptly.
pub const PATIENCE: Duration = Duration::from_secs(15);

/// A `ttl` or `wait` far beyond [`PATIENCE`], so that expiry cannot be why a test passes.
pub const LONG: Duration = Duration::from_secs(120);

pub(crate) const POLL: Duration = Duration::from_millis(5);

/// Polls `condition` until it holds, and panics after [`PATIENCE`].
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    soon(what, async {
        while !condition().await {
            tokio::time::sleep(POLL).await;
        }
    })
    .await;
}

/// [`eventually`] without a runtime.
#[track_caller]
pub fn eventually_blocking(what: &str, condition: impl FnMut() -> bool) {
    poll_blocking(what, PATIENCE, POLL, condition);
}

/// Waits on a group of servers, whose elections may take several rounds.
#[track_caller]
pub(crate) fn until_agreed(what: &str, condition: impl FnMut() -> bool) {
    poll_blocking(what, PATIENCE * 3, POLL * 5, condition);
}

#[track_caller]
fn poll_blocking(
    what: &str,
    limit: Duration,
    pause: Duration,
    mut condition: impl FnMut() -> bool,
) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < limit, "timed out waiting until {what}");
        std::thread::sleep(pause);
    }
}

/// Awaits `future`, and panics after [`PATIENCE`].
pub async fn soon<F: IntoFuture>(what: &str, future: F) -> F::Output {
    tokio::time::timeout(PATIENCE, future)
        .await
        .unwrap_or_else(|_| panic!("timed out waiting until {what}"))
}
