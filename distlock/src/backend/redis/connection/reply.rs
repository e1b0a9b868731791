//! A one-shot channel that carries the result of a request from the connection to its caller.
//!
//! Nearly every reply arrives long before the request timeout, so a request starts without a timer.
//! The connection regularly wakes the callers that are still waiting, and each then starts its own.
//! This gains about 5% in the benchmark's workload of 256 tasks.
//!
//! A tokio `oneshot` wakes its receiver only by delivering a value. So to wake a caller, the sender
//! delivers the receiver of a second channel, and later sends the result through that one.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use redis::Value;
use tokio::sync::oneshot;

use crate::types::error::Error;

/// Why one try of a request got no usable reply. What matters most is whether it may have run.
pub(crate) enum SendError {
    /// No connection could be opened, so the request did not run.
    NotSent(Error),
    /// The connection closed. The request may have run, or may still run.
    Disconnected(Error),
    /// The server stopped replying. The request may have run, or may still run.
    TimedOut(Error),
    /// The request should be sent again by itself. The server did not have the script, or its batch
    /// failed as a whole, or its transaction was aborted.
    Retry,
    /// The request ran, but too few replicas confirmed it. This holds the reply to `WAIT`.
    Unreplicated(Value),
    /// The request was not sent, because this server must not receive it.
    Withheld(Withheld),
}

/// Why a request must not be sent to a server.
#[derive(Clone, Copy)]
pub(crate) enum Withheld {
    /// The request writes, and the server is a replica.
    Replica,
    /// The request acquires, and this much of the server's `restart_grace` is left.
    InGrace(Duration),
    /// The request restores a key, and the server may already have granted it to someone else.
    AfterGrace,
}

impl SendError {
    pub(crate) fn into_error(self) -> Error {
        match self {
            Self::NotSent(error) | Self::Disconnected(error) | Self::TimedOut(error) => error,
            Self::Retry | Self::Unreplicated(_) | Self::Withheld(_) => {
                Error::unavailable("the request was not served")
            }
        }
    }
}

pub(crate) type SendResult = Result<Value, SendError>;

enum Message {
    Done(SendResult),
    /// There is no result yet. It will come through this new channel.
    StartTimer(ReplyFuture),
}

/// The connection's end of the channel.
pub(super) struct ReplySender {
    sender: oneshot::Sender<Message>,
    /// Whether the caller has already been woken to start its timer.
    was_woken: bool,
}

/// The caller's end of the channel. Dropping it does not stop a request that has been written.
pub(crate) struct ReplyFuture(oneshot::Receiver<Message>);

impl ReplySender {
    pub(super) fn new() -> (Self, ReplyFuture) {
        let (sender, receiver) = oneshot::channel();
        let sender = Self {
            sender,
            was_woken: false,
        };
        (sender, ReplyFuture(receiver))
    }

    pub(super) fn send(self, result: SendResult) {
        let _ = self.sender.send(Message::Done(result));
    }

    /// Whether the caller has dropped its end.
    pub(super) fn is_abandoned(&self) -> bool {
        self.sender.is_closed()
    }

    /// Wakes the caller without a result. Later calls do nothing.
    pub(super) fn wake_to_start_timer(&mut self) {
        if !std::mem::replace(&mut self.was_woken, true) {
            let (sender, receiver) = oneshot::channel();
            let old_sender = std::mem::replace(&mut self.sender, sender);
            let _ = old_sender.send(Message::StartTimer(ReplyFuture(receiver)));
        }
    }
}

impl Future for ReplyFuture {
    type Output = SendResult;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<SendResult> {
        match ready!(self.0.poll_unpin(cx)) {
            Ok(Message::Done(result)) => Poll::Ready(result),
            Ok(Message::StartTimer(next)) => {
                *self = next;
                // The caller starts its timer when it is polled a second time. If this is its first
                // poll, the message found no waker to wake, so another poll must be requested.
                cx.waker().wake_by_ref();
                self.poll(cx)
            }
            Err(_) => Poll::Ready(Err(SendError::Disconnected(Error::unavailable(
                "the runtime of the connection has shut down",
            )))),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::task::{Wake, Waker};

    use super::*;

    #[derive(Default)]
    struct Woken(AtomicBool);

    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, SeqCst);
        }
    }

    #[test]
    fn the_caller_is_woken_to_start_its_timer_even_before_its_first_poll() {
        for is_early in [false, true] {
            let (mut sender, mut future) = ReplySender::new();
            let woken = Arc::new(Woken::default());
            let waker = Waker::from(woken.clone());
            let mut poll = || future.poll_unpin(&mut Context::from_waker(&waker));
            if is_early {
                sender.wake_to_start_timer();
            }
            assert!(poll().is_pending());
            sender.wake_to_start_timer();
            assert!(woken.0.load(SeqCst));

            assert!(!sender.is_abandoned());
            sender.send(Ok(Value::Okay));
            assert!(matches!(poll(), Poll::Ready(Ok(Value::Okay))));
        }
    }
}
