//! Waiting for something, but only for so long.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, Sleep, sleep_until};

/// When a caller stops waiting.
#[derive(Clone, Copy)]
pub(crate) struct Patience {
    /// The end of `wait`; `None` for no end.
    pub(crate) until: Option<Instant>,
    /// A request may be in flight at `until`, and has until then to be answered.
    pub(crate) overtime: Option<Instant>,
    /// Whether the wait could end before one of this process's own releases has.
    pub(crate) is_short: bool,
}

impl Patience {
    pub(crate) fn new(now: Instant, until: Option<Instant>, request_timeout: Duration) -> Self {
        Self {
            until,
            overtime: until.map(|until| until.max(now) + request_timeout),
            is_short: until.is_some_and(|until| until < now + Duration::from_secs(1)),
        }
    }

    pub(crate) fn is_over(&self) -> bool {
        self.until.is_some_and(|until| Instant::now() >= until)
    }
}

/// `None` if `limit` comes first. Unlike tokio's `timeout` it is a few words large, and makes no
/// timer for work that is ready.
pub(crate) fn before<F: Future + Unpin>(limit: Option<Instant>, work: F) -> Before<F> {
    Before {
        work,
        limit,
        timer: None,
        is_trusted: false,
    }
}

pub(crate) struct Before<F> {
    work: F,
    limit: Option<Instant>,
    timer: Option<Pin<Box<Sleep>>>,
    is_trusted: bool,
}

impl<F> Before<F> {
    /// If the work is sure to wake its task by the limit, the timer can wait for the second poll.
    pub(crate) fn trusting(mut self, wakes_in_time: bool) -> Self {
        self.is_trusted = wakes_in_time;
        self
    }
}

impl<F: Future + Unpin> Future for Before<F> {
    type Output = Option<F::Output>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if let Poll::Ready(output) = self.work.poll_unpin(cx) {
            return Poll::Ready(Some(output));
        }
        let is_trusted = std::mem::take(&mut self.is_trusted);
        let Some(limit) = self.limit.filter(|_| !is_trusted) else {
            return Poll::Pending;
        };
        let timer = self
            .timer
            .get_or_insert_with(|| Box::pin(sleep_until(limit)));
        timer.poll_unpin(cx).map(|()| None)
    }
}

/// A pause for a future that may be polled on after its first runtime is gone.
pub(crate) async fn sleep(pause: std::time::Duration) {
    if let Ok(timer) = super::thread::runtime().map(|runtime| {
        let _inside = runtime.enter();
        tokio::time::sleep(pause)
    }) {
        timer.await;
    }
}

/// Gives up on `request` after `patience`, by a timer like that of [`sleep`].
#[cfg(any(feature = "mysql", feature = "postgres", feature = "zookeeper"))]
pub(crate) async fn with_timeout<T>(
    patience: std::time::Duration,
    server: &str,
    request: impl Future<Output = crate::types::error::Result<T>>,
) -> crate::types::error::Result<T> {
    tokio::select! {
        biased;
        answer = request => answer,
        () = sleep(patience) => Err(crate::types::error::Error::timed_out(server, patience)),
    }
}
