//! Describes which replies each written command can have.
//!
//! The matcher checks every reply against this. If replies ever slipped by one, a caller could
//! take another command's `OK` for its own grant, so a reply that does not fit closes the
//! connection.

use std::sync::Arc;

use redis::{Cmd, Value};

use super::frame::SubscriptionChange;
use super::hello::shows_replica;
use super::reply::ReplySender;
use crate::backend::redis::protocol::{Op, OpKind, Script};

/// Operations that are written together, each with the channel for its reply.
pub(super) type Batch = Vec<(Op, ReplySender)>;

/// A command that has been written and awaits its reply.
pub(super) enum Expected {
    /// One script call, whose reply has a result for each operation of the batch.
    Script(Script, Batch),
    Set(Op, ReplySender),
    /// Plain commands, with one entry in `shapes` for each. Their replies are collected in
    /// `values`, and the caller gets them together.
    Commands {
        shapes: Vec<ReplyShape>,
        values: Vec<Value>,
        reply: ReplySender,
    },
    Asking,
    /// A `HELLO` or a `ROLE`, whose reply says whether the server is still a primary.
    ServerRole,
    /// Any change of subscription except [`SubscriptionChange::ShardUnsubscribe`].
    Confirmation(SubscriptionChange, Arc<[u8]>),
    /// `SUNSUBSCRIBE`, followed by a `PING` with the channel's name.
    ///
    /// A server also pushes `sunsubscribe` by itself when a slot moves, so that push does not prove
    /// that the command has finished. Only the echo of the `PING` does.
    ShardUnsubscribe {
        channel: Arc<[u8]>,
        /// Whether one error reply has already arrived for this pair of commands.
        has_failed: bool,
    },
    /// A `WAIT` for this many replicas.
    Wait(u32),
}

/// The replies that a plain command can have, besides an error.
#[derive(Clone, Copy)]
pub(super) enum ReplyShape {
    Ok,
    OkOrNil,
    ArrayOrNil,
    /// What `redisson.lua` and the script of `doctor` return.
    NumberOrArray,
    /// Any reply is accepted. No lock is granted or renewed because of such a reply alone.
    Any,
}

impl ReplyShape {
    pub(super) fn of(command: &Cmd) -> Self {
        let Some(redis::Arg::Simple(name)) = command.args_iter().next() else {
            return Self::Any;
        };
        match name {
            b"ASKING" | b"MULTI" | b"UNWATCH" | b"WATCH" => Self::Ok,
            b"SET" => Self::OkOrNil,
            b"EXEC" | b"MGET" => Self::ArrayOrNil,
            b"EVAL" => Self::NumberOrArray,
            _ => Self::Any,
        }
    }

    fn accepts(self, value: &Value) -> bool {
        match (self, value) {
            (Self::Any, _)
            | (_, Value::ServerError(_))
            | (Self::Ok | Self::OkOrNil, Value::Okay)
            | (Self::OkOrNil | Self::ArrayOrNil, Value::Nil)
            | (Self::ArrayOrNil | Self::NumberOrArray, Value::Array(_))
            | (Self::NumberOrArray, Value::Int(_)) => true,
            // This is the reply to a `SET` inside a transaction.
            (Self::OkOrNil, Value::SimpleString(text)) => text == "QUEUED",
            _ => false,
        }
    }
}

impl Expected {
    /// Whether `value` is a possible reply to this command.
    pub(super) fn accepts(&self, value: &Value) -> bool {
        match self {
            // A second error could belong to the `PING` or to the next command, and nothing tells
            // which.
            Self::ShardUnsubscribe { has_failed, .. } if is_error(value) => !has_failed,
            _ if is_error(value) => true,
            Self::Script(script, batch) => script_accepts(*script, batch, value),
            Self::Set(..) => matches!(value, Value::Okay | Value::Nil),
            Self::Commands { shapes, values, .. } => {
                let shape = shapes.get(values.len());
                shape.is_some_and(|shape| shape.accepts(value))
            }
            Self::Asking => *value == Value::Okay,
            Self::ServerRole => shows_replica(value).is_some(),
            // Success is confirmed by a push, so the only possible reply is an error.
            Self::Confirmation(..) => false,
            Self::ShardUnsubscribe { channel, .. } => {
                matches!(value, Value::BulkString(echo) if **echo == **channel)
            }
            Self::Wait(_) => matches!(value, Value::Int(0..)),
        }
    }
}

pub(super) fn is_error(value: &Value) -> bool {
    matches!(value, Value::ServerError(_))
}

/// Whether `value` is a possible reply to a call of `script` for `batch`.
fn script_accepts(script: Script, batch: &Batch, value: &Value) -> bool {
    let are_digits = |digits: &[u8], highest| {
        digits.len() == batch.len() && digits.iter().all(|it| (b'0'..=highest).contains(it))
    };
    match (script, &batch[..], value) {
        (Script::Release, [_], Value::Int(1)) => true,
        (Script::Release, _, Value::BulkString(digits)) => are_digits(digits, b'2'),
        (Script::Renew, _, Value::BulkString(digits)) => are_digits(digits, b'1'),
        (Script::Lock, _, Value::Array(values)) => {
            let mut pairs = batch.iter().zip(values);
            values.len() == batch.len() && pairs.all(|((op, _), it)| op_accepts(op.kind, it))
        }
        // The fast paths of `lock.lua` reply to a single operation without the array.
        (Script::Lock, [(op, _)], single) => matches!(
            (op.kind, single),
            (OpKind::Enqueue, Value::BulkString(_))
                | (OpKind::Acquire, Value::Int(2 | 3))
                | (OpKind::Release, Value::Int(1))
        ),
        _ => false,
    }
}

/// Whether `value` is a possible result of one operation of `lock.lua`.
fn op_accepts(kind: OpKind, value: &Value) -> bool {
    let fields = value.as_sequence().map_or(0, <[_]>::len);
    match (kind, value) {
        (_, Value::ServerError(_)) => true,
        (OpKind::Acquire | OpKind::Enqueue | OpKind::Vote, _) => {
            matches!(value, Value::Int(1..=3)) || matches!(fields, 2 | 3)
        }
        (OpKind::Status | OpKind::ForceRelease, _) => *value == Value::Int(0) || fields == 5,
        (OpKind::Fence, _) => matches!(value, Value::Int(0..)),
        _ => matches!(value, Value::Int(0 | 1)),
    }
}
