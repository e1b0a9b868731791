//! Gives each reply to the request that it belongs to. It does no I/O.
//!
//! A server answers the commands of a connection in order, with exactly one frame each: a reply,
//! an error, or for a change of subscription its confirmation. The matcher keeps a queue of what is
//! due, and each such frame is for the front of that queue. Messages come at any time, and never
//! move the queue.
//!
//! A frame that the front cannot have caused means that the two sides no longer agree. The matcher
//! then answers nobody, and the connection must close.

use std::collections::VecDeque;

use redis::Value;

use super::errors::is_denial;
use super::expected::{Expected, Group, is_error};
use super::frame::{Change, Frame};
use super::hello::Hello;
use super::reply::{Failure, Promise};
use super::subscriptions::Subscriptions;
use crate::backend::redis::protocol::encode::Script;

/// What a frame meant.
#[derive(Debug, PartialEq)]
pub(crate) enum Event {
    /// A command was answered, and so were this many callers.
    Answered(usize),
    Message {
        channel: Vec<u8>,
        payload: Vec<u8>,
    },
    /// The server will never allow a subscription.
    SubscriptionDenied,
    /// The server has ended a subscription by itself.
    SubscriptionEnded,
    Nothing,
}

/// Why the connection must close.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Fault {
    #[error("a reply fits no request")]
    Mismatch,
    #[error("the server has become a replica")]
    Demoted,
}

#[derive(Default)]
pub(crate) struct Matcher {
    expected: VecDeque<Expected>,
    /// Whether a success is kept in `held` until the `WAIT` behind it has been answered.
    awaits_replicas: bool,
    held: Vec<(Promise, Value)>,
    /// Which scripts have been sent in full on this connection, and have not failed since.
    pub(crate) known: [bool; 3],
    pub(crate) subscriptions: Subscriptions,
}

impl Matcher {
    pub(crate) fn new(awaits_replicas: bool) -> Self {
        Self {
            awaits_replicas,
            ..Self::default()
        }
    }

    pub(crate) fn expect(&mut self, expected: Expected) {
        self.expected.push_back(expected);
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.expected.is_empty()
    }

    pub(crate) fn receive(&mut self, frame: Frame) -> Result<Event, Fault> {
        match frame {
            Frame::Reply(value) => self.take_reply(value),
            Frame::Confirmation(change, channel) => self.take_confirmation(change, &channel),
            Frame::Message { channel, payload } => Ok(Event::Message { channel, payload }),
            Frame::Other => Ok(Event::Nothing),
        }
    }

    fn take_confirmation(&mut self, change: Change, channel: &[u8]) -> Result<Event, Fault> {
        match (change, self.expected.front()) {
            (_, Some(Expected::Confirmation(due, on))) if *due == change && **on == *channel => {
                self.expected.pop_front();
                Ok(Event::Answered(0))
            }
            (Change::ShardUnsubscribe, Some(Expected::ShardUnsubscribe { channel: on, .. }))
                if **on == *channel =>
            {
                Ok(Event::Nothing)
            }
            (Change::ShardUnsubscribe, _) => {
                self.subscriptions.ended(channel);
                Ok(Event::SubscriptionEnded)
            }
            _ => Err(Fault::Mismatch),
        }
    }

    fn take_reply(&mut self, value: Value) -> Result<Event, Fault> {
        if !self.expected.front().is_some_and(|it| it.admits(&value)) {
            return Err(Fault::Mismatch);
        }
        let answered = match self.expected.pop_front().ok_or(Fault::Mismatch)? {
            Expected::Script(script, group) => self.answer_group(script, group, value),
            Expected::Set(op, reply) => {
                op.settle();
                reply.keep(Ok(value));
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
                    return Ok(Event::Answered(0));
                }
                reply.keep(Ok(Value::Array(values)));
                1
            }
            Expected::Role if Hello::parse(&value).is_some_and(|hello| hello.is_replica) => {
                return Err(Fault::Demoted);
            }
            Expected::Confirmation(Change::Subscribe | Change::ShardSubscribe, channel) => {
                self.subscriptions.ended(&channel);
                if matches!(&value, Value::ServerError(refusal) if is_denial(refusal)) {
                    return Ok(Event::SubscriptionDenied);
                }
                0
            }
            Expected::ShardUnsubscribe { channel, .. } if is_error(&value) => {
                self.expected.push_front(Expected::ShardUnsubscribe {
                    channel,
                    is_refused: true,
                });
                0
            }
            Expected::Wait(replicas) => {
                let enough = matches!(value, Value::Int(acks) if acks >= replicas.into());
                let count = self.held.len();
                for (reply, answer) in self.held.drain(..) {
                    let outcome = enough.then_some(answer);
                    reply.keep(outcome.ok_or_else(|| Failure::Unreplicated(value.clone())));
                }
                count
            }
            Expected::Asking
            | Expected::Role
            | Expected::Confirmation(..)
            | Expected::ShardUnsubscribe { .. } => 0,
        };
        Ok(Event::Answered(answered))
    }

    /// `value` is one that the call [admits](Expected::admits).
    fn answer_group(&mut self, script: Script, group: Group, value: Value) -> usize {
        let count = group.len();
        let mut group = group.into_iter();
        let mut answer = |outcome| {
            let Some((op, reply)) = group.next() else {
                return;
            };
            op.settle();
            match outcome {
                Ok(success @ Value::Int(1..)) if self.awaits_replicas => {
                    self.held.push((reply, success))
                }
                outcome => reply.keep(outcome),
            }
        };
        match value {
            Value::Array(values) => values.into_iter().map(Ok).for_each(answer),
            Value::BulkString(digits) if script != Script::Lock => {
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
            lone => answer(Ok(lone)),
        }
        count
    }

    /// Nudges every caller.
    pub(crate) fn nudge(&mut self) {
        self.held.iter_mut().for_each(|(reply, _)| reply.nudge());
        for expected in &mut self.expected {
            match expected {
                Expected::Script(_, group) => group.iter_mut().for_each(|(_, reply)| reply.nudge()),
                Expected::Commands { reply, .. } | Expected::Set(_, reply) => reply.nudge(),
                _ => {}
            }
        }
    }

    pub(crate) fn fail(self, failure: impl Fn() -> Failure) {
        let mut replies: Vec<_> = self.held.into_iter().map(|(reply, _)| reply).collect();
        for expected in self.expected {
            match expected {
                Expected::Script(_, group) => {
                    replies.extend(group.into_iter().map(|(_, reply)| reply))
                }
                Expected::Commands { reply, .. } | Expected::Set(_, reply) => replies.push(reply),
                _ => {}
            }
        }
        replies
            .into_iter()
            .for_each(|reply| reply.keep(Err(failure())));
    }
}
