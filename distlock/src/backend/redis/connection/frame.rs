//! Tells the replies that a server sends from what it pushes unasked.

use redis::{PushKind, Value};

/// A command that changes a subscription. Its success is confirmed by a push, and has no reply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Change {
    Subscribe,
    Unsubscribe,
    ShardSubscribe,
    ShardUnsubscribe,
}

impl Change {
    pub(crate) const ALL: [Self; 4] = [
        Self::Subscribe,
        Self::Unsubscribe,
        Self::ShardSubscribe,
        Self::ShardUnsubscribe,
    ];

    /// The name of the command, and of the push that confirms it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Subscribe => "subscribe",
            Self::Unsubscribe => "unsubscribe",
            Self::ShardSubscribe => "ssubscribe",
            Self::ShardUnsubscribe => "sunsubscribe",
        }
    }
}

/// One value read from a connection.
#[derive(Debug, PartialEq)]
pub(crate) enum Frame {
    Reply(Value),
    Message {
        channel: Vec<u8>,
        payload: Vec<u8>,
    },
    Confirmation(Change, Vec<u8>),
    /// A push that distlock has no use for.
    Other,
}

impl From<Value> for Frame {
    fn from(value: Value) -> Self {
        let push = match &value {
            Value::Push { kind, data } => {
                let push = Self::push(push_name(kind).as_bytes(), data);
                Some(push.unwrap_or(Self::Other))
            }
            // Kvrocks sends messages as plain arrays, even in RESP3. No command that distlock
            // sends is answered by an array of three that begins with the name of a push.
            Value::Array(items) => match &items[..] {
                [Value::BulkString(name), data @ ..] => Self::push(name, data),
                _ => None,
            },
            _ => None,
        };
        push.unwrap_or(Self::Reply(value))
    }
}

impl Frame {
    fn push(name: &[u8], data: &[Value]) -> Option<Self> {
        match (name, data) {
            (
                b"message" | b"smessage",
                [Value::BulkString(channel), Value::BulkString(payload)],
            ) => Some(Self::Message {
                channel: channel.clone(),
                payload: payload.clone(),
            }),
            (_, [Value::BulkString(channel), Value::Int(_)]) => Change::ALL
                .into_iter()
                .find(|change| change.name().as_bytes() == name)
                .map(|change| Self::Confirmation(change, channel.clone())),
            _ => None,
        }
    }
}

fn push_name(kind: &PushKind) -> &'static str {
    match kind {
        PushKind::Message => "message",
        PushKind::SMessage => "smessage",
        PushKind::Subscribe => Change::Subscribe.name(),
        PushKind::Unsubscribe => Change::Unsubscribe.name(),
        PushKind::SSubscribe => Change::ShardSubscribe.name(),
        PushKind::SUnsubscribe => Change::ShardUnsubscribe.name(),
        _ => "",
    }
}
