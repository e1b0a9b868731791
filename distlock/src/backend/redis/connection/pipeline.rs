//! Turns requests into bytes, and tells the matcher what is due for each. It does no I/O.

use std::sync::Arc;
use std::time::{Duration, Instant};

use redis::{Cmd, cmd};

use super::expected::{Expected, Group, Shape};
use super::frame::Change;
use super::handshake::{Facts, Hearing, Role};
use super::matcher::Matcher;
use super::reply::{Failure, Promise, Withheld};
use crate::backend::redis::protocol::encode;
use crate::backend::redis::protocol::encode::Script;
use crate::backend::redis::protocol::op;
use crate::backend::redis::protocol::op::Op;

/// Large enough to spread the cost of a script call, small enough to keep the server responsive.
const GROUP: usize = 64;
/// A write goes out behind a `HELLO` if the server's role was last asked for longer ago than this.
/// A primary keeps its connections when it becomes a replica, and may go on accepting writes.
const ROLE_AGE: Duration = Duration::from_millis(10);

pub(crate) enum Payload {
    Op(Op),
    /// Answered by an array with a value for each.
    Commands(Vec<Cmd>),
    /// A subscription, which is not answered.
    Listen(Arc<[u8]>),
}

/// What a request does to a lock, which decides the servers that it may be sent to.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Access {
    /// Any server will do.
    #[default]
    Read,
    /// It renews, fences, releases or evicts, which only a primary may do.
    Write,
    /// It asks for a lock, which a primary may not grant during its `restart_grace`.
    Grant,
    /// It puts back the key of a held lock, which is safe only during the `restart_grace`.
    Restore,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Manner {
    pub(crate) access: Access,
    /// It must not share a script call.
    pub(crate) alone: bool,
    /// It follows a key into a cluster slot that is still being moved.
    pub(crate) asking: bool,
}

pub(crate) struct Request {
    pub(crate) payload: Payload,
    pub(crate) manner: Manner,
    pub(crate) reply: Promise,
}

impl Request {
    /// Fails a request that was never written.
    pub(crate) fn refuse(self, failure: Failure) {
        if let Payload::Op(op) = &self.payload {
            op.settle();
        }
        self.reply.keep(Err(failure));
    }
}

/// Holds every answer back until this many replicas have the writes before it.
#[derive(Clone, Copy)]
pub(crate) struct Replication {
    pub(crate) replicas: u32,
    pub(crate) timeout: Duration,
}

pub(crate) struct Pipeline {
    pub(crate) out: Vec<u8>,
    pub(crate) matcher: Matcher,
    /// What is gathered for each script, and for `SET`.
    groups: [Group; 3],
    sets: Group,
    replication: Option<Replication>,
    facts: Facts,
    role_asked: Instant,
}

impl Pipeline {
    pub(crate) fn new(facts: Facts, replication: Option<Replication>) -> Self {
        Self {
            out: Vec::new(),
            matcher: Matcher::new(replication.is_some()),
            groups: Default::default(),
            sets: Vec::new(),
            replication,
            facts,
            role_asked: Instant::now(),
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.matcher.is_idle()
    }

    /// `WAIT` stalls its connection, so what comes meanwhile is better saved for the next one.
    pub(crate) fn is_stalled(&self) -> bool {
        self.replication.is_some() && !self.is_idle()
    }

    /// Operations on different tickets may change places, to share a call.
    pub(crate) fn send(&mut self, requests: impl Iterator<Item = Request>) {
        let now = Instant::now();
        for request in requests {
            if let Some(reason) = self.withholds(request.manner.access) {
                request.refuse(Failure::Withheld(reason));
                continue;
            }
            let Request {
                payload,
                manner,
                reply,
            } = request;
            if manner.access != Access::Read {
                self.ask_role_if_due(now);
            }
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

    fn withholds(&self, access: Access) -> Option<Withheld> {
        let grace_left = || self.facts.run.and_then(|run| run.grace_left());
        match access {
            Access::Read => None,
            _ if self.facts.role == Role::Replica => Some(Withheld::Replica),
            Access::Write => None,
            Access::Grant => grace_left().map(Withheld::InGrace),
            Access::Restore => grace_left().is_none().then_some(Withheld::AfterGrace),
        }
    }

    fn ask_role_if_due(&mut self, now: Instant) {
        if let Role::Primary { protocol } = self.facts.role
            && now > self.role_asked + ROLE_AGE
        {
            self.role_asked = now;
            // Without the version, Kvrocks would go back to RESP2.
            self.write(cmd("HELLO").arg(protocol), Expected::Role);
        }
    }

    fn write(&mut self, command: &Cmd, expected: Expected) {
        command.write_packed_command(&mut self.out);
        self.matcher.expect(expected);
    }

    fn gather(&mut self, op: Op, manner: Manner, reply: Promise) {
        // A sharding proxy sends a whole script call to the shard of its first key.
        let alone = manner.alone || manner.asking || !self.facts.has_all_keys;
        // A release must stay behind an ask of its own ticket.
        if alone || (!op.is_acquire() && op.subject.unanswered() > 0) {
            self.send_gathered();
        }
        if let Some(channel) = op.listens_on() {
            self.listen(channel);
        }
        if manner.asking {
            self.write(&cmd("ASKING"), Expected::Asking);
        }
        let group = match Script::of(op.verb) {
            Some(script) => &mut self.groups[script as usize],
            None => &mut self.sets,
        };
        group.push((op, reply));
        if alone || group.len() == GROUP {
            self.send_gathered();
        }
    }

    fn send_gathered(&mut self) {
        for script in Script::ALL {
            let group = std::mem::take(&mut self.groups[script as usize]);
            if !group.is_empty() {
                let known = std::mem::replace(&mut self.matcher.known[script as usize], true);
                encode::call(script, group.iter().map(|(op, _)| op), known, &mut self.out);
                self.matcher.expect(Expected::Script(script, group));
            }
        }
        for (op, reply) in self.sets.drain(..) {
            encode::set_if_absent(&op, &mut self.out);
            self.matcher.expect(Expected::Set(op, reply));
        }
    }

    fn send_commands(&mut self, commands: &[Cmd], reply: Promise) {
        for command in commands {
            command.write_packed_command(&mut self.out);
        }
        self.matcher.expect(Expected::Commands {
            shapes: commands.iter().map(Shape::of).collect(),
            values: Vec::with_capacity(commands.len()),
            reply,
        });
    }

    fn has_shard_channels(&self) -> bool {
        self.facts.hearing == Hearing::Sharded
    }

    fn listen(&mut self, channel: &Arc<[u8]>) {
        if self.matcher.subscriptions.want(channel) {
            let change = match self.has_shard_channels() {
                true => Change::ShardSubscribe,
                false => Change::Subscribe,
            };
            self.change_subscription(change, channel.clone());
        }
    }

    pub(crate) fn drop_unused_subscriptions(&mut self) {
        let change = match self.has_shard_channels() {
            true => Change::ShardUnsubscribe,
            false => Change::Unsubscribe,
        };
        for channel in self.matcher.subscriptions.take_unused() {
            self.change_subscription(change, channel);
        }
    }

    fn change_subscription(&mut self, change: Change, channel: Arc<[u8]>) {
        let mut command = cmd(change.name());
        command.arg(&*channel).write_packed_command(&mut self.out);
        if change != Change::ShardUnsubscribe {
            return self.matcher.expect(Expected::Confirmation(change, channel));
        }
        let expected = Expected::ShardUnsubscribe {
            channel: channel.clone(),
            is_refused: false,
        };
        self.write(cmd("PING").arg(&*channel), expected);
    }
}

#[cfg(test)]
mod tests;
