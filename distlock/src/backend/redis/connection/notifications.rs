//! Wakes the ticket that a message of the server names.
//!
//! A message is only a reason to ask again. No lock is granted by one, so it does no harm for a
//! message to be old, out of order or lost.

use std::collections::HashMap;
use std::task::{Poll, Waker};

use parking_lot::Mutex;

use super::channel_waiters::Bells;
use crate::backend::redis::protocol::keys::parse_serial;

#[derive(Default)]
struct Mailbox {
    has_mail: bool,
    waker: Option<Waker>,
}

impl Mailbox {
    fn fill(&mut self) -> Option<Waker> {
        self.has_mail = true;
        self.waker.take()
    }
}

#[derive(Default)]
pub(crate) struct Mailboxes {
    /// By ticket serial.
    boxes: Mutex<HashMap<u64, Mailbox>>,
    pub(crate) bells: Bells,
}

impl Mailboxes {
    /// Opens an empty mailbox for an ask that is about to be submitted.
    pub(crate) fn reset(&self, serial: u64) {
        self.boxes.lock().insert(serial, Mailbox::default());
    }

    pub(crate) fn close(&self, serial: u64) {
        let mut boxes = self.boxes.lock();
        boxes.remove(&serial);
        crate::runtime::collections::shrink_if_sparse(&mut boxes);
    }

    pub(crate) fn poll(&self, serial: u64, waker: &Waker) -> Poll<()> {
        let mut boxes = self.boxes.lock();
        let Some(mailbox) = boxes.get_mut(&serial) else {
            return Poll::Pending;
        };
        mailbox.waker = Some(waker.clone());
        match std::mem::take(&mut mailbox.has_mail) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    }

    /// Takes a token, with or without a `?` before it. Any other message rings the channel's bells.
    pub(crate) fn deliver(&self, channel: &[u8], message: &[u8]) {
        let Some(serial) = parse_serial(message.strip_prefix(b"?").unwrap_or(message)) else {
            return self.bells.ring(channel);
        };
        let waker = self.boxes.lock().get_mut(&serial).and_then(Mailbox::fill);
        waker.into_iter().for_each(Waker::wake);
    }

    /// A message may have been missed, or its sender replaced, so every waiter asks again.
    pub(crate) fn stir_all(&self) {
        let wakers = Vec::from_iter(self.boxes.lock().values_mut().filter_map(Mailbox::fill));
        wakers.into_iter().for_each(Waker::wake);
        self.bells.ring_all();
    }
}
