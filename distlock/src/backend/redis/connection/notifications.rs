//! Delivers a published message to the waiter that it names.
//!
//! A waiter registers before it submits each acquire. The message of a hand-off is the waiter's
//! owner token, and the serial in that token selects the waiter to wake. A message that arrives
//! before the waiter polls is remembered, so none is missed between the acquire and the wait.
//!
//! A notification is only a reason to try again, and never grants a lock. So one that is late,
//! repeated or lost cannot break exclusion.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Waker};

use parking_lot::Mutex;

use super::channel_waiters::ChannelWaiters;
use super::signal::Signal;
use crate::backend::redis::protocol::parse_serial;
use crate::runtime::collections::shrink_if_sparse;

/// The waiters of one `Locker`. All of its connections deliver to this.
#[derive(Default)]
pub(crate) struct Notifications {
    /// The waiters of the native format, by serial. No waker is called while this is locked.
    waiters: Mutex<HashMap<u64, Signal>>,
    /// The waiters of `layout=redisson`, whose messages name no waiter.
    pub(crate) channel_waiters: ChannelWaiters,
    /// Whether the last subscription was refused. It only decides how callers wait, so it needs no
    /// ordering.
    are_unavailable: AtomicBool,
}

impl Notifications {
    /// Whether waiters can expect notifications. Otherwise they poll, and join no queue.
    pub(crate) fn are_available(&self) -> bool {
        !self.are_unavailable.load(Ordering::Relaxed)
    }

    pub(super) fn set_available(&self, are_available: bool) {
        (self.are_unavailable).store(!are_available, Ordering::Relaxed);
    }

    /// Registers a waiter that is about to submit an acquire. An earlier notification is forgotten,
    /// because that acquire will see whatever it announced.
    pub(crate) fn register(&self, serial: u64) {
        self.waiters.lock().insert(serial, Signal::default());
    }

    pub(crate) fn unregister(&self, serial: u64) {
        let mut waiters = self.waiters.lock();
        waiters.remove(&serial);
        shrink_if_sparse(&mut waiters);
    }

    /// Is ready if the waiter has a new notification. It is never ready for one that is not
    /// registered.
    pub(crate) fn poll(&self, serial: u64, waker: &Waker) -> Poll<()> {
        let mut waiters = self.waiters.lock();
        (waiters.get_mut(&serial)).map_or(Poll::Pending, |signal| signal.poll(waker))
    }

    /// Wakes the waiter whose owner token is `message`. A release that keeps the key for `min_hold`
    /// puts a `?` before the token. Any other message wakes all the waiters on `channel`.
    pub(super) fn deliver(&self, channel: &[u8], message: &[u8]) {
        let Some(serial) = parse_serial(message.strip_prefix(b"?").unwrap_or(message)) else {
            return self.channel_waiters.notify(channel);
        };
        let waker = self.waiters.lock().get_mut(&serial).and_then(Signal::set);
        waker.into_iter().for_each(Waker::wake);
    }

    /// Makes every waiter try again, because a message may have been lost or a server replaced.
    pub(crate) fn notify_all(&self) {
        let wakers = Vec::from_iter(self.waiters.lock().values_mut().filter_map(Signal::set));
        wakers.into_iter().for_each(Waker::wake);
        self.channel_waiters.notify_all();
    }
}
