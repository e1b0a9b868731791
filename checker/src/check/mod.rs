//! The rules that a history must keep.

pub mod exclusion;
pub mod fencing;
pub mod progress;
#[cfg(test)]
mod tests;

/// A guarantee that the checker tests. docs/checker.md states them in full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// No lease is valid at the same time as an exclusive lease on the same key.
    Exclusion,
    /// A semaphore never has more holders than permits.
    Permits,
    /// A key is not granted during another holder's `min_hold`.
    MinHold,
    /// The fencing numbers of a key always rise.
    FenceOrder,
    /// No write that the register accepted is lost.
    NoLostUpdate,
    /// The workers acquire locks again after each fault, and finish when told to.
    Progress,
    /// The store is empty once the workers are idle.
    NoLeftovers,
}

#[derive(Clone, Debug)]
pub struct Violation {
    pub rule: Rule,
    pub detail: String,
}

impl Rule {
    pub(crate) fn violation(self, detail: String) -> Violation {
        Violation { rule: self, detail }
    }
}
