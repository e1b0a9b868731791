//! Turns requests into bytes, and tells the matcher which reply each command awaits. It does no
//! I/O.
//!
//! [`Pipeline::send`] takes all the requests that are ready at one moment. It collects their
//! operations in one batch for each script, and writes each batch as a single script call.
//!
//! # Invariants
//!
//! - Every command that is added to the output is added to the matcher, in the same order.
//! - Batching may reorder operations, but a release or a renewal never overtakes an acquire of its
//!   own handle.
//! - No write is sent to a server that is known to be a replica, and no lock is requested from a
//!   server during its `restart_grace`, except to restore one that is still held.
//! - The batches are empty between two calls of `send`.
//!
//! Only the connection's task uses the pipeline, so it needs no lock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use redis::{Cmd, cmd};

use super::expected::{Batch, Expected, ReplyShape};
use super::frame::SubscriptionChange;
use super::matcher::Matcher;
use super::reply::{ReplySender, SendError, Withheld};
use super::request::{Access, Payload, Request, SendFlags};
use super::server_info::{PubSubMode, RoleCommand, ServerInfo, ServerRole};
use crate::backend::redis::protocol::{Op, Script, millis, script_call, set_nx};

/// The most operations in one script call. It is large enough to spread the cost of the call, and
/// small enough to keep the server responsive.
const MAX_SCRIPT_BATCH: usize = 64;

/// A write is preceded by a request for the server's role if the last was longer ago than this.
/// A primary keeps its connections when it becomes a replica, and may go on accepting writes.
const ROLE_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// The arguments of the `WAIT` that ends each write on a connection for `replicas=N`.
#[derive(Clone, Copy)]
pub(crate) struct Replication {
    pub(crate) replicas: u32,
    pub(crate) timeout: Duration,
}

pub(super) struct Pipeline {
    /// The encoded commands. The socket clears this once it has taken them all.
    pub(super) out: Vec<u8>,
    pub(super) matcher: Matcher,
    /// The operations that are collected for each [`Script`].
    batches: [Batch; 3],
    /// The collected `SET` operations, each of which becomes a command of its own.
    sets: Batch,
    replication: Option<Replication>,
    server_info: ServerInfo,
    role_checked_at: Instant,
}

impl Pipeline {
    pub(super) fn new(server_info: ServerInfo, replication: Option<Replication>) -> Self {
        Self {
            out: Vec::new(),
            matcher: Matcher::new(replication.is_some(), server_info.may_be_proxy),
            batches: Default::default(),
            sets: Vec::new(),
            replication,
            server_info,
            role_checked_at: Instant::now(),
        }
    }

    /// Whether no command awaits a reply.
    pub(super) fn is_idle(&self) -> bool {
        self.matcher.is_idle()
    }

    /// Whether a `WAIT` is pending. The server runs nothing behind it, so new requests are better
    /// left in the queue, where they can share the next `WAIT`.
    pub(super) fn is_blocked_by_wait(&self) -> bool {
        self.replication.is_some() && !self.is_idle()
    }

    /// Encodes `requests` into `out`, and fails those that this server must not receive.
    pub(super) fn send(&mut self, requests: impl Iterator<Item = Request>) {
        let now = Instant::now();
        for request in requests {
            if let Some(reason) = self.reason_to_withhold(request.flags.access) {
                request.fail_unwritten(SendError::Withheld(reason));
                continue;
            }
            let Request {
                payload,
                flags,
                reply,
            } = request;
            if flags.access != Access::Read {
                self.check_role_if_due(now);
            }
            match payload {
                // The caller has given up and may already have released, so nobody wants this lock.
                Payload::Op(op) if op.is_acquire() && reply.is_abandoned() => op.mark_finished(),
                Payload::Op(op) => self.add_to_batch(op, flags, reply),
                Payload::Commands(commands) => self.send_commands(&commands, reply),
                Payload::Subscribe(channel, duration) if self.may_subscribe() => {
                    self.subscribe(&channel, duration)
                }
                Payload::Subscribe(..) => {}
            }
        }
        self.flush_batches();
        if let Some(Replication { replicas, timeout }) = self.replication {
            self.write(
                cmd("WAIT").arg(replicas).arg(millis(timeout)),
                Expected::Wait(replicas),
            );
        }
    }

    fn reason_to_withhold(&self, access: Access) -> Option<Withheld> {
        let grace_left = || self.server_info.run.and_then(|run| run.grace_left());
        match access {
            Access::Read => None,
            _ if self.server_info.role == ServerRole::Replica => Some(Withheld::Replica),
            Access::Write => None,
            Access::Grant => grace_left().map(Withheld::InGrace),
            Access::Restore => grace_left().is_none().then_some(Withheld::AfterGrace),
        }
    }

    /// Requests the role. If the reply shows a replica, the matcher closes the connection before it
    /// delivers the reply to any later command.
    fn check_role_if_due(&mut self, now: Instant) {
        if let ServerRole::Primary(command) = self.server_info.role
            && now > self.role_checked_at + ROLE_CHECK_INTERVAL
        {
            self.role_checked_at = now;
            match command {
                RoleCommand::Hello(version) => {
                    self.write(cmd("HELLO").arg(version), Expected::ServerRole);
                }
                RoleCommand::Role => self.write(&cmd("ROLE"), Expected::ServerRole),
            }
        }
    }

    fn write(&mut self, command: &Cmd, expected: Expected) {
        command.write_packed_command(&mut self.out);
        self.matcher.expect(expected);
    }

    fn add_to_batch(&mut self, op: Op, flags: SendFlags, reply: ReplySender) {
        // A sharding proxy would send a whole batch to the shard of its first key.
        let unbatched = flags.unbatched || flags.asking || !self.server_info.has_all_keys;
        // Batches are written with releases first. So if this handle has an acquire in flight,
        // which may be in a batch, write the batches now to keep this operation behind it.
        if unbatched || (!op.is_acquire() && op.owner.acquires_in_flight() > 0) {
            self.flush_batches();
        }
        if let Some(channel) = op.channel_to_subscribe() {
            self.subscribe(channel, Duration::ZERO);
        }
        if flags.asking {
            self.write(&cmd("ASKING"), Expected::Asking);
        }
        let batch = match Script::of(op.kind) {
            Some(script) => {
                // Behind a proxy, the script may be loaded on some shards only. So an operation that is
                // sent again brings the text itself, and does not count on another's reaching its shard.
                if flags.unbatched && self.server_info.may_be_proxy {
                    self.matcher.loaded_scripts[script as usize] = false;
                }
                &mut self.batches[script as usize]
            }
            None => &mut self.sets,
        };
        batch.push((op, reply));
        if unbatched || batch.len() == MAX_SCRIPT_BATCH {
            self.flush_batches();
        }
    }

    /// Encodes the collected operations: releases, renewals, `lock.lua`, and then each `SET`.
    fn flush_batches(&mut self) {
        for script in Script::ALL {
            let batch = std::mem::take(&mut self.batches[script as usize]);
            if !batch.is_empty() {
                let is_loaded =
                    std::mem::replace(&mut self.matcher.loaded_scripts[script as usize], true);
                script_call(
                    script,
                    batch.iter().map(|(op, _)| op),
                    is_loaded,
                    &mut self.out,
                );
                self.matcher.expect(Expected::Script(script, batch));
            }
        }
        for (op, reply) in self.sets.drain(..) {
            set_nx(&op, &mut self.out);
            self.matcher.expect(Expected::Set(op, reply));
        }
    }

    fn send_commands(&mut self, commands: &[Cmd], reply: ReplySender) {
        for command in commands {
            command.write_packed_command(&mut self.out);
        }
        self.matcher.expect(Expected::Commands {
            shapes: commands.iter().map(ReplyShape::of).collect(),
            values: Vec::with_capacity(commands.len()),
            reply,
        });
    }

    /// In RESP2, a subscription would keep this socket from running any other command. A user who was denied
    /// the connection's own channel may still be allowed others.
    fn may_subscribe(&self) -> bool {
        let server = &self.server_info;
        matches!(server.pubsub_mode, PubSubMode::Plain | PubSubMode::Sharded)
            || (server.has_resp3 && server.proxy.is_none())
    }

    fn has_shard_channels(&self) -> bool {
        self.server_info.pubsub_mode == PubSubMode::Sharded
    }

    /// Subscribes to `channel`, or keeps an existing subscription alive, for `duration` and a little more.
    fn subscribe(&mut self, channel: &Arc<[u8]>, duration: Duration) {
        if self.matcher.subscriptions.touch(channel, duration) {
            let change = match self.has_shard_channels() {
                true => SubscriptionChange::ShardSubscribe,
                false => SubscriptionChange::Subscribe,
            };
            self.change_subscription(change, channel.clone());
        }
    }

    pub(super) fn drop_unused_subscriptions(&mut self) {
        let change = match self.has_shard_channels() {
            true => SubscriptionChange::ShardUnsubscribe,
            false => SubscriptionChange::Unsubscribe,
        };
        for channel in self.matcher.subscriptions.take_unused() {
            self.change_subscription(change, channel);
        }
    }

    fn change_subscription(&mut self, change: SubscriptionChange, channel: Arc<[u8]>) {
        let mut command = cmd(change.name());
        command.arg(&*channel).write_packed_command(&mut self.out);
        if change != SubscriptionChange::ShardUnsubscribe {
            return self.matcher.expect(Expected::Confirmation(change, channel));
        }
        let expected = Expected::ShardUnsubscribe {
            channel: channel.clone(),
            has_failed: false,
        };
        self.write(cmd("PING").arg(&*channel), expected);
    }
}

#[cfg(test)]
mod tests;
