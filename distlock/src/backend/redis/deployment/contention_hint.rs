//! Remembers which keys were contended last time, so that they skip a `SET` that would fail.
//! It is only a hint, of a fixed size: a wrong one costs a round trip or a script call.

use std::sync::atomic::{AtomicU16, Ordering};

use crc16::{State, XMODEM};

pub(crate) struct Demand([AtomicU16; 256]);

impl Demand {
    pub(crate) fn new() -> Self {
        Self([const { AtomicU16::new(0) }; 256])
    }

    fn cell(&self, key: &str) -> (&AtomicU16, u16) {
        let sum = State::<XMODEM>::calculate(key.as_bytes());
        (&self.0[usize::from(sum) % self.0.len()], sum | 1)
    }

    pub(crate) fn is_high(&self, key: &str) -> bool {
        let (cell, mark) = self.cell(key);
        cell.load(Ordering::Relaxed) == mark
    }

    pub(crate) fn note(&self, key: &str, is_high: bool) {
        let (cell, mark) = self.cell(key);
        cell.store(if is_high { mark } else { 0 }, Ordering::Relaxed);
    }
}
