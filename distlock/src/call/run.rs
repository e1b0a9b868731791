//! Runs a body under its lease.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;

use super::guard::Guard;
use super::lease::Lease;
use super::reentry;
use crate::runtime::thread;
use crate::runtime::wakers::isolated;
use crate::types::error::{Error, ErrorKind, Result};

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
    let mut watch = Watch {
        guard: taking.await?,
        lost: None,
        must_hold: true,
        cancel_on_loss,
    };
    // In a block, so that the body is dropped before the guard however this ends.
    let ended = {
        let mut body = pin!(body(watch.guard.clone()));
        let watch = &mut watch;
        poll_fn(move |cx| watch.poll(body.as_mut(), cx)).await
    };
    // Only a variable that begins after the body can have the body's room in this future.
    let outcome = ended;
    release_after_body(watch.guard, outcome.is_ok()).await;
    outcome
}

struct Watch {
    guard: Guard,
    /// For a lease that is more than one grant of its own, or a waker that must be isolated. The
    /// second box keeps the field one word.
    lost: Option<Box<BoxFuture<'static, ()>>>,
    /// Whatever is to happen later, no body starts without its lease.
    must_hold: bool,
    cancel_on_loss: bool,
}

impl Watch {
    fn poll<F: Future>(
        &mut self,
        body: Pin<&mut F>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<F::Output>> {
        if self.must_hold {
            self.guard.check()?;
        }
        self.must_hold = self.cancel_on_loss;
        let poll = reentry::within(&self.guard, || body.poll(cx));
        if poll.is_pending() && self.must_hold && self.poll_lost(cx).is_ready() {
            return Poll::Ready(Err(why_lost(&self.guard)));
        }
        poll.map(Ok)
    }

    fn poll_lost(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(grant) = self.guard.sole_grant()
            && thread::is_task_waker(cx.waker())
        {
            return grant.poll_loss(cx.waker());
        }
        let lost = self.lost.get_or_insert_with(|| {
            let lease = self.guard.clone();
            Box::new(Box::pin(async move {
                isolated(pin!(lease.lost_to_its_holder())).await
            }))
        });
        lost.as_mut().as_mut().poll(cx)
    }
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
