//! Which locks a session has on the server, and for whom. It does no I/O.
//!
//! Both servers let a session take a lock that it has, and count how often. So a name is taken
//! there once at most, and other claims on it are decided here. That also makes a second unlock
//! harmless.

use std::collections::HashMap;
use std::sync::Arc;

use super::claim::{Claim, Standing};
use crate::backend::sql::dialect::{Name, Step};

/// No list is empty.
#[derive(Default)]
pub(crate) struct Ledger(HashMap<Name, Vec<Arc<Claim>>>);

impl Ledger {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn claims(&self) -> impl Iterator<Item = &Arc<Claim>> {
        self.0.values().flatten()
    }

    /// Whether closing the session would take a lock from someone who still counts on it.
    pub(crate) fn is_relied_on(&self) -> bool {
        (self.claims()).any(|claim| claim.standing() == Standing::Held)
    }

    pub(crate) fn longest_timeout(&self) -> Option<u64> {
        self.claims().map(|claim| claim.timeout).max()
    }

    /// What to ask the server for `claim`; `None` if it is refused here.
    pub(crate) fn plan(&self, claim: &Claim) -> Option<Step> {
        let lock = claim.lock;
        match self.0.get(&lock.name).and_then(|claims| claims.first()) {
            _ if claim.standing() == Standing::Over => None,
            None if claim.blocks => Some(Step::Wait(lock)),
            None => Some(Step::Try(lock)),
            Some(other) => (lock.shared && other.lock.shared).then_some(Step::Join(lock)),
        }
    }

    pub(crate) fn add(&mut self, claim: &Arc<Claim>) {
        let claims = self.0.entry(claim.lock.name).or_default();
        claims.push(claim.clone());
        claim.grant();
    }

    /// The unlock to send, if `claim` was the last on its name.
    pub(crate) fn remove(&mut self, claim: &Arc<Claim>) -> Option<Step> {
        let claims = self.0.get_mut(&claim.lock.name)?;
        claims.retain(|other| !Arc::ptr_eq(other, claim));
        claims.is_empty().then_some(())?;
        self.0.remove(&claim.lock.name);
        crate::runtime::collections::shrink_if_sparse(&mut self.0);
        Some(Step::Unlock(claim.lock))
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        for claim in self.claims() {
            claim.end();
        }
    }
}
