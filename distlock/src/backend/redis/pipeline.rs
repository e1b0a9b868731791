//! Turns requests into bytes and replies into answers, in order. It does no I/O.

use std::collections::VecDeque;

use redis::{Cmd, Value};
use tokio::sync::oneshot;

use super::op::{self, Op};
use crate::error::Error;

/// Large enough to spread the cost of a script call, small enough to keep the server responsive.
const GROUP: usize = 64;

pub(super) enum Failure {
    /// No connection was made, so it did not run.
    Unsent(Error),
    /// The connection closed; it may have run.
    Cut(Error),
    /// The server went silent; it may have run, or run yet.
    Silent(Error),
    /// It did not run, for a reason that sending it again, on its own, cures or explains.
    Again,
}

pub(super) type Outcome = Result<Value, Failure>;

pub(super) enum Payload {
    Op(Op),
    /// Answered by an array with a value for each.
    Commands(Vec<Cmd>),
}

pub(super) struct Request {
    pub(super) payload: Payload,
    /// Whether it must not share a script call.
    pub(super) alone: bool,
    pub(super) reply: oneshot::Sender<Outcome>,
}

impl Request {
    /// Fails a request that was never written.
    pub(super) fn refuse(self, failure: Failure) {
        if let Payload::Op(op) = &self.payload {
            op.settle();
        }
        let _ = self.reply.send(Err(failure));
    }
}

type Group = Vec<(Op, oneshot::Sender<Outcome>)>;

enum Expected {
    Script(Group),
    Commands {
        count: usize,
        values: Vec<Value>,
        reply: oneshot::Sender<Outcome>,
    },
}

#[derive(Default)]
pub(super) struct Pipeline {
    pub(super) out: Vec<u8>,
    expected: VecDeque<Expected>,
    /// Whether the script has been sent in full on this connection.
    script_known: bool,
}

impl Pipeline {
    pub(super) fn is_idle(&self) -> bool {
        self.expected.is_empty()
    }

    pub(super) fn send(&mut self, requests: impl Iterator<Item = Request>) {
        let mut group = Group::new();
        for request in requests {
            if request.alone || group.len() == GROUP {
                self.send_group(&mut group);
            }
            match request.payload {
                // Its caller has given up, and may have sent the release long ago.
                Payload::Op(op) if op.is_acquire() && request.reply.is_closed() => op.settle(),
                Payload::Op(op) => group.push((op, request.reply)),
                Payload::Commands(commands) => {
                    self.send_group(&mut group);
                    self.send_commands(&commands, request.reply);
                }
            }
            if request.alone {
                self.send_group(&mut group);
            }
        }
        self.send_group(&mut group);
    }

    fn send_group(&mut self, group: &mut Group) {
        if !group.is_empty() {
            op::encode(
                group.iter().map(|(op, _)| op),
                self.script_known,
                &mut self.out,
            );
            self.script_known = true;
            self.expected
                .push_back(Expected::Script(std::mem::take(group)));
        }
    }

    fn send_commands(&mut self, commands: &[Cmd], reply: oneshot::Sender<Outcome>) {
        for command in commands {
            command.write_packed_command(&mut self.out);
        }
        self.expected.push_back(Expected::Commands {
            count: commands.len(),
            values: Vec::with_capacity(commands.len()),
            reply,
        });
    }

    /// Takes the next reply, and returns how many callers it answered. `None` if it fits nothing
    /// that was sent: later replies would then go to the wrong callers.
    pub(super) fn receive(&mut self, value: Value) -> Option<usize> {
        match self.expected.pop_front()? {
            Expected::Script(group) => self.answer_group(group, value),
            Expected::Commands {
                count,
                mut values,
                reply,
            } => {
                values.push(value);
                if values.len() < count {
                    self.expected.push_front(Expected::Commands {
                        count,
                        values,
                        reply,
                    });
                    return Some(0);
                }
                let _ = reply.send(Ok(Value::Array(values)));
                Some(1)
            }
        }
    }

    fn answer_group(&mut self, group: Group, value: Value) -> Option<usize> {
        let count = group.len();
        let mut group = group.into_iter();
        let mut answer = |outcome| {
            if let Some((op, reply)) = group.next() {
                op.settle();
                let _ = reply.send(outcome);
            }
        };
        match value {
            Value::Array(values) if values.len() == count => {
                values.into_iter().map(Ok).for_each(answer)
            }
            // The script catches its operations' errors, so this one kept it from starting.
            Value::ServerError(refusal) => {
                let forgotten = refusal.code() == "NOSCRIPT";
                self.script_known = false;
                match forgotten || count > 1 {
                    true => (0..count).for_each(|_| answer(Err(Failure::Again))),
                    false => answer(Ok(Value::ServerError(refusal))),
                }
            }
            _ => return None,
        }
        Some(count)
    }

    pub(super) fn fail(self, failure: impl Fn() -> Failure) {
        for expected in self.expected {
            match expected {
                Expected::Script(group) => {
                    group
                        .into_iter()
                        .for_each(|(_, reply)| drop(reply.send(Err(failure()))));
                }
                Expected::Commands { reply, .. } => drop(reply.send(Err(failure()))),
            }
        }
    }
}
