//! Runs a body that blocks its thread.
//!
//! The body starts only while its lease is valid, and has ended before the lock is released. Nothing
//! can stop it in between, so after a loss it runs to its end without the lock.

use futures_util::future::BoxFuture;

use super::release::release_after_body;
use super::{Guard, Lease, reentry};
use crate::runtime::blocking::block_on;
use crate::types::error::Result;

/// Waits for the lock, runs `body`, and releases the lock. If the body panics, the guard is dropped,
/// which releases in the background.
pub(crate) fn run_blocking<T>(
    acquiring: BoxFuture<'static, Result<Guard>>,
    body: impl FnOnce(Lease) -> T,
) -> Result<T> {
    let guard = block_on(acquiring)?;
    let run_body = |()| reentry::with_lease(&guard, || body(guard.clone()));
    let outcome = guard.check().map(run_body);
    release(guard, outcome.is_ok());
    outcome
}

fn release(guard: Guard, body_finished: bool) {
    // If this fails, the guard is dropped, which releases in the background.
    let _ = block_on(async {
        release_after_body(guard, body_finished).await;
        Ok(())
    });
}
