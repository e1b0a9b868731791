//! What one lock should do, with no clock, no encoding and no server.

use std::collections::VecDeque;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Exclusive,
    Shared,
    Permits(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ticket {
    pub serial: usize,
    pub mode: Mode,
    /// Whether a hand-off message reaches it.
    pub listens: bool,
}

#[derive(Default)]
pub struct Model {
    pub holders: Vec<Ticket>,
    /// Released, and still taking up a place for `min_hold`.
    pub kept: Vec<Ticket>,
    pub queue: VecDeque<Ticket>,
    /// Who was handed the lock, in order.
    pub told: Vec<Ticket>,
}

impl Model {
    fn mode(&self) -> Option<Mode> {
        self.holders.first().or(self.kept.first()).map(|t| t.mode)
    }

    pub fn taken(&self) -> usize {
        self.holders.len() + self.kept.len()
    }

    fn has_room(&self, mode: Mode) -> bool {
        match (self.mode(), mode) {
            (None, _) | (Some(Mode::Shared), Mode::Shared) => true,
            (Some(held), Mode::Permits(permits)) => held == mode && self.taken() < permits,
            _ => false,
        }
    }

    /// Serves the queue in order, up to the turn of `me`. A waiter that cannot be reached is
    /// dropped at its turn, or as soon as it keeps out someone who would fit.
    fn serve(&mut self, me: Option<Ticket>) {
        while let Some(&head) = self.queue.front().filter(|&&head| Some(head) != me) {
            if !self.has_room(head.mode) {
                let nobody_fits = [Some(Mode::Exclusive), Some(head.mode)].contains(&self.mode());
                if head.listens || nobody_fits {
                    return;
                }
            } else if head.listens {
                self.holders.push(head);
                self.told.push(head);
            }
            self.queue.pop_front();
        }
    }

    pub fn acquire(&mut self, ticket: Ticket, joins: bool) -> bool {
        if self.holders.contains(&ticket) {
            return true;
        }
        self.serve(Some(ticket));
        let is_first = self.queue.front().is_none_or(|&head| head == ticket);
        let is_granted = is_first && self.has_room(ticket.mode);
        if is_granted {
            self.queue.pop_front();
            self.holders.push(ticket);
        } else if joins && !self.queue.contains(&ticket) {
            self.queue.push_back(ticket);
        }
        is_granted
    }

    pub fn release(&mut self, ticket: Ticket, keeps: bool) -> bool {
        let was_holder = self.holders.contains(&ticket);
        self.queue.retain(|&other| other != ticket);
        self.holders.retain(|&other| other != ticket);
        match was_holder && keeps {
            true => self.kept.push(ticket),
            false => self.serve(None),
        }
        was_holder
    }
}
