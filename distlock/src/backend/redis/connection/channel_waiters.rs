//! Wakes all the waiters on a channel when any message is published there.
//!
//! `layout=redisson` needs this, because each of its locks has one channel that all clients share,
//! and a message names no waiter. As in `notifications.rs`, a waiter registers before it submits
//! each acquire, and a message only makes it try again.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;

use super::signal::Signal;

/// The waiters on one channel, by the serial of their handle.
type Waiters = HashMap<u64, Signal>;

/// The waiters on each channel that has any. No waker is called while the mutex is held.
#[derive(Default)]
pub(crate) struct ChannelWaiters(Mutex<HashMap<Arc<[u8]>, Waiters>>);

impl ChannelWaiters {
    /// Registers a waiter, and forgets any earlier notification for it.
    pub(crate) fn register(&self, channel: &Arc<[u8]>, serial: u64) {
        let mut channels = self.0.lock();
        let waiters = channels.entry(channel.clone()).or_default();
        waiters.insert(serial, Signal::default());
    }

    pub(crate) fn is_registered(&self, channel: &[u8], serial: u64) -> bool {
        (self.0.lock().get(channel)).is_some_and(|waiters| waiters.contains_key(&serial))
    }

    pub(crate) fn unregister(&self, channel: &[u8], serial: u64) {
        let mut channels = self.0.lock();
        if let Some(waiters) = channels.get_mut(channel)
            && waiters.remove(&serial).is_some()
            && waiters.is_empty()
        {
            channels.remove(channel);
        }
    }

    pub(crate) fn poll(&self, channel: &[u8], serial: u64, waker: &Waker) -> Poll<()> {
        let mut channels = self.0.lock();
        let signal = channels.get_mut(channel).and_then(|it| it.get_mut(&serial));
        signal.map_or(Poll::Pending, |signal| signal.poll(waker))
    }

    pub(super) fn notify(&self, channel: &[u8]) {
        let wakers = set_signals(self.0.lock().get_mut(channel).into_iter());
        wakers.into_iter().for_each(Waker::wake);
    }

    pub(super) fn notify_all(&self) {
        let wakers = set_signals(self.0.lock().values_mut());
        wakers.into_iter().for_each(Waker::wake);
    }
}

fn set_signals<'a>(channels: impl Iterator<Item = &'a mut Waiters>) -> Vec<Waker> {
    let signals = channels.flat_map(HashMap::values_mut);
    signals.filter_map(Signal::set).collect()
}
