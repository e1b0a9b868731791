//! Runs a body under its lease.
//!
//! # Invariants
//!
//! - A body starts only while its lease is valid.
//! - With `cancel_on_loss`, the lease is also checked before every later poll, and a loss wakes the
//!   task. So the body runs past its deadline only within a poll that had begun before it.
//! - The body is dropped before the lock is released or handed off, whether it finishes, panics or
//!   is cancelled. The exception is a lost lease, which the grant releases by itself after a short
//!   grace, whatever the body does.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;

use super::release::release_after_body;
use super::{Guard, Lease, reentry};
use crate::runtime::thread;
use crate::runtime::wakers::isolated;
use crate::types::error::{Error, ErrorKind, Result};

/// Awaits the lock, runs `body`, and releases the lock.
///
/// This future becomes part of the future of every locked function. To keep that small, the
/// acquisition and the release are boxed.
pub(crate) async fn run_locked<F, Fut>(
    acquiring: BoxFuture<'static, Result<Guard>>,
    cancel_on_loss: bool,
    body: F,
) -> Result<Fut::Output>
where
    F: FnOnce(Lease) -> Fut,
    Fut: Future,
{
    let mut locked = LockedBody {
        guard: acquiring.await?,
        lost: None,
    };
    locked.guard.body.cancel_on_loss = cancel_on_loss;
    // The body lives in this block, so it is dropped before the guard however the call ends.
    let ended = {
        let mut body = pin!(body(locked.guard.clone()));
        let locked = &mut locked;
        poll_fn(move |cx| locked.poll(body.as_mut(), cx)).await
    };
    // A variable that is declared after the block can share the body's memory in this future.
    // `ended` cannot, so the result is moved before the next await.
    let outcome = ended;
    release_after_body(locked.guard, outcome.is_ok()).await;
    outcome
}

/// What is kept between the polls of a body. Only the body's task uses it.
struct LockedBody {
    guard: Guard,
    /// Resolves when the lease is lost, in the cases that `Grant::poll_loss` does not cover. The
    /// second box makes the field one word instead of two.
    lost: Option<Box<BoxFuture<'static, ()>>>,
}

impl LockedBody {
    fn poll<F: Future>(
        &mut self,
        body: Pin<&mut F>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<F::Output>> {
        let cancel_on_loss = self.guard.body.cancel_on_loss;
        self.guard.body.is_suspended = false;
        if cancel_on_loss || !self.guard.body.has_started {
            self.guard.check()?;
        }
        self.guard.body.has_started = true;
        let poll = reentry::with_lease(&self.guard, || body.poll(cx));
        if poll.is_pending() && cancel_on_loss && self.poll_lost(cx).is_ready() {
            return Poll::Ready(Err(loss_error(&self.guard)));
        }
        self.guard.body.is_suspended = poll.is_pending();
        poll.map(Ok)
    }

    fn poll_lost(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        // The grant is woken from the background thread, so it may only be given a tokio task's
        // waker. Any other waker is the user's code, and goes through `isolated` below.
        if let Some(grant) = self.guard.sole_grant()
            && thread::is_task_waker(cx.waker())
        {
            return grant.poll_loss(cx.waker());
        }
        let lost = self.lost.get_or_insert_with(|| {
            let lease = self.guard.clone();
            Box::new(Box::pin(async move {
                isolated(pin!(lease.until_ended())).await
            }))
        });
        lost.as_mut().as_mut().poll(cx)
    }
}

fn loss_error(lease: &Lease) -> Error {
    (lease.check().err()).unwrap_or_else(|| ErrorKind::Lost.into())
}
