//! Values ordered by the time at which they are due. Each takes 40 bytes and no allocation of its own.
//!
//! The values are in a slab, and a binary heap has an entry for each. Cancelling a timer removes its
//! value at once, but leaves its entry, because a heap cannot remove from the middle cheaply. When
//! such entries are the majority, they are all removed together.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use slab::Slab;

use super::clock::CompactInstant;

/// This many entries of cancelled timers are not worth removing.
const SLACK: usize = 64;

/// Identifies a timer. It is also the entry in the heap, where it is ordered by its time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TimerId {
    at: CompactInstant,
    /// Tells this timer from others that use the same slot of the slab before or after it.
    serial: u32,
    slot: u32,
}

pub(super) struct TimerHeap<T> {
    values: Slab<(u32, T)>,
    entries: BinaryHeap<Reverse<TimerId>>,
    serial: u32,
}

impl<T> TimerHeap<T> {
    pub(super) const fn new() -> Self {
        Self {
            values: Slab::new(),
            entries: BinaryHeap::new(),
            serial: 0,
        }
    }

    pub(super) fn insert(&mut self, at: CompactInstant, value: T) -> TimerId {
        self.serial = self.serial.wrapping_add(1);
        let serial = self.serial;
        let slot = self.values.insert((serial, value)) as u32;
        let timer = TimerId { at, serial, slot };
        self.entries.push(Reverse(timer));
        timer
    }

    /// Removes a timer and returns its value, or `None` if it has been removed before.
    pub(super) fn cancel(&mut self, timer: TimerId) -> Option<T> {
        if !timer.is_in(&self.values) {
            return None;
        }
        let (_, value) = self.values.remove(timer.slot as usize);
        if self.entries.len() > self.values.len() * 2 + SLACK {
            self.remove_cancelled();
        }
        Some(value)
    }

    fn remove_cancelled(&mut self) {
        self.entries.retain(|entry| entry.0.is_in(&self.values));
    }

    /// Gives back the memory that a burst took.
    pub(super) fn shrink(&mut self) {
        if self.values.capacity() > (self.values.len() + SLACK) * 16 {
            self.remove_cancelled();
            self.values.shrink_to_fit();
            self.entries.shrink_to_fit();
        }
    }

    /// When the earliest timer is due.
    pub(super) fn next_due(&mut self) -> Option<CompactInstant> {
        while !self.entries.peek()?.0.is_in(&self.values) {
            self.entries.pop();
        }
        self.entries.peek().map(|entry| entry.0.at)
    }

    pub(super) fn take_due(&mut self, now: CompactInstant) -> Option<T> {
        self.next_due().filter(|&at| at <= now)?;
        let Reverse(timer) = self.entries.pop()?;
        self.cancel(timer)
    }
}

impl TimerId {
    fn is_in<T>(self, values: &Slab<(u32, T)>) -> bool {
        let value = values.get(self.slot as usize);
        value.is_some_and(|(serial, _)| *serial == self.serial)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::runtime::clock::Clock;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 50,
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn it_does_what_a_sorted_set_does(steps in prop::collection::vec((0..40, 0..20_u64), 2000)) {
            let start = Clock::Monotonic.now();
            let (mut heap, mut model) = (TimerHeap::new(), BTreeSet::new());
            let mut timers = Vec::new();
            for (kind, number) in steps {
                let at = start + Duration::from_secs(number);
                if kind == 0 {
                    let due = model.first().copied().filter(|&(due, _)| due <= at);
                    prop_assert_eq!(heap.take_due(at), due.map(|(_, id)| id));
                    model.retain(|&entry| Some(entry) != due);
                    prop_assert!(heap.next_due() == model.first().map(|&(due, _)| due));
                } else if kind < 14 {
                    model.insert((at, timers.len()));
                    timers.push(heap.insert(at, timers.len()));
                } else if let Some(id) = timers.len().checked_sub(1 + number as usize) {
                    // This is often a timer that is gone, and whose slot has been reused.
                    let was_set = model.remove(&(timers[id].at, id));
                    prop_assert_eq!(heap.cancel(timers[id]), was_set.then_some(id));
                }
                prop_assert!(heap.entries.len() <= model.len() * 2 + SLACK);
            }
        }
    }

    #[test]
    fn a_burst_leaves_little_behind() {
        let (mut heap, now) = (TimerHeap::new(), Clock::Monotonic.now());
        let timers = Vec::from_iter((0..100_000).map(|_| heap.insert(now, ())));
        for timer in timers {
            heap.cancel(timer);
        }
        heap.shrink();
        assert!(heap.values.capacity() + heap.entries.capacity() <= SLACK);
    }
}
