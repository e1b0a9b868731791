//! The state through which one waiter is notified.

use std::task::{Poll, Waker};

/// A flag and a waker. The mutex of the map that holds a signal protects it.
#[derive(Default)]
pub(super) struct Signal {
    /// Whether a notification has arrived that the waiter has not yet seen.
    is_set: bool,
    waker: Option<Waker>,
}

impl Signal {
    /// Records a notification. The caller must wake the returned waker after it has unlocked the
    /// map.
    pub(super) fn set(&mut self) -> Option<Waker> {
        self.is_set = true;
        self.waker.take()
    }

    /// Is ready if a notification has arrived since the last time that this was ready.
    pub(super) fn poll(&mut self, waker: &Waker) -> Poll<()> {
        self.waker = Some(waker.clone());
        match std::mem::take(&mut self.is_set) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    }
}
