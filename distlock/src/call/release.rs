//! Releases the lock of a call whose body has ended.
//!
//! With `await_release(false)`, the call only starts the release, and the caller's runtime finishes it.
//! Its first request can then share a round trip with the caller's next acquire. If that runtime is
//! blocked or dropped, the release moves to the background thread, as any release does whose future is
//! dropped.

use std::future::ready;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::Guard;
use super::unpolled::CancelIfUnpolled;
use crate::runtime::exit::ExitDelay;
use crate::runtime::{logging, unawaited};

/// A release that nobody awaits is woken after this time, and must then be polled within this time.
const POLL_GRACE: Duration = Duration::from_millis(10);

pub(super) fn release_after_body(guard: Guard, body_finished: bool) -> BoxFuture<'static, ()> {
    let Some(locker) = guard
        .locker()
        .filter(|it| !it.settings.await_release)
        .cloned()
    else {
        return release(guard, body_finished, None);
    };
    let exit_delay = ExitDelay::begin(locker.shutdown_timeout());
    let releasing = release(guard, body_finished, exit_delay);
    let releasing = CancelIfUnpolled::new(&locker, Duration::ZERO, POLL_GRACE, releasing);
    match locker.allows_poll_in_waker() {
        true => unawaited::finish_in_waker(releasing),
        false => unawaited::finish_in_task(releasing),
    }
    Box::pin(ready(()))
}

/// A body that finished keeps its result whatever happens here, so a failure is only logged.
fn release(
    guard: Guard,
    body_finished: bool,
    exit_delay: Option<ExitDelay>,
) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        // This is dropped after the release, which has by then ended or begun a delay of its own.
        let _exit_delay = exit_delay;
        if let Err(error) = guard.release().await
            && body_finished
        {
            logging::emit(move || {
                let key = error.key();
                tracing::warn!(key, %error, "the body finished, but its release did not go well");
            });
        }
    })
}
