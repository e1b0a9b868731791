//! Runs a body as a task of its own, so that it goes on if its caller is dropped.
//!
//! # Invariants
//!
//! - The lock is acquired in the caller's future. So a caller that is dropped while it waits starts
//!   nothing, and a key that the caller holds is re-entered.
//! - The task is spawned by the same poll that gets the guard, and owns the guard from then on. So the
//!   lock is released after the body has ended, whatever happens to the caller.
//! - While the caller awaits the task, the body can re-enter the caller's locks, as it could without
//!   `detach`. Once the caller has been dropped, the body has to wait for them like anyone else.

use std::future::{poll_fn, ready};
use std::panic::resume_unwind;
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tracing::Instrument;

use super::{Guard, Lease, reentry, run_locked};
use crate::runtime::sync::spawn;
use crate::types::error::{Error, ErrorKind, Result};

/// Awaits the lock, and then awaits a task that runs `body` and releases the lock.
pub(crate) async fn run_detached<F, Fut>(
    acquiring: BoxFuture<'static, Result<Guard>>,
    cancel_on_loss: bool,
    body: F,
) -> Result<Fut::Output>
where
    F: FnOnce(Lease) -> Fut + Send + 'static,
    Fut: Future<Output: Send> + Send + 'static,
{
    let runtime = Handle::try_current()
        .map_err(|cause| Error::config("detach needs a tokio runtime").with_source(cause))?;
    let guard = acquiring.await?;
    // The task has only a weak reference, so it loses these leases when this future is dropped.
    let callers = reentry::callers();
    let inherited = Arc::downgrade(&callers);
    let task = async move {
        let mut locked = pin!(run_locked(Box::pin(ready(Ok(guard))), cancel_on_loss, body));
        poll_fn(|cx| reentry::with_callers(&inherited, || locked.as_mut().poll(cx))).await
    };
    let joined = spawn(&runtime, task.in_current_span()).await;
    joined.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => resume_unwind(panic),
        Err(_) => Err(Error::new(
            ErrorKind::Lost,
            "the detached body was dropped, because its runtime shut down",
        )),
    })
}
