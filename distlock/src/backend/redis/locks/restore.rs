//! Lets a holder restore its key on a server that has restarted without it, for `restart_grace=`.
//!
//! A server grants nothing until it has been up for the grace period, and no `ttl` is longer than
//! that. So every lease from before the restart has either ended or been restored by the time the
//! server grants again. When a renewal or a fence finds the key missing, the holder acquires it
//! again and repeats the request.
//!
//! # Invariants
//!
//! - A key is restored only during the grace period, when nobody else can have been granted it. The
//!   connection checks this again when it writes the request.
//! - A key is restored only on a run of the server that has not been seen to have it. If the same
//!   run had the key and lost it, the key was taken away, as by `force_release`, and the holder
//!   must be told.

use std::sync::atomic::{AtomicU64, Ordering};

use redis::Value;

use crate::backend::redis::connection::Connection;
use crate::backend::redis::deployment::Response;
use crate::types::error::Result;

/// The id of the server run that last confirmed that a handle holds its key, or zero if none has.
/// It is atomic because a renewal, a fence and a release can run at the same time.
#[derive(Default)]
pub(super) struct LastSeen(AtomicU64);

impl LastSeen {
    /// Records that the server behind `connection` has the key under our owner token.
    pub(super) fn record(&self, connection: &Connection) {
        if let Some(run) = connection.server_run() {
            self.0.store(run.id, Ordering::SeqCst);
        }
    }

    /// Like `record`, for a response that is zero if the key is not ours.
    pub(super) fn record_if_ours(&self, response: &Response) {
        if response.value != Value::Int(0) {
            self.record(&response.connection);
        }
    }

    /// Whether the server has restarted since it last had the key, and has granted nothing since.
    pub(super) fn is_before_restart(&self, connection: &Connection) -> bool {
        has_restarted(connection, self.0.load(Ordering::SeqCst))
    }

    /// Sends a `request` that replies with zero if the key is not ours. If a restart explains such
    /// a reply, this calls `restore` and sends the request once more.
    pub(super) async fn send_or_restore<Request, Restore>(
        &self,
        request: impl Fn() -> Request,
        restore: impl FnOnce() -> Restore,
    ) -> Result<Response>
    where
        Request: Future<Output = Result<Response>>,
        Restore: Future<Output = Result<()>>,
    {
        // This is read first. Another request may restore the key and record the new run while this
        // one is in flight, and our zero would then look like a lost lock.
        let last_seen = self.0.load(Ordering::SeqCst);
        let mut response = request().await?;
        if response.value == Value::Int(0) && has_restarted(&response.connection, last_seen) {
            // The box keeps this rare step from enlarging the future of every renewal.
            Box::pin(restore()).await?;
            response = request().await?;
        }
        Ok(response)
    }
}

/// Whether the server is in another run than `last_seen`, and still in its grace period.
fn has_restarted(connection: &Connection, last_seen: u64) -> bool {
    let run = connection.server_run();
    run.is_some_and(|run| run.id != last_seen && run.grace_left().is_some())
}
