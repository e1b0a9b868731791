//! What one lock should do, with no clock, no encoding and no server.

use std::collections::VecDeque;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Exclusive,
    Shared,
    Permits(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Owner {
    pub serial: usize,
    pub mode: Mode,
    /// Whether a hand-off message reaches it.
    pub listens: bool,
}

#[derive(Default)]
pub struct Model {
    pub holders: Vec<Owner>,
    /// Owners that have released, but still count as holders because of `min_hold`.
    pub kept: Vec<Owner>,
    pub queue: VecDeque<Owner>,
    /// The owners that were notified of a hand-off, in order.
    pub notified: Vec<Owner>,
}

impl Model {
    fn mode(&self) -> Option<Mode> {
        self.holders.first().or(self.kept.first()).map(|t| t.mode)
    }

    pub fn holder_count(&self) -> usize {
        self.holders.len() + self.kept.len()
    }

    fn has_room(&self, mode: Mode) -> bool {
        match (self.mode(), mode) {
            (None, _) | (Some(Mode::Shared), Mode::Shared) => true,
            (Some(held), Mode::Permits(permits)) => held == mode && self.holder_count() < permits,
            _ => false,
        }
    }

    /// Grants to the waiters in order, and stops at `me`. A waiter that cannot be reached is
    /// dropped at its turn, or as soon as it keeps out someone who would fit.
    fn grant_to_waiters(&mut self, me: Option<Owner>) {
        while let Some(&head) = self.queue.front().filter(|&&head| Some(head) != me) {
            if !self.has_room(head.mode) {
                let nobody_fits = [Some(Mode::Exclusive), Some(head.mode)].contains(&self.mode());
                if head.listens || nobody_fits {
                    return;
                }
            } else if head.listens {
                self.holders.push(head);
                self.notified.push(head);
            }
            self.queue.pop_front();
        }
    }

    pub fn acquire(&mut self, owner: Owner, enqueues: bool) -> bool {
        if self.holders.contains(&owner) {
            return true;
        }
        self.grant_to_waiters(Some(owner));
        let is_first = self.queue.front().is_none_or(|&head| head == owner);
        let is_granted = is_first && self.has_room(owner.mode);
        if is_granted {
            self.queue.pop_front();
            self.holders.push(owner);
        } else if enqueues && !self.queue.contains(&owner) {
            self.queue.push_back(owner);
        }
        is_granted
    }

    pub fn release(&mut self, owner: Owner, keeps: bool) -> bool {
        let was_holder = self.holders.contains(&owner);
        self.queue.retain(|&other| other != owner);
        self.holders.retain(|&other| other != owner);
        match was_holder && keeps {
            true => self.kept.push(owner),
            false => self.grant_to_waiters(None),
        }
        was_holder
    }
}
