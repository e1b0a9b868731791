//! Carries the server's messages to the tickets that wait for them.

use std::collections::HashMap;
use std::task::Waker;

use parking_lot::Mutex;

use super::names::parse_token;

#[derive(Default)]
struct Mailbox {
    /// The queue number in the last hand-off message.
    handed: Option<u64>,
    /// A message may have been missed.
    stirred: bool,
    waker: Option<Waker>,
}

pub(super) enum Mail {
    Handed(u64),
    Stirred,
}

/// By ticket serial.
#[derive(Default)]
pub(super) struct Mailboxes(Mutex<HashMap<u64, Mailbox>>);

impl Mailboxes {
    /// Opens an empty mailbox. Call it before each ask: a message can come ahead of the answer,
    /// and the answer tells whatever an earlier one did.
    pub(super) fn reset(&self, serial: u64) {
        self.0.lock().insert(serial, Mailbox::default());
    }

    pub(super) fn close(&self, serial: u64) {
        let mut boxes = self.0.lock();
        boxes.remove(&serial);
        if boxes.capacity() > 1024.max(boxes.len() * 8) {
            boxes.shrink_to_fit();
        }
    }

    pub(super) fn check(&self, serial: u64, waker: &Waker) -> Option<Mail> {
        let mut boxes = self.0.lock();
        let mailbox = boxes.get_mut(&serial)?;
        if let Some(number) = mailbox.handed.take() {
            return Some(Mail::Handed(number));
        }
        if std::mem::take(&mut mailbox.stirred) {
            return Some(Mail::Stirred);
        }
        mailbox.waker = Some(waker.clone());
        None
    }

    /// Takes `<queue number> <token>`, and ignores anything else.
    pub(super) fn deliver(&self, message: &[u8]) -> Option<()> {
        let (number, token) = str::from_utf8(message).ok()?.split_once(' ')?;
        let (serial, _) = parse_token(token.as_bytes())?;
        let mut boxes = self.0.lock();
        let mailbox = boxes.get_mut(&serial)?;
        mailbox.handed = Some(number.parse().ok()?);
        let waker = mailbox.waker.take();
        drop(boxes);
        waker.map(Waker::wake)
    }

    /// A subscription ended, so every waiter asks again.
    pub(super) fn stir_all(&self) {
        let stir = |mailbox: &mut Mailbox| {
            mailbox.stirred = true;
            mailbox.waker.take()
        };
        let wakers: Vec<_> = self.0.lock().values_mut().filter_map(stir).collect();
        wakers.into_iter().for_each(Waker::wake);
    }
}
