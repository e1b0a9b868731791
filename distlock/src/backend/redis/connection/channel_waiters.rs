//! Wakes the tickets that wait on a channel that other clients share, whatever its message.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;

#[derive(Default)]
struct Bell {
    has_rung: bool,
    waker: Option<Waker>,
}

/// By ticket serial.
type Listeners = HashMap<u64, Bell>;

/// By channel.
#[derive(Default)]
pub(crate) struct Bells(Mutex<HashMap<Arc<[u8]>, Listeners>>);

impl Bells {
    pub(crate) fn reset(&self, channel: &Arc<[u8]>, serial: u64) {
        let mut channels = self.0.lock();
        let bells = channels.entry(channel.clone()).or_default();
        bells.insert(serial, Bell::default());
    }

    pub(crate) fn is_open(&self, channel: &[u8], serial: u64) -> bool {
        (self.0.lock().get(channel)).is_some_and(|bells| bells.contains_key(&serial))
    }

    pub(crate) fn close(&self, channel: &[u8], serial: u64) {
        let mut channels = self.0.lock();
        if let Some(bells) = channels.get_mut(channel)
            && bells.remove(&serial).is_some()
            && bells.is_empty()
        {
            channels.remove(channel);
        }
    }

    pub(crate) fn poll(&self, channel: &[u8], serial: u64, waker: &Waker) -> Poll<()> {
        let mut channels = self.0.lock();
        let Some(bell) = channels.get_mut(channel).and_then(|it| it.get_mut(&serial)) else {
            return Poll::Pending;
        };
        bell.waker = Some(waker.clone());
        match std::mem::take(&mut bell.has_rung) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    }

    pub(crate) fn ring(&self, channel: &[u8]) {
        let wakers = ring(self.0.lock().get_mut(channel).into_iter());
        wakers.into_iter().for_each(Waker::wake);
    }

    pub(crate) fn ring_all(&self) {
        let wakers = ring(self.0.lock().values_mut());
        wakers.into_iter().for_each(Waker::wake);
    }
}

fn ring<'a>(channels: impl Iterator<Item = &'a mut Listeners>) -> Vec<Waker> {
    let ring = |bell: &mut Bell| {
        bell.has_rung = true;
        bell.waker.take()
    };
    (channels.flat_map(HashMap::values_mut).filter_map(ring)).collect()
}
