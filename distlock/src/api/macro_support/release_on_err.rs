//! The option `release_on_err`: a body that returns `Err` or panics cancels its call's `min_hold`.
//!
//! A body that is dropped at an await has not failed, and may have done its work. It keeps the key.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use crate::Lease;

/// A return type that can tell of a failure.
#[diagnostic::on_unimplemented(
    message = "`release_on_err` needs a function that returns a `Result`, and this one returns `{Self}`",
    label = "this option cannot tell when the body has failed",
    note = "return a `Result`, or remove `release_on_err`"
)]
pub trait Fallible {
    /// Whether the body that returned this has failed.
    fn has_failed(&self) -> bool;
}

#[diagnostic::do_not_recommend]
impl<T, E> Fallible for Result<T, E> {
    fn has_failed(&self) -> bool {
        self.is_err()
    }
}

/// The expansion passes this to the functions below. If they had the bound themselves, the compiler
/// would report a wrong return type twice.
pub fn has_failed<T: Fallible>(output: &T) -> bool {
    output.has_failed()
}

/// Runs an async body.
pub async fn release_on_err<Fut: Future>(
    lease: Lease,
    body: impl FnOnce(Lease) -> Fut,
    has_failed: fn(&Fut::Output) -> bool,
) -> Fut::Output {
    let mut body = pin!(body(lease.clone()));
    let has_failed = |poll: &Poll<Fut::Output>| matches!(poll, Poll::Ready(it) if has_failed(it));
    poll_fn(|cx| cancel_on_failure(&lease, || body.as_mut().poll(cx), has_failed)).await
}

/// Runs a blocking body.
pub fn release_on_err_blocking<T>(
    lease: Lease,
    body: impl FnOnce(Lease) -> T,
    has_failed: fn(&T) -> bool,
) -> T {
    cancel_on_failure(&lease, || body(lease.clone()), has_failed)
}

fn cancel_on_failure<T>(
    lease: &Lease,
    step: impl FnOnce() -> T,
    has_failed: impl FnOnce(&T) -> bool,
) -> T {
    // If `step` panics, this is dropped with the lease still in it.
    let mut cancel = CancelOnDrop(Some(lease));
    let output = step();
    cancel.0.take_if(|_| !has_failed(&output));
    output
}

struct CancelOnDrop<'a>(Option<&'a Lease>);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        self.0.inspect(|lease| lease.cancel_min_hold());
    }
}
