//! Decides whether a link stays awake for a reply.
//!
//! A server on the same host answers in less time than it takes to put a core to sleep and wake it.
//! Any other server does not, so after a run of vigils in vain most requests get none.

use std::time::{Duration, Instant};

const LONGEST: Duration = Duration::from_micros(100);
/// A near server is late a few times in a row whenever its core has gone to sleep.
const MISSES_FORGIVEN: u32 = 8;
const SKIPPED: u32 = 256;

#[derive(Default)]
pub(super) struct Vigil {
    until: Option<Instant>,
    misses_in_a_row: u32,
    to_skip: u32,
}

impl Vigil {
    pub(super) fn begin(&mut self, now: Instant) {
        match self.to_skip.checked_sub(1) {
            Some(fewer) => self.to_skip = fewer,
            None => self.until = Some(now + LONGEST),
        }
    }

    pub(super) fn goes_on(&mut self, now: impl FnOnce() -> Instant) -> bool {
        if self.until.take_if(|until| now() >= *until).is_some() {
            if self.misses_in_a_row < MISSES_FORGIVEN {
                self.misses_in_a_row += 1;
            } else {
                self.to_skip = SKIPPED;
            }
        }
        self.until.is_some()
    }

    pub(super) fn answered(&mut self, now: impl Fn() -> Instant) {
        if self.goes_on(now) {
            (self.until, self.misses_in_a_row) = (None, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For how many of `requests` it stays awake, if each is answered after `round_trip`.
    fn kept(vigil: &mut Vigil, requests: usize, round_trip: Duration) -> usize {
        let sent = Instant::now();
        let is_kept = |_: &usize| {
            vigil.begin(sent);
            let is_kept = vigil.goes_on(|| sent);
            vigil.answered(|| sent + round_trip);
            assert!(!vigil.goes_on(|| sent));
            is_kept
        };
        (0..requests).filter(is_kept).count()
    }

    #[test]
    fn a_far_server_gets_few_vigils_until_it_is_near_again() {
        let (near, far) = (LONGEST / 2, LONGEST * 2);
        let mut vigil = Vigil::default();
        assert_eq!(kept(&mut vigil, 1000, near), 1000);
        kept(&mut vigil, MISSES_FORGIVEN as usize, far);
        assert_eq!(kept(&mut vigil, 1000, near), 1000);
        assert!(kept(&mut vigil, 10_000, far) < 50);
        assert!(kept(&mut vigil, 1000, near) >= 1000 - SKIPPED as usize);
    }

    #[test]
    fn it_ends_without_an_answer() {
        let (mut vigil, sent) = (Vigil::default(), Instant::now());
        vigil.begin(sent);
        assert!(!vigil.goes_on(|| sent + LONGEST));
    }
}
