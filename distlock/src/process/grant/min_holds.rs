//! The `min_hold`s of the calls that use one grant.
//!
//! A call and those that re-enter it can each have one, and the key is kept until the last has ended.
//! They are listed one by one, so that a call with `release_on_err` cancels its own and no other.

use std::collections::BTreeMap;

use crate::runtime::clock::CompactInstant;

/// The box makes it one word for the many grants that have no `min_hold`.
#[derive(Default)]
pub(super) struct MinHolds(Option<Box<Ends>>);

struct Ends {
    /// How many calls keep the key until each time.
    calls: BTreeMap<CompactInstant, usize>,
    /// The latest end so far, even if it was cancelled.
    latest: CompactInstant,
}

impl MinHolds {
    /// The end of the one that lasts longest.
    pub(super) fn until(&self) -> Option<CompactInstant> {
        self.0.as_ref()?.calls.keys().next_back().copied()
    }

    /// Until when the store may keep the key. It learns of a cancellation only from the release.
    pub(super) fn stored_until(&self) -> Option<CompactInstant> {
        self.0.as_ref().map(|ends| ends.latest)
    }

    /// Adds one that ends at `until`, and forgets those that ended before `now`.
    pub(super) fn add(&mut self, until: CompactInstant, now: CompactInstant) {
        let (calls, latest) = (BTreeMap::new(), until);
        let ends = self
            .0
            .get_or_insert_with(|| Box::new(Ends { calls, latest }));
        ends.latest = ends.latest.max(until);
        ends.calls = ends.calls.split_off(&now);
        *ends.calls.entry(until).or_default() += 1;
    }

    /// Removes one that ends at `until`.
    pub(super) fn cancel(&mut self, until: CompactInstant) {
        if let Some(ends) = &mut self.0
            && let Some(calls @ 2..) = ends.calls.remove(&until)
        {
            ends.calls.insert(until, calls - 1);
        }
    }
}
