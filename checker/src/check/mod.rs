//! The rules that a history must keep.

pub mod exclusion;
pub mod fencing;
pub mod progress;
#[cfg(test)]
mod tests;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// No valid lease beside an exclusive one.
    Exclusion,
    /// No more holders than permits.
    Permits,
    /// No grant during another's `min_hold`.
    MinHold,
    FenceOrder,
    NoLostUpdate,
    Progress,
    NothingLeft,
}

#[derive(Clone, Debug)]
pub struct Violation {
    pub rule: Rule,
    pub detail: String,
}

impl Rule {
    pub(crate) fn broken(self, detail: String) -> Violation {
        Violation { rule: self, detail }
    }
}
