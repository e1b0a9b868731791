//! A call's wait for one key, which a drain may end.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::futures::Notified;

use super::reentry;
use crate::process::{LockerState, WaitDeadline, warn_after_long_wait};
use crate::types::error::{Error, Result};

/// Awaits one key, unless a drain refuses the call first. It warns if a wait without limit lasts long.
/// The caller pins both futures, so that this one stays small.
pub(super) fn wait_for_key<T>(
    locker: &Arc<LockerState>,
    key: &str,
    deadline: &WaitDeadline,
    mut acquiring: Pin<&mut impl Future<Output = Result<T>>>,
    mut drain_begun: Pin<&mut Notified<'_>>,
) -> impl Future<Output = Result<T>> {
    let is_unlimited = deadline.wait_until.is_none();
    let mut warning = is_unlimited.then(|| Box::pin(warn_after_long_wait(locker, key).fuse()));
    poll_fn(move |cx| {
        let refuse_unless_nested = || match reentry::is_nested(locker) {
            true => Ok(()),
            false => Err(Error::unavailable("the Locker is draining")),
        };
        if locker.drain.has_begun() {
            refuse_unless_nested()?;
        }
        let poll = acquiring.as_mut().poll(cx);
        if poll.is_pending() {
            if drain_begun.as_mut().poll(cx).is_ready() {
                refuse_unless_nested()?;
            }
            let _ = warning.as_mut().map(|warning| warning.poll_unpin(cx));
        }
        poll
    })
}
