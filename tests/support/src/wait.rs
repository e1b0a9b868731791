//! Waiting for a condition, with time limits that a loaded machine does not reach.
//!
//! A limit only ends a test that would otherwise hang, so a passing test never waits for one.

use std::time::{Duration, Instant};

/// How long a test waits for something that should happen promptly.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(15);

/// A `ttl` or `wait` far above [`TEST_TIMEOUT`], so that a test cannot pass because a key expired.
pub const LONG: Duration = Duration::from_secs(120);

/// How long a test waits for work whose duration depends on the machine's speed, such as the start
/// of a server, an election, or thousands of requests.
pub const SLOW_WORK_TIMEOUT: Duration = Duration::from_secs(600);

/// The pause before the next check of a condition.
///
/// It grows with the time already waited. So a short wait ends promptly, and a long one takes
/// little CPU time from the servers that it is waiting for.
pub(crate) fn poll_interval(waited: Duration) -> Duration {
    (waited / 10).clamp(Duration::from_millis(2), Duration::from_millis(50))
}

/// Awaits `future`, and panics after [`TEST_TIMEOUT`].
pub async fn soon<F: IntoFuture>(what: &str, future: F) -> F::Output {
    within(what, TEST_TIMEOUT, future).await
}

/// Awaits `future`, and panics after `limit`.
pub async fn within<F: IntoFuture>(what: &str, limit: Duration, future: F) -> F::Output {
    tokio::time::timeout(limit, future)
        .await
        .unwrap_or_else(|_| panic!("timed out waiting until {what}"))
}

/// Polls `condition` until it holds, and panics after [`TEST_TIMEOUT`].
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let start = tokio::time::Instant::now();
    soon(what, async {
        while !condition().await {
            tokio::time::sleep(poll_interval(start.elapsed())).await;
        }
    })
    .await;
}

/// Like [`eventually`], but it polls rarely, and panics only after [`SLOW_WORK_TIMEOUT`].
pub async fn eventually_slow(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    within(what, SLOW_WORK_TIMEOUT, async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    })
    .await;
}

/// Like [`eventually`], but it blocks the thread and needs no runtime.
#[track_caller]
pub fn eventually_blocking(what: &str, condition: impl FnMut() -> bool) {
    poll_blocking(what, TEST_TIMEOUT, Duration::ZERO, condition);
}

/// Waits for a process to start or to end, where `condition` is cheap to check.
#[track_caller]
pub(crate) fn wait_for_process(what: &str, condition: impl FnMut() -> bool) {
    poll_blocking(what, SLOW_WORK_TIMEOUT, Duration::ZERO, condition);
}

/// Waits for servers to start or to agree, where each check of `condition` sends them requests.
#[track_caller]
pub(crate) fn wait_for_servers(what: &str, condition: impl FnMut() -> bool) {
    // A group that never agrees fails each test that uses it, so the limit is not the longest.
    let limit = Duration::from_secs(180);
    poll_blocking(what, limit, Duration::from_millis(20), condition);
}

#[track_caller]
fn poll_blocking(
    what: &str,
    limit: Duration,
    shortest_pause: Duration,
    mut condition: impl FnMut() -> bool,
) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < limit, "timed out waiting until {what}");
        std::thread::sleep(poll_interval(start.elapsed()).max(shortest_pause));
    }
}
