//! Releases the lock of a call whose body has ended.
//!
//! With `await_release(false)`, the call only starts the release, and a task of the caller's runtime
//! awaits the reply. The request is then ahead of the caller's next one on the same connection. If
//! that runtime is blocked or dropped, the release moves to the background thread, as any release
//! does whose future is dropped.

use std::time::Duration;

use futures_util::future::{BoxFuture, poll_immediate};
use tokio::runtime::Handle;

use super::Guard;
use super::unpolled::CancelIfUnpolled;
use crate::runtime::exit::ExitDelay;

/// The task that awaits a release is woken after this time, and must then be polled within this time.
const POLL_GRACE: Duration = Duration::from_millis(10);

pub(super) fn release_after_body(guard: Guard, body_finished: bool) -> BoxFuture<'static, ()> {
    let Some(locker) = guard.locker().filter(|it| !it.settings.await_release) else {
        return Box::pin(release(guard, body_finished));
    };
    let (locker, exit_delay) = (locker.clone(), ExitDelay::begin(locker.shutdown_timeout()));
    let releasing = Box::pin(async move {
        // This is dropped after the release, which has by then ended or begun a delay of its own.
        let _exit_delay = exit_delay;
        release(guard, body_finished).await;
    });
    let mut releasing = CancelIfUnpolled::new(&locker, Duration::ZERO, POLL_GRACE, releasing);
    Box::pin(async move {
        if poll_immediate(&mut releasing).await.is_none()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(releasing);
        }
    })
}

/// A body that finished keeps its result whatever happens here, so a failure is only logged.
#[expect(
    clippy::manual_async_fn,
    reason = "an `async fn` would store its arguments twice"
)]
fn release(guard: Guard, body_finished: bool) -> impl Future<Output = ()> {
    async move {
        if let Err(error) = guard.release().await
            && body_finished
        {
            let key = error.key();
            tracing::warn!(key, %error, "the body finished, but its release did not go well");
        }
    }
}
