//! Gives each reply to the request that it belongs to. It does no I/O.
//!
//! A server replies to the commands of a connection in order, with exactly one frame each: a value,
//! an error, or the confirmation of a subscription change. The matcher keeps a queue of the
//! commands that await a reply, and each such frame belongs to the front of that queue. Published
//! messages can arrive at any time, and never advance the queue.
//!
//! # Invariants
//!
//! - The queue is in the order in which the commands were written.
//! - A frame that the front command cannot have caused is given to no caller. It means that client
//!   and server are out of step, and the connection must close.
//! - An acquire stops counting as in flight only when its reply arrives. If the connection fails
//!   first, it stays counted, because the server may still run it. So it does after an error
//!   that may be a proxy's.
//!
//! Only the connection's task uses the matcher, so it needs no lock.

use std::collections::VecDeque;

use redis::Value;

use super::errors::{is_denial, may_still_run};
use super::expected::{Batch, Expected, is_error};
use super::frame::{Frame, SubscriptionChange};
use super::hello::shows_replica;
use super::reply::{ReplySender, SendError};
use super::subscriptions::Subscriptions;
use crate::backend::redis::protocol::Script;

/// What a frame meant, for the connection's task to act on.
#[derive(Debug, PartialEq)]
pub(super) enum Event {
    /// A command got its reply, which completed this many callers' requests.
    Replied(usize),
    Message {
        channel: Vec<u8>,
        payload: Vec<u8>,
    },
    /// The server denied a subscription, and will deny later ones too.
    SubscriptionDenied,
    /// The server ended a sharded subscription by itself, as it does when a slot moves.
    SubscriptionEnded,
    Ignored,
}

/// A frame after which the connection must close.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum FatalFrame {
    #[error("a reply fits no request")]
    Mismatch,
    #[error("the server has become a replica")]
    Demoted,
}

#[derive(Default)]
pub(super) struct Matcher {
    /// The commands that await a reply, oldest first.
    expected: VecDeque<Expected>,
    /// Whether each write ends with a `WAIT`, which must succeed before a script's success counts.
    awaits_replicas: bool,
    may_be_proxy: bool,
    /// The successful results that are held back until the reply to that `WAIT`.
    unreplicated: Vec<(ReplySender, Value)>,
    /// For each [`Script`], whether its text was sent on this connection and no call has failed
    /// since.
    pub(super) loaded_scripts: [bool; 3],
    pub(super) subscriptions: Subscriptions,
}

impl Matcher {
    pub(super) fn new(awaits_replicas: bool, may_be_proxy: bool) -> Self {
        Self {
            awaits_replicas,
            may_be_proxy,
            ..Self::default()
        }
    }

    /// Records a command that has just been added to the output.
    pub(super) fn expect(&mut self, expected: Expected) {
        self.expected.push_back(expected);
    }

    pub(super) fn is_idle(&self) -> bool {
        self.expected.is_empty()
    }

    pub(super) fn receive(&mut self, frame: Frame) -> Result<Event, FatalFrame> {
        match frame {
            Frame::Reply(value) => self.on_reply(value),
            Frame::Confirmation(change, channel) => self.on_confirmation(change, &channel),
            Frame::Message { channel, payload } => Ok(Event::Message { channel, payload }),
            Frame::Other => Ok(Event::Ignored),
        }
    }

    fn on_confirmation(
        &mut self,
        change: SubscriptionChange,
        channel: &[u8],
    ) -> Result<Event, FatalFrame> {
        match (change, self.expected.front()) {
            (_, Some(Expected::Confirmation(due, on))) if *due == change && **on == *channel => {
                self.expected.pop_front();
                Ok(Event::Replied(0))
            }
            // The echo of the `PING` that follows ends this entry.
            (
                SubscriptionChange::ShardUnsubscribe,
                Some(Expected::ShardUnsubscribe { channel: on, .. }),
            ) if **on == *channel => Ok(Event::Ignored),
            (SubscriptionChange::ShardUnsubscribe, _) => {
                self.subscriptions.remove(channel);
                Ok(Event::SubscriptionEnded)
            }
            _ => Err(FatalFrame::Mismatch),
        }
    }

    fn on_reply(&mut self, value: Value) -> Result<Event, FatalFrame> {
        if !self.expected.front().is_some_and(|it| it.accepts(&value)) {
            return Err(FatalFrame::Mismatch);
        }
        let completed = match self.expected.pop_front().ok_or(FatalFrame::Mismatch)? {
            Expected::Script(script, batch) => self.complete_batch(script, batch, value),
            Expected::Set(op, reply) => {
                if self.has_finished(&value) {
                    op.mark_finished();
                }
                reply.send(Ok(value));
                1
            }
            Expected::Commands {
                shapes,
                mut values,
                reply,
            } => {
                values.push(value);
                if values.len() < shapes.len() {
                    self.expected.push_front(Expected::Commands {
                        shapes,
                        values,
                        reply,
                    });
                    return Ok(Event::Replied(0));
                }
                reply.send(Ok(Value::Array(values)));
                1
            }
            Expected::ServerRole if shows_replica(&value) == Some(true) => {
                return Err(FatalFrame::Demoted);
            }
            // A subscription that gets a reply has failed.
            Expected::Confirmation(
                SubscriptionChange::Subscribe | SubscriptionChange::ShardSubscribe,
                channel,
            ) => {
                self.subscriptions.remove(&channel);
                if matches!(&value, Value::ServerError(server_error) if is_denial(server_error)) {
                    return Ok(Event::SubscriptionDenied);
                }
                0
            }
            // The reply to the `PING` is still to come.
            Expected::ShardUnsubscribe { channel, .. } if is_error(&value) => {
                self.expected.push_front(Expected::ShardUnsubscribe {
                    channel,
                    has_failed: true,
                });
                0
            }
            Expected::Wait(replicas) => {
                let enough = matches!(value, Value::Int(acks) if acks >= replicas.into());
                let count = self.unreplicated.len();
                for (reply, success) in self.unreplicated.drain(..) {
                    let result = enough.then_some(success);
                    reply.send(result.ok_or_else(|| SendError::Unreplicated(value.clone())));
                }
                count
            }
            Expected::Asking
            | Expected::ServerRole
            | Expected::Confirmation(..)
            | Expected::ShardUnsubscribe { .. } => 0,
        };
        Ok(Event::Replied(completed))
    }

    /// Whether the command that got `reply` has run, or can never run.
    fn has_finished(&self, reply: &Value) -> bool {
        !(self.may_be_proxy && may_still_run(reply))
    }

    /// Splits the reply to a script call among its operations, and returns their number. `value`
    /// must have passed [`Expected::accepts`].
    fn complete_batch(&mut self, script: Script, batch: Batch, value: Value) -> usize {
        let count = batch.len();
        let has_finished = self.has_finished(&value);
        let mut batch = batch.into_iter();
        let mut complete = |result| {
            let Some((op, reply)) = batch.next() else {
                return;
            };
            if has_finished {
                op.mark_finished();
            }
            match result {
                Ok(success @ Value::Int(1..)) if self.awaits_replicas => {
                    self.unreplicated.push((reply, success))
                }
                result => reply.send(result),
            }
        };
        match value {
            Value::Array(values) => values.into_iter().map(Ok).for_each(complete),
            Value::BulkString(digits) if script != Script::Lock => {
                let number = |digit: u8| Value::Int(i64::from(digit) - i64::from(b'0'));
                digits.into_iter().map(number).map(Ok).for_each(complete);
            }
            // The call failed as a whole. Every operation of a batch is safe to run twice, and
            // sending each again by itself shows which one caused the error.
            Value::ServerError(server_error) => {
                let is_not_loaded = server_error.code() == "NOSCRIPT";
                self.loaded_scripts[script as usize] = false;
                match is_not_loaded || count > 1 {
                    true => (0..count).for_each(|_| complete(Err(SendError::Retry))),
                    false => complete(Ok(Value::ServerError(server_error))),
                }
            }
            single => complete(Ok(single)),
        }
        count
    }

    /// Wakes every caller that still waits for a reply, so that it starts its own timer.
    pub(super) fn wake_to_start_timers(&mut self) {
        self.unreplicated
            .iter_mut()
            .for_each(|(reply, _)| reply.wake_to_start_timer());
        for expected in &mut self.expected {
            match expected {
                Expected::Script(_, batch) => batch
                    .iter_mut()
                    .for_each(|(_, reply)| reply.wake_to_start_timer()),
                Expected::Commands { reply, .. } | Expected::Set(_, reply) => {
                    reply.wake_to_start_timer()
                }
                _ => {}
            }
        }
    }

    /// Fails every request that still waits for a reply.
    pub(super) fn fail_all(self, error: impl Fn() -> SendError) {
        let mut replies: Vec<_> = self
            .unreplicated
            .into_iter()
            .map(|(reply, _)| reply)
            .collect();
        for expected in self.expected {
            match expected {
                Expected::Script(_, batch) => {
                    replies.extend(batch.into_iter().map(|(_, reply)| reply))
                }
                Expected::Commands { reply, .. } | Expected::Set(_, reply) => replies.push(reply),
                _ => {}
            }
        }
        replies
            .into_iter()
            .for_each(|reply| reply.send(Err(error())));
    }
}
