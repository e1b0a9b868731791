//! A request as a caller submits it to a connection.

use std::sync::Arc;
use std::time::Duration;

use redis::Cmd;

use super::reply::{ReplySender, SendError};
use crate::backend::redis::protocol::Op;

/// What a request sends.
pub(crate) enum Payload {
    /// An operation of the native format, which may be batched with others.
    Op(Op),
    /// Plain commands. The reply is an array with a value for each.
    Commands(Vec<Cmd>),
    /// A subscription to a channel, which is needed for this long. The caller gets no reply.
    Subscribe(Arc<[u8]>, Duration),
}

/// What a request does to a lock, which decides whether a given server may receive it.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Access {
    /// It changes no lock, so any server may receive it.
    #[default]
    Read,
    /// It renews, fences or releases, which only a primary may do.
    Write,
    /// It acquires, which a primary may do only after its `restart_grace`.
    Grant,
    /// It restores the key of a held lock, which is safe only during the `restart_grace`.
    Restore,
}

/// How one try of a request must be sent.
#[derive(Clone, Copy, Default)]
pub(crate) struct SendFlags {
    pub(crate) access: Access,
    /// It must not share a script call with other operations.
    pub(crate) unbatched: bool,
    /// It follows an `ASK` redirection, so the command `ASKING` must precede it.
    pub(crate) asking: bool,
}

pub(super) struct Request {
    pub(super) payload: Payload,
    pub(super) flags: SendFlags,
    pub(super) reply: ReplySender,
}

impl Request {
    /// Fails a request that was never written, and so can never run.
    pub(super) fn fail_unwritten(self, error: SendError) {
        if let Payload::Op(op) = &self.payload {
            op.mark_finished();
        }
        self.reply.send(Err(error));
    }
}
