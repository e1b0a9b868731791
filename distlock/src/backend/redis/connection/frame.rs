//! Tells replies from pushes, which a server sends on the same connection at any time.

use redis::{PushKind, Value};

/// A command that changes a subscription. If it succeeds, the server sends a push and no reply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum SubscriptionChange {
    Subscribe,
    Unsubscribe,
    ShardSubscribe,
    ShardUnsubscribe,
}

impl SubscriptionChange {
    pub(super) const ALL: [Self; 4] = [
        Self::Subscribe,
        Self::Unsubscribe,
        Self::ShardSubscribe,
        Self::ShardUnsubscribe,
    ];

    /// The name of the command, and of the push that confirms it.
    pub(super) fn name(self) -> &'static str {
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
pub(super) enum Frame {
    Reply(Value),
    /// A message that was published on a subscribed channel.
    Message {
        channel: Vec<u8>,
        payload: Vec<u8>,
    },
    /// The push that reports a change of the subscription to this channel.
    Confirmation(SubscriptionChange, Vec<u8>),
    /// A push that distlock has no use for.
    Other,
}

impl From<Value> for Frame {
    fn from(value: Value) -> Self {
        let push = match &value {
            Value::Push { kind, data } => {
                let push = Self::from_push(push_name(kind).as_bytes(), data);
                Some(push.unwrap_or(Self::Other))
            }
            // Kvrocks sends messages as plain arrays, even in RESP3. They cannot be mistaken for
            // replies, because no command of ours returns three items that begin with a push's
            // name.
            Value::Array(items) => match &items[..] {
                [Value::BulkString(name), data @ ..] => Self::from_push(name, data),
                _ => None,
            },
            _ => None,
        };
        push.unwrap_or(Self::Reply(value))
    }
}

impl Frame {
    fn from_push(name: &[u8], data: &[Value]) -> Option<Self> {
        match (name, data) {
            (
                b"message" | b"smessage",
                [Value::BulkString(channel), Value::BulkString(payload)],
            ) => Some(Self::Message {
                channel: channel.clone(),
                payload: payload.clone(),
            }),
            (_, [Value::BulkString(channel), Value::Int(_)]) => SubscriptionChange::ALL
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
        PushKind::Subscribe => SubscriptionChange::Subscribe.name(),
        PushKind::Unsubscribe => SubscriptionChange::Unsubscribe.name(),
        PushKind::SSubscribe => SubscriptionChange::ShardSubscribe.name(),
        PushKind::SUnsubscribe => SubscriptionChange::ShardUnsubscribe.name(),
        _ => "",
    }
}
