//! What each command that has been written can be answered with.

use std::sync::Arc;

use redis::{Cmd, Value};

use super::frame::Change;
use super::hello::Hello;
use super::reply::Promise;
use crate::backend::redis::protocol::encode::Script;
use crate::backend::redis::protocol::op::{Op, Verb};

pub(crate) type Group = Vec<(Op, Promise)>;

/// What a command that has been written is due to be answered with.
pub(crate) enum Expected {
    Script(Script, Group),
    Set(Op, Promise),
    /// One reply for each shape. The caller gets them together.
    Commands {
        shapes: Vec<Shape>,
        values: Vec<Value>,
        reply: Promise,
    },
    Asking,
    /// The reply to `HELLO`, which says whether the server is still a primary.
    Role,
    /// The confirmation of any change but [`Change::ShardUnsubscribe`].
    Confirmation(Change, Arc<[u8]>),
    /// A server also sends `sunsubscribe` unasked, when a slot moves, so that push does not show
    /// that the command has been answered. A `PING` with the channel's name follows the command,
    /// and only its echo ends the pair.
    ShardUnsubscribe {
        channel: Arc<[u8]>,
        is_refused: bool,
    },
    Wait(u32),
}

/// The replies that a plain command can have, besides an error.
#[derive(Clone, Copy)]
pub(crate) enum Shape {
    Ok,
    OkOrNil,
    ArrayOrNil,
    /// What a script returns.
    NumberOrArray,
    /// No lock is granted or kept on the strength of this reply.
    Any,
}

impl Shape {
    pub(crate) fn of(command: &Cmd) -> Self {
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

    fn admits(self, value: &Value) -> bool {
        match (self, value) {
            (Self::Any, _)
            | (_, Value::ServerError(_))
            | (Self::Ok | Self::OkOrNil, Value::Okay)
            | (Self::OkOrNil | Self::ArrayOrNil, Value::Nil)
            | (Self::ArrayOrNil | Self::NumberOrArray, Value::Array(_))
            | (Self::NumberOrArray, Value::Int(_)) => true,
            (Self::OkOrNil, Value::SimpleString(text)) => text == "QUEUED",
            _ => false,
        }
    }
}

impl Expected {
    /// Whether the command can have been answered with `value`.
    pub(crate) fn admits(&self, value: &Value) -> bool {
        match self {
            // A second error may be the `PING`'s or the next command's, and nothing tells which.
            Self::ShardUnsubscribe { is_refused, .. } if is_error(value) => !is_refused,
            _ if is_error(value) => true,
            Self::Script(script, group) => script_admits(*script, group, value),
            Self::Set(..) => matches!(value, Value::Okay | Value::Nil),
            Self::Commands { shapes, values, .. } => {
                let shape = shapes.get(values.len());
                shape.is_some_and(|shape| shape.admits(value))
            }
            Self::Asking => *value == Value::Okay,
            Self::Role => Hello::parse(value).is_some(),
            Self::Confirmation(..) => false,
            Self::ShardUnsubscribe { channel, .. } => {
                matches!(value, Value::BulkString(echo) if **echo == **channel)
            }
            Self::Wait(_) => matches!(value, Value::Int(0..)),
        }
    }
}

pub(crate) fn is_error(value: &Value) -> bool {
    matches!(value, Value::ServerError(_))
}

fn script_admits(script: Script, group: &Group, value: &Value) -> bool {
    let are_digits = |digits: &[u8], highest| {
        digits.len() == group.len() && digits.iter().all(|it| (b'0'..=highest).contains(it))
    };
    match (script, &group[..], value) {
        (Script::Release, [_], Value::Int(1)) => true,
        (Script::Release, _, Value::BulkString(digits)) => are_digits(digits, b'2'),
        (Script::Renew, _, Value::BulkString(digits)) => are_digits(digits, b'1'),
        (Script::Lock, _, Value::Array(values)) => {
            let mut pairs = group.iter().zip(values);
            values.len() == group.len() && pairs.all(|((op, _), it)| verb_admits(op.verb, it))
        }
        // The script's first lines answer a lone operation without the array.
        (Script::Lock, [(op, _)], lone) => matches!(
            (op.verb, lone),
            (Verb::Arrive, Value::BulkString(_))
                | (Verb::Acquire, Value::Int(2))
                | (Verb::Release, Value::Int(1))
        ),
        _ => false,
    }
}

/// Whether `lock.lua` can answer `verb` with `value`.
fn verb_admits(verb: Verb, value: &Value) -> bool {
    let fields = value.as_sequence().map_or(0, <[_]>::len);
    match (verb, value) {
        (_, Value::ServerError(_)) => true,
        (Verb::Acquire | Verb::Arrive | Verb::Vote, _) => {
            matches!(value, Value::Int(1 | 2)) || matches!(fields, 2 | 3)
        }
        (Verb::Status | Verb::Evict, _) => *value == Value::Int(0) || fields == 4,
        (Verb::Fence, _) => matches!(value, Value::Int(0..)),
        _ => matches!(value, Value::Int(0 | 1)),
    }
}
