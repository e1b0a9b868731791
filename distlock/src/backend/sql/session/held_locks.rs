//! Which locks a session holds on the server, and for which claims. It does no I/O.
//!
//! Both servers let a session acquire a lock that it already holds, and only count how often it
//! did. So the server does not keep two handles apart if they share a session. This table does.
//!
//! # Invariants
//!
//! - The session acquires a name on the server at most once. A further claim on that name is
//!   refused here, unless both it and the holders are shared. One unlock therefore always frees the
//!   name, and a second one is harmless.
//! - A name has either one exclusive claim, or one or more shared claims.
//! - A name with one claim has no bits of [`ExtraReaders`], so its unlock leaves no lock behind.
//! - Dropping the table ends every claim in it, which tells the holders that their locks are lost.

use std::collections::HashMap;
use std::sync::Arc;

use super::claim::{Claim, ClaimKind, ClaimState};
use crate::backend::sql::dialect::{ExtraReaders, LockName, Step};

/// Only the session's task uses this, so it needs no mutex. A claim that has ended stays here until
/// the task runs its release.
#[derive(Default)]
pub(super) struct HeldLocks {
    locks: HashMap<LockName, HeldLock>,
    /// How many bits of [`ExtraReaders`] are set, in all of those locks together.
    extra_reader_bits: usize,
}

#[derive(Default)]
struct HeldLock {
    claims: Vec<Arc<Claim>>,
    /// The bits that the session holds. See [`ExtraReaders`].
    extra_readers: u32,
}

impl HeldLocks {
    pub(super) fn is_empty(&self) -> bool {
        self.locks.is_empty()
    }

    /// How many locks the session has on the server for its claims.
    pub(super) fn count(&self) -> usize {
        self.locks.len() + self.extra_reader_bits
    }

    pub(super) fn claims(&self) -> impl Iterator<Item = &Arc<Claim>> {
        self.locks.values().flat_map(|held| &held.claims)
    }

    /// Whether closing the session would take a lock from a handle that still relies on it.
    pub(super) fn has_holder(&self) -> bool {
        self.claims().any(|claim| claim.state() == ClaimState::Held)
    }

    pub(super) fn max_ttl_secs(&self) -> Option<u64> {
        self.claims().map(|claim| claim.ttl_secs).max()
    }

    /// The step that acquires the lock for `claim`, or `None` if the claim has ended or conflicts
    /// with another claim on this session.
    pub(super) fn acquire_step(&self, claim: &Claim) -> Option<Step> {
        if claim.state() == ClaimState::Ended {
            return None;
        }
        let lock = claim.lock;
        match self.locks.get(&lock.name) {
            None if claim.kind == ClaimKind::Wait => Some(Step::Wait(lock)),
            None => Some(Step::Try(lock)),
            Some(held) if lock.is_shared && held.claims.first()?.lock.is_shared => {
                let change = ExtraReaders::new(held.extra_readers, held.claims.len());
                Some(Step::JoinShared(lock, change))
            }
            Some(_) => None,
        }
    }

    /// Adds a claim whose step has succeeded, and grants it.
    pub(super) fn add(&mut self, claim: &Arc<Claim>) {
        let held = self.locks.entry(claim.lock.name).or_default();
        held.claims.push(claim.clone());
        claim.grant();
    }

    /// Records the bits of [`ExtraReaders`] that `step` has left on the server. It does nothing for
    /// a step that does not change them.
    pub(super) fn record_extra_readers(&mut self, step: Step) {
        if let Step::JoinShared(lock, change) | Step::LeaveShared(lock, change) = step
            && let Some(held) = self.locks.get_mut(&lock.name)
        {
            self.extra_reader_bits -= held.extra_readers.count_ones() as usize;
            self.extra_reader_bits += change.to.count_ones() as usize;
            held.extra_readers = change.to;
        }
    }

    /// Removes `claim`, and returns the step to send. That is an unlock if it was the last claim on
    /// its name.
    pub(super) fn remove(&mut self, claim: &Arc<Claim>) -> Option<Step> {
        let held = self.locks.get_mut(&claim.lock.name)?;
        held.claims.retain(|other| !Arc::ptr_eq(other, claim));
        if !held.claims.is_empty() {
            let change = ExtraReaders::new(held.extra_readers, held.claims.len() - 1);
            return (change.from != change.to).then_some(Step::LeaveShared(claim.lock, change));
        }
        self.extra_reader_bits -= held.extra_readers.count_ones() as usize;
        self.locks.remove(&claim.lock.name);
        crate::runtime::collections::shrink_if_sparse(&mut self.locks);
        Some(Step::Unlock(claim.lock))
    }
}

impl Drop for HeldLocks {
    fn drop(&mut self) {
        for claim in self.claims() {
            claim.end();
        }
    }
}
