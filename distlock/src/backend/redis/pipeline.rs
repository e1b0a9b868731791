//! Turns requests into bytes and replies into answers, in order. It does no I/O.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use redis::{Cmd, Value, cmd};

use super::op::{self, Op};
use super::promise::{Failure, Promise};
use super::subscriptions::Subscriptions;
use super::wire::{self, Script};

/// Large enough to spread the cost of a script call, small enough to keep the server responsive.
const GROUP: usize = 64;

pub(super) enum Payload {
    Op(Op),
    /// Answered by an array with a value for each.
    Commands(Vec<Cmd>),
    /// A subscription, which is not answered.
    Listen(Arc<[u8]>),
}

#[derive(Clone, Copy, Default)]
pub(super) struct Manner {
    /// It must not share a script call.
    pub(super) alone: bool,
    /// It follows a key into a cluster slot that is still being moved.
    pub(super) asking: bool,
}

pub(super) struct Request {
    pub(super) payload: Payload,
    pub(super) manner: Manner,
    pub(super) reply: Promise,
}

impl Request {
    /// Fails a request that was never written.
    pub(super) fn refuse(self, failure: Failure) {
        if let Payload::Op(op) = &self.payload {
            op.settle();
        }
        self.reply.keep(Err(failure));
    }
}

/// Holds every answer back until this many replicas have the writes before it.
#[derive(Clone, Copy)]
pub(super) struct Replication {
    pub(super) replicas: u32,
    pub(super) timeout: Duration,
}

type Group = Vec<(Op, Promise)>;

enum Expected {
    Script(Script, Group),
    Set(Op, Promise),
    Commands {
        count: usize,
        values: Vec<Value>,
        reply: Promise,
    },
    /// A reply of no interest.
    Ignored,
    /// A change of subscription has a reply only if it fails, so a `PING` marks its end.
    Pong {
        channel: Arc<[u8]>,
        subscribing: bool,
        refused: bool,
    },
    Wait(u32),
}

#[derive(Default)]
pub(super) struct Pipeline {
    pub(super) out: Vec<u8>,
    expected: VecDeque<Expected>,
    /// Which scripts have been sent in full on this connection.
    known: [bool; 3],
    /// What is gathered for each script, and for `SET`.
    groups: [Group; 3],
    sets: Group,
    replication: Option<Replication>,
    /// Successes that await the replicas.
    held: Vec<(Promise, Value)>,
    subscriptions: Subscriptions,
    pub(super) has_shards: bool,
    /// Set when the server denies a subscription for good.
    pub(super) is_deaf: bool,
}

impl Pipeline {
    pub(super) fn new(replication: Option<Replication>) -> Self {
        Self {
            replication,
            ..Self::default()
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.expected.is_empty()
    }

    /// `WAIT` stalls its connection, so what comes meanwhile is better saved for the next one.
    pub(super) fn is_stalled(&self) -> bool {
        self.replication.is_some() && !self.is_idle()
    }

    /// Operations on different tickets may change places, to share a call.
    pub(super) fn send(&mut self, requests: impl Iterator<Item = Request>) {
        for Request {
            payload,
            manner,
            reply,
        } in requests
        {
            match payload {
                // Its caller has given up, and may have sent the release long ago.
                Payload::Op(op) if op.is_acquire() && reply.is_abandoned() => op.settle(),
                Payload::Op(op) => self.gather(op, manner, reply),
                Payload::Commands(commands) => self.send_commands(&commands, reply),
                Payload::Listen(channel) => self.listen(&channel),
            }
        }
        self.send_gathered();
        if let Some(Replication { replicas, timeout }) = self.replication {
            self.write(
                cmd("WAIT").arg(replicas).arg(op::millis(timeout)),
                Expected::Wait(replicas),
            );
        }
    }

    fn write(&mut self, command: &Cmd, expected: Expected) {
        command.write_packed_command(&mut self.out);
        self.expected.push_back(expected);
    }

    fn gather(&mut self, op: Op, manner: Manner, reply: Promise) {
        // A release must stay behind an ask of its own ticket.
        if manner.alone || (!op.is_acquire() && op.subject.unanswered() > 0) {
            self.send_gathered();
        }
        if let Some(channel) = op.listens_on() {
            self.listen(channel);
        }
        if manner.asking {
            self.write(&cmd("ASKING"), Expected::Ignored);
        }
        let group = match Script::of(op.verb) {
            Some(script) => &mut self.groups[script as usize],
            None => &mut self.sets,
        };
        group.push((op, reply));
        if manner.alone || group.len() == GROUP {
            self.send_gathered();
        }
    }

    fn send_gathered(&mut self) {
        for script in Script::ALL {
            let group = std::mem::take(&mut self.groups[script as usize]);
            if !group.is_empty() {
                let known = std::mem::replace(&mut self.known[script as usize], true);
                wire::call(script, group.iter().map(|(op, _)| op), known, &mut self.out);
                self.expected.push_back(Expected::Script(script, group));
            }
        }
        for (op, reply) in self.sets.drain(..) {
            wire::set_if_absent(&op, &mut self.out);
            self.expected.push_back(Expected::Set(op, reply));
        }
    }
    fn send_commands(&mut self, commands: &[Cmd], reply: Promise) {
        for command in commands {
            command.write_packed_command(&mut self.out);
        }
        self.expected.push_back(Expected::Commands {
            count: commands.len(),
            values: Vec::with_capacity(commands.len()),
            reply,
        });
    }

    fn listen(&mut self, channel: &Arc<[u8]>) {
        if self.subscriptions.want(channel) {
            self.change_subscription(channel.clone(), true);
        }
    }

    fn change_subscription(&mut self, channel: Arc<[u8]>, subscribing: bool) {
        let command = match (subscribing, self.has_shards) {
            (true, true) => "SSUBSCRIBE",
            (false, true) => "SUNSUBSCRIBE",
            (true, false) => "SUBSCRIBE",
            (false, false) => "UNSUBSCRIBE",
        };
        cmd(command)
            .arg(&*channel)
            .write_packed_command(&mut self.out);
        self.write(
            &cmd("PING"),
            Expected::Pong {
                channel,
                subscribing,
                refused: false,
            },
        );
    }

    pub(super) fn drop_unused_subscriptions(&mut self) {
        for channel in self.subscriptions.take_unused() {
            self.change_subscription(channel, false);
        }
    }

    /// Takes the server's word that a subscription is over. False if we had asked for that.
    pub(super) fn was_cut_off(&mut self, ended: &[u8]) -> bool {
        let asked = matches!(
            self.expected.front(),
            Some(Expected::Pong { channel, subscribing: false, .. }) if **channel == *ended
        );
        if !asked {
            self.subscriptions.ended(ended);
        }
        !asked
    }

    /// Takes the next reply, and returns how many callers it answered. `None` if it fits nothing
    /// that was sent: later replies would then go to the wrong callers.
    pub(super) fn receive(&mut self, value: Value) -> Option<usize> {
        match self.expected.pop_front()? {
            Expected::Script(script, group) => self.answer_group(script, group, value),
            Expected::Set(op, reply) => {
                op.settle();
                reply.keep(Ok(value));
                Some(1)
            }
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
                reply.keep(Ok(Value::Array(values)));
                Some(1)
            }
            Expected::Ignored => Some(0),
            Expected::Pong {
                channel,
                subscribing,
                refused,
            } => {
                if let (Value::ServerError(refusal), false) = (&value, refused) {
                    if subscribing {
                        self.subscriptions.ended(&channel);
                        self.is_deaf |= refusal.code() == "NOPERM";
                    }
                    self.expected.push_front(Expected::Pong {
                        channel,
                        subscribing,
                        refused: true,
                    });
                }
                Some(0)
            }
            Expected::Wait(replicas) => {
                let enough = matches!(value, Value::Int(acks) if acks >= replicas.into());
                let count = self.held.len();
                for (reply, answer) in self.held.drain(..) {
                    let outcome = enough.then_some(answer);
                    reply.keep(outcome.ok_or_else(|| Failure::Unreplicated(value.clone())));
                }
                Some(count)
            }
        }
    }

    fn answer_group(&mut self, script: Script, group: Group, value: Value) -> Option<usize> {
        let count = group.len();
        let mut group = group.into_iter();
        let mut answer = |outcome| {
            let Some((op, reply)) = group.next() else {
                return;
            };
            op.settle();
            match outcome {
                Ok(success @ Value::Int(1..)) if self.replication.is_some() => {
                    self.held.push((reply, success))
                }
                outcome => reply.keep(outcome),
            }
        };
        match value {
            Value::Array(values) if values.len() == count => {
                values.into_iter().map(Ok).for_each(answer)
            }
            lone @ Value::Int(_) if count == 1 => answer(Ok(lone)),
            holder @ Value::BulkString(_) if count == 1 && script == Script::Lock => {
                answer(Ok(holder))
            }
            Value::BulkString(digits) if digits.len() == count => {
                let number = |digit: u8| Value::Int(i64::from(digit) - i64::from(b'0'));
                digits.into_iter().map(number).map(Ok).for_each(answer);
            }
            // Running again, each alone, is safe, and shows whose error this is.
            Value::ServerError(refusal) => {
                let forgotten = refusal.code() == "NOSCRIPT";
                self.known[script as usize] = false;
                match forgotten || count > 1 {
                    true => (0..count).for_each(|_| answer(Err(Failure::Again))),
                    false => answer(Ok(Value::ServerError(refusal))),
                }
            }
            _ => return None,
        }
        Some(count)
    }

    /// Nudges every caller.
    pub(super) fn nudge(&mut self) {
        self.held.iter_mut().for_each(|(reply, _)| reply.nudge());
        for expected in &mut self.expected {
            match expected {
                Expected::Script(_, group) => group.iter_mut().for_each(|(_, reply)| reply.nudge()),
                Expected::Commands { reply, .. } | Expected::Set(_, reply) => reply.nudge(),
                Expected::Ignored | Expected::Pong { .. } | Expected::Wait(_) => {}
            }
        }
    }

    pub(super) fn fail(self, failure: impl Fn() -> Failure) {
        let mut replies: Vec<_> = self.held.into_iter().map(|(reply, _)| reply).collect();
        for expected in self.expected {
            match expected {
                Expected::Script(_, group) => {
                    replies.extend(group.into_iter().map(|(_, reply)| reply))
                }
                Expected::Commands { reply, .. } | Expected::Set(_, reply) => replies.push(reply),
                Expected::Ignored | Expected::Pong { .. } | Expected::Wait(_) => {}
            }
        }
        replies
            .into_iter()
            .for_each(|reply| reply.keep(Err(failure())));
    }
}
