//! Decides whether a session may take one more lock, and when to ask the server. It does no I/O.
//!
//! # Algorithm
//!
//! The limit may be shared with other sessions, and then only the server knows how much of it is in
//! use. Counting there takes time in proportion to the locks, so a session does not ask before each one.
//!
//! 1. A session may always have [`UNCOUNTED`] locks.
//! 2. Before it takes more, it asks for the [`LockUsage`], and allows itself a part of the room that is
//!    left. It asks again when it has used that part, or after [`MAX_AGE`].
//! 3. If no room is left, the acquire is refused.
//!
//! # Invariants
//!
//! - The session's own locks are not counted here, but are passed in from `HeldLocks`. So no release,
//!   cancellation or lost session can leave a wrong count.
//! - An acquire is refused only on a usage that was read after the acquire was requested.
//! - One session never exceeds the limit. Several that ask at the same moment can, by the parts that
//!   they allow themselves.

use std::time::{Duration, Instant};

use crate::backend::sql::dialect::LockUsage;

/// This is PostgreSQL's default `max_locks_per_transaction`, which it sets aside for each connection.
const UNCOUNTED: usize = 64;

/// How long a session relies on the room that it has seen, which others may take in the meantime.
const MAX_AGE: Duration = Duration::from_secs(1);

/// Only the session's task uses this, so it needs no mutex.
#[derive(Default)]
pub(super) struct LockLimit(Option<Allowance>);

struct Allowance {
    /// How many locks the session may have.
    locks: usize,
    limit: usize,
    read_at: Instant,
}

impl LockLimit {
    /// Whether the usage must be read before a session that has `held` locks takes `wanted` more.
    pub(super) fn needs_usage(&self, held: usize, wanted: usize) -> bool {
        let allowance = self.0.as_ref().filter(|it| it.read_at.elapsed() < MAX_AGE);
        wanted > 0 && held + wanted > allowance.map_or(UNCOUNTED, |it| it.locks)
    }

    pub(super) fn record_usage(&mut self, usage: LockUsage, held: usize, wanted: usize) {
        let room = usage.limit.saturating_sub(usage.used);
        // The first bound makes the parts small near the limit. The second keeps their sum small, however
        // many sessions ask at once.
        let part = (room / 8).min(held / 4).max(UNCOUNTED).max(wanted);
        self.0 = Some(Allowance {
            locks: UNCOUNTED.max(held + part.min(room)),
            limit: usage.limit,
            read_at: Instant::now(),
        });
    }

    /// The limit that keeps a session with `held` locks from taking another, if there is one.
    pub(super) fn reached(&self, held: usize) -> Option<usize> {
        let allowance = self.0.as_ref().filter(|it| held >= it.locks)?;
        Some(allowance.limit)
    }
}
