//! The request timeout, for a store whose driver does not apply one.

use std::time::Duration;

use crate::runtime::timeout::sleep;
use crate::types::error::{Error, Result};

/// Fails if `server` does not reply to `request` within `timeout`. The future may be moved to
/// another runtime, because its timer is on the background thread.
pub(super) async fn with_timeout<T>(
    timeout: Duration,
    server: &str,
    request: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        reply = request => reply,
        () = sleep(timeout) => Err(Error::timed_out(server, timeout)),
    }
}
