//! Values by the time that they are due, in 40 bytes each and with no allocation of their own.
//!
//! Nearly every alarm is cancelled. That frees its value at once, but leaves its mark in the heap
//! until such marks are the majority, and are swept out together.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use slab::Slab;

use super::clock::CompactInstant;

/// Fewer marks than this are not worth a sweep.
const SLACK: usize = 64;

/// Names a value, to cancel it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Alarm {
    at: CompactInstant,
    /// Tells apart the values that have had one slot.
    serial: u32,
    slot: u32,
}

pub(crate) struct Schedule<T> {
    values: Slab<(u32, T)>,
    marks: BinaryHeap<Reverse<Alarm>>,
    serial: u32,
}

impl<T> Schedule<T> {
    pub(crate) const fn new() -> Self {
        Self {
            values: Slab::new(),
            marks: BinaryHeap::new(),
            serial: 0,
        }
    }

    pub(crate) fn set(&mut self, at: CompactInstant, value: T) -> Alarm {
        self.serial = self.serial.wrapping_add(1);
        let serial = self.serial;
        let slot = self.values.insert((serial, value)) as u32;
        let alarm = Alarm { at, serial, slot };
        self.marks.push(Reverse(alarm));
        alarm
    }

    /// `None` if it has been taken already.
    pub(crate) fn cancel(&mut self, alarm: Alarm) -> Option<T> {
        if !alarm.is_in(&self.values) {
            return None;
        }
        let (_, value) = self.values.remove(alarm.slot as usize);
        if self.marks.len() > self.values.len() * 2 + SLACK {
            self.sweep();
        }
        Some(value)
    }

    fn sweep(&mut self) {
        self.marks.retain(|mark| mark.0.is_in(&self.values));
    }

    /// Gives back the memory that a burst took.
    pub(crate) fn shrink(&mut self) {
        if self.values.capacity() > (self.values.len() + SLACK) * 16 {
            self.sweep();
            self.values.shrink_to_fit();
            self.marks.shrink_to_fit();
        }
    }

    /// When the first value is due.
    pub(crate) fn next(&mut self) -> Option<CompactInstant> {
        while !self.marks.peek()?.0.is_in(&self.values) {
            self.marks.pop();
        }
        self.marks.peek().map(|mark| mark.0.at)
    }

    pub(crate) fn take_due(&mut self, now: CompactInstant) -> Option<T> {
        self.next().filter(|&at| at <= now)?;
        let Reverse(alarm) = self.marks.pop()?;
        self.cancel(alarm)
    }
}

impl Alarm {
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
            let (mut schedule, mut model) = (Schedule::new(), BTreeSet::new());
            let mut alarms = Vec::new();
            for (kind, number) in steps {
                let at = start + Duration::from_secs(number);
                if kind == 0 {
                    let due = model.first().copied().filter(|&(due, _)| due <= at);
                    prop_assert_eq!(schedule.take_due(at), due.map(|(_, id)| id));
                    model.retain(|&entry| Some(entry) != due);
                    prop_assert!(schedule.next() == model.first().map(|&(due, _)| due));
                } else if kind < 14 {
                    model.insert((at, alarms.len()));
                    alarms.push(schedule.set(at, alarms.len()));
                } else if let Some(id) = alarms.len().checked_sub(1 + number as usize) {
                    // Often one that is gone, and whose slot another has.
                    let was_set = model.remove(&(alarms[id].at, id));
                    prop_assert_eq!(schedule.cancel(alarms[id]), was_set.then_some(id));
                }
                prop_assert!(schedule.marks.len() <= model.len() * 2 + SLACK);
            }
        }
    }

    #[test]
    fn a_burst_leaves_little_behind() {
        let (mut schedule, now) = (Schedule::new(), Clock::Monotonic.now());
        let alarms = Vec::from_iter((0..100_000).map(|_| schedule.set(now, ())));
        for alarm in alarms {
            schedule.cancel(alarm);
        }
        schedule.shrink();
        assert!(schedule.values.capacity() + schedule.marks.capacity() <= SLACK);
    }
}
