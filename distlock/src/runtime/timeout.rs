//! Timeouts and pauses.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, Sleep, sleep_until};

use super::thread;

/// Resolves to the output of `future`, or to `None` if `deadline` comes first.
///
/// Unlike tokio's `timeout_at`, it is only a few words large, and creates no timer for a future that
/// is ready at once. Its timer belongs to the runtime that polls it.
pub(crate) fn timeout_at<F: Future + Unpin>(deadline: Option<Instant>, future: F) -> Timeout<F> {
    Timeout {
        future,
        deadline,
        timer: None,
        is_timer_deferred: false,
    }
}

pub(crate) struct Timeout<F> {
    future: F,
    deadline: Option<Instant>,
    timer: Option<Pin<Box<Sleep>>>,
    is_timer_deferred: bool,
}

impl<F> Timeout<F> {
    /// With `wakes_in_time`, the timer is not created until the second poll. The inner future must
    /// then wake its task by the deadline, even if it is not ready.
    pub(crate) fn defer_timer(mut self, wakes_in_time: bool) -> Self {
        self.is_timer_deferred = wakes_in_time;
        self
    }
}

impl<F: Future + Unpin> Future for Timeout<F> {
    type Output = Option<F::Output>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if let Poll::Ready(output) = self.future.poll_unpin(cx) {
            return Poll::Ready(Some(output));
        }
        let is_timer_deferred = std::mem::take(&mut self.is_timer_deferred);
        let Some(deadline) = self.deadline.filter(|_| !is_timer_deferred) else {
            return Poll::Pending;
        };
        let timer = (self.timer).get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        timer.poll_unpin(cx).map(|()| None)
    }
}

/// Pauses on a timer of the background thread. So the future may be moved to another runtime, and
/// still works after its first runtime has shut down.
pub(crate) async fn sleep(pause: Duration) {
    if let Ok(timer) = thread::runtime().map(|runtime| {
        let _entered = runtime.enter();
        tokio::time::sleep(pause)
    }) {
        timer.await;
    }
}
