//! Remembers the contended keys whose callers come straight back, as a loop around a locked call does.
//!
//! The table has a fixed size, and keys that share a cell overwrite each other. It decides only
//! whether a turn is kept. So a wrong answer costs some time, and never affects exclusion.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use parking_lot::Mutex;

use crate::runtime::clock::CompactInstant;

/// A call has come straight back if it began within this time after the last one returned. That is
/// less than a hand-off between processes takes, so it is worth waiting for.
pub(super) const MAX_GAP: Duration = Duration::from_micros(100);

/// This many calls in a row must have come straight back. Requests that arrive independently of each
/// other often do so once by chance.
const MIN_STREAK: u8 = 3;

pub(super) struct RepeatCallers([Mutex<Cell>; 32]);

#[derive(Default)]
struct Cell {
    key_hash: u64,
    /// When the key's last call returned. The next call takes it.
    returned_at: Option<CompactInstant>,
    /// How many of the key's last calls came straight back.
    streak: u8,
}

impl RepeatCallers {
    pub(super) fn new() -> Self {
        Self(Default::default())
    }

    /// Records a call that `began` then, and returns whether its caller is expected back.
    pub(super) fn on_call(&self, key: &str, began: CompactInstant) -> bool {
        self.update(key, |cell| {
            let is_close = |returned_at| (returned_at..=returned_at + MAX_GAP).contains(&began);
            cell.streak = match cell.returned_at.take().is_some_and(is_close) {
                true => cell.streak.saturating_add(1),
                false => 0,
            };
            cell.streak >= MIN_STREAK
        })
    }

    pub(super) fn on_return(&self, key: &str, now: CompactInstant) {
        self.update(key, |cell| cell.returned_at = Some(now));
    }

    fn update<T>(&self, key: &str, change: impl FnOnce(&mut Cell) -> T) -> T {
        let key_hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(key);
        let mut cell = self.0[key_hash as usize % self.0.len()].lock();
        if cell.key_hash != key_hash {
            *cell = Cell {
                key_hash,
                ..Cell::default()
            };
        }
        change(&mut cell)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::clock::Clock;

    /// Makes a call after each gap, and returns which of the callers were expected back.
    fn expected_after<const N: usize>(gaps_in_micros: [i64; N]) -> [bool; N] {
        let (callers, mut now) = (RepeatCallers::new(), Clock::Monotonic.now());
        gaps_in_micros.map(|gap| {
            callers.on_return("key", now);
            let length = Duration::from_micros(gap.unsigned_abs());
            let began = if gap < 0 { now - length } else { now + length };
            now = now + Duration::from_secs(1);
            callers.on_call("key", began)
        })
    }

    #[test]
    fn a_caller_is_expected_back_after_three_short_gaps_in_a_row() {
        assert_eq!(expected_after([0, 100, 5, 5]), [false, false, true, true]);
    }

    #[test]
    fn a_long_gap_or_a_call_that_was_already_waiting_ends_the_streak() {
        for gap in [101, -1] {
            let expected = expected_after([5, 5, 5, gap, 5, 5, 5]);
            assert_eq!(expected, [false, false, true, false, false, false, true]);
        }
    }
}
