//! The `min_hold`s of the calls that use one grant.
//!
//! A call and those that re-enter it can each have one, and the key is kept until the last has ended.
//! They are listed one by one, so that a call with `release_on_err` cancels its own and no other.

use std::collections::BTreeMap;

use crate::runtime::clock::CompactInstant;

/// How many calls keep the key until each time. The box makes it one word for the many grants that
/// have no `min_hold`.
#[derive(Default)]
#[expect(clippy::box_collection)]
pub(super) struct MinHolds(Option<Box<BTreeMap<CompactInstant, usize>>>);

impl MinHolds {
    /// The end of the one that lasts longest.
    pub(super) fn until(&self) -> Option<CompactInstant> {
        self.0.as_ref()?.keys().next_back().copied()
    }

    /// Adds one that ends at `until`, and forgets those that ended before `now`.
    pub(super) fn add(&mut self, until: CompactInstant, now: CompactInstant) {
        let ends = self.0.get_or_insert_default();
        **ends = ends.split_off(&now);
        *ends.entry(until).or_default() += 1;
    }

    /// Removes one that ends at `until`.
    pub(super) fn cancel(&mut self, until: CompactInstant) {
        if let Some(ends) = &mut self.0
            && let Some(calls @ 2..) = ends.remove(&until)
        {
            ends.insert(until, calls - 1);
        }
    }
}
