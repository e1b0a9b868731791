//! Carries the server's messages to the tickets that wait for them.
//!
//! A connection delivers in the order in which the server acted. So a hand-off that follows the
//! answer to a ticket's last ask, on the same connection, was made after that ask was sent. Of any
//! other message the age is unknown, and it only prompts another ask.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;

use super::bells::Bells;
use super::names::parse_serial;
use super::op::Subject;

/// With more waiting, hand-offs are confirmed by an ask. Thousands of claims that came together
/// could not all be extended within their second.
const CROWD: usize = 256;

struct Mailbox {
    subject: Arc<Subject>,
    /// What carries the last ask.
    link: LinkId,
    mail: Option<Mail>,
    waker: Option<Waker>,
}

pub(super) type LinkId = u32;

#[derive(Clone, Copy)]
pub(super) enum Mail {
    /// The key was handed over after the last ask.
    Handed,
    Stirred,
}

#[derive(Default)]
pub(super) struct Mailboxes {
    /// By ticket serial.
    boxes: Mutex<HashMap<u64, Mailbox>>,
    pub(super) bells: Bells,
}

impl Mailboxes {
    /// Opens an empty mailbox for an ask that is counted as unanswered, and not yet submitted.
    pub(super) fn reset(&self, subject: &Arc<Subject>, link: LinkId) {
        let mailbox = Mailbox {
            subject: subject.clone(),
            link,
            mail: None,
            waker: None,
        };
        self.boxes.lock().insert(subject.serial, mailbox);
    }

    pub(super) fn close(&self, serial: u64) {
        let mut boxes = self.boxes.lock();
        boxes.remove(&serial);
        if boxes.capacity() > 1024.max(boxes.len() * 8) {
            boxes.shrink_to_fit();
        }
    }

    pub(super) fn check(&self, serial: u64, waker: &Waker) -> Option<Mail> {
        let mut boxes = self.boxes.lock();
        let mailbox = boxes.get_mut(&serial)?;
        mailbox.waker = Some(waker.clone());
        mailbox.mail.take()
    }

    /// Takes a token, which is a hand-off, or `?` and a token, which is a reason to ask again.
    pub(super) fn deliver(&self, message: &[u8], link: LinkId) -> Option<()> {
        let mut boxes = self.boxes.lock();
        let nudged = message.strip_prefix(b"?");
        let may_claim = nudged.is_none() && boxes.len() <= CROWD;
        let mailbox = boxes.get_mut(&parse_serial(nudged.unwrap_or(message))?)?;
        let follows_answer = mailbox.link == link && mailbox.subject.unanswered() == 0;
        mailbox.mail = Some(if follows_answer && may_claim {
            Mail::Handed
        } else {
            Mail::Stirred
        });
        let waker = mailbox.waker.take();
        drop(boxes);
        waker.map(Waker::wake)
    }

    /// A message may have been missed, or its sender replaced, so every waiter asks again.
    pub(super) fn stir_all(&self) {
        let stir = |mailbox: &mut Mailbox| {
            mailbox.mail = Some(Mail::Stirred);
            mailbox.waker.take()
        };
        let wakers: Vec<_> = self.boxes.lock().values_mut().filter_map(stir).collect();
        wakers.into_iter().for_each(Waker::wake);
        self.bells.ring_all();
    }
}
