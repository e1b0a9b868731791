//! `restart_grace=`: a holder puts its key back on a server that has restarted without it.
//!
//! No `ttl` is longer than the grace period. So a lease from before the restart ends, or is put
//! back, before the server grants anything, and nobody can have held the key in between.
//!
//! A key is put back only on a run of the server that has never had it. One that the same run has
//! had and lost was taken away, as by `force_release`, and its holder must be told.

use std::sync::atomic::{AtomicU64, Ordering};

use redis::Value;

use crate::backend::redis::connection::Link;
use crate::backend::redis::deployment::router::Exchange;
use crate::types::error::Result;

/// The id of the server's run that last showed a ticket's key to be ours; zero for none.
#[derive(Default)]
pub(crate) struct LastSeen(AtomicU64);

impl LastSeen {
    /// The server behind `link` has the key as ours.
    pub(crate) fn note(&self, link: &Link) {
        if let Some(run) = link.run() {
            self.0.store(run.id, Ordering::SeqCst);
        }
    }

    /// Takes an answer that is zero if the key is not ours.
    pub(crate) fn note_if_ours(&self, exchange: &Exchange) {
        if exchange.value != Value::Int(0) {
            self.note(&exchange.link);
        }
    }

    /// Whether a release that did not find the key is no sign of a loss: an earlier copy of it may
    /// have run, or the server has restarted and has granted nothing since.
    pub(crate) fn explains_absence(&self, release: &Exchange) -> bool {
        release.repeated || has_restarted(&release.link, self.0.load(Ordering::SeqCst))
    }

    /// Makes a `request` that is answered with zero if the key is not ours. If a restart explains
    /// that answer, it calls `restore` and makes the request again.
    pub(crate) async fn request<Request, Restore>(
        &self,
        request: impl Fn() -> Request,
        restore: impl FnOnce() -> Restore,
    ) -> Result<Exchange>
    where
        Request: Future<Output = Result<Exchange>>,
        Restore: Future<Output = Result<()>>,
    {
        // Read first, because another request may put the key back while this one is under way.
        let last_seen = self.0.load(Ordering::SeqCst);
        let mut exchange = request().await?;
        if exchange.value == Value::Int(0) && has_restarted(&exchange.link, last_seen) {
            // Boxed, since every renewal would otherwise carry the room for it.
            Box::pin(restore()).await?;
            exchange = request().await?;
        }
        Ok(exchange)
    }
}

fn has_restarted(link: &Link, last_seen: u64) -> bool {
    let run = link.run();
    run.is_some_and(|run| run.id != last_seen && run.grace_left().is_some())
}
