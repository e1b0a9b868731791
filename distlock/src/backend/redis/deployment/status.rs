//! Reads the reply of `status` in `lock.lua`.

use std::time::Duration;

use redis::Value::{self, Array, BulkString, Int};

use super::router::unexpected_reply;
use crate::backend::redis::protocol::{is_released, parse_holder};
use crate::types::error::Result;
use crate::types::status::Status;

/// A lock as one server has it.
pub(crate) struct ServerStatus {
    pub(crate) status: Status,
    /// Whether readers or permit holders have the lock.
    pub(crate) is_shared: bool,
    /// What is stored for each hold. It begins with the owner token if distlock wrote it.
    pub(crate) holds: Vec<Vec<u8>>,
}

impl ServerStatus {
    /// Returns `None` if the lock is free.
    pub(super) fn parse(key: &str, value: &Value) -> Result<Option<Self>> {
        if *value == Int(0) {
            return Ok(None);
        }
        let Some(
            [
                BulkString(holder),
                Int(left),
                Int(held),
                Int(waiters),
                Array(tokens),
            ],
        ) = value.as_sequence()
        else {
            return Err(unexpected_reply(value));
        };
        let bytes = |token: &Value| match token {
            BulkString(token) => Ok(token.clone()),
            _ => Err(unexpected_reply(value)),
        };
        let is_shared = !tokens.is_empty();
        let holds = match is_shared {
            true => tokens.iter().map(bytes).collect::<Result<_>>()?,
            false => vec![holder.clone()],
        };
        let duration = |ms: &i64| u64::try_from(*ms).ok().map(Duration::from_millis);
        let status = Status {
            key: key.to_owned(),
            holder: parse_holder(holder),
            holders: holds.iter().filter_map(|hold| parse_holder(hold)).collect(),
            is_released: holds.iter().all(|hold| is_released(hold)),
            held_for: duration(held),
            time_left: duration(left),
            waiters: usize::try_from(*waiters).unwrap_or(0),
        };
        Ok(Some(Self {
            status,
            is_shared,
            holds,
        }))
    }
}
