//! Runs a body under its lease.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use futures_util::future::BoxFuture;

use crate::error::{Error, ErrorKind, Result};
use crate::guard::Guard;
use crate::lease::Lease;
use crate::reentry;

/// This future is part of every locked function's, so all that is not about the body is boxed.
pub(crate) async fn supervise<F, Fut>(
    taking: BoxFuture<'static, Result<Guard>>,
    cancel_on_loss: bool,
    body: F,
) -> Result<Fut::Output>
where
    F: FnOnce(Lease) -> Fut,
    Fut: Future,
{
    let guard = taking.await?;
    // In a block, so that the body is dropped before the guard however this ends.
    let outcome = {
        let lease: &Lease = &guard;
        let mut body = pin!(body(lease.clone()));
        let mut lost = pin!(lease.next_loss());
        // Whatever is to happen later, no body starts without its lease.
        let mut must_hold = true;
        poll_fn(move |cx| {
            if must_hold {
                lease.check()?;
            }
            must_hold = cancel_on_loss;
            let poll = reentry::within(lease, || body.as_mut().poll(cx));
            if poll.is_pending() && must_hold && lost.as_mut().poll(cx).is_ready() {
                return Poll::Ready(Err(why_lost(lease)));
            }
            poll.map(Ok)
        })
        .await
    };
    release_after_body(guard, outcome.is_ok()).await;
    outcome
}

fn why_lost(lease: &Lease) -> Error {
    let unexplained = || Error::new(ErrorKind::Lost, "the lease was lost");
    lease.check().err().unwrap_or_else(unexplained)
}

fn release_after_body(guard: Guard, finished: bool) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        if let Err(error) = guard.release().await
            && finished
        {
            let key = error.key();
            tracing::warn!(key, %error, "the body finished, but its release did not go well");
        }
    })
}
