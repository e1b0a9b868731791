//! The way of one outcome from a link to its caller.
//!
//! Nearly every request is answered long before its time limit, so its caller sets no timer until
//! it is woken without an answer. The link does that for it, with a nudge.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use redis::Value;
use tokio::sync::oneshot;

use crate::types::error::Error;

pub(crate) enum Failure {
    /// No connection was made, so it did not run.
    Unsent(Error),
    /// The connection closed; it may have run.
    Cut(Error),
    /// The server went silent; it may have run, or run yet.
    Silent(Error),
    /// It did not run, for a reason that sending it again, on its own, cures or explains.
    Again,
    /// It ran, and this is what the server said of its replicas.
    Unreplicated(Value),
    /// It was not sent, because the server must not serve it.
    Withheld(Withheld),
}

/// Why a request must not be sent to a server.
#[derive(Clone, Copy)]
pub(crate) enum Withheld {
    Replica,
    /// This much of the server's `restart_grace` is left.
    InGrace(Duration),
    /// It would put a key back on a server that has begun to grant locks.
    AfterGrace,
}

impl Failure {
    pub(crate) fn into_error(self) -> Error {
        match self {
            Self::Unsent(error) | Self::Cut(error) | Self::Silent(error) => error,
            Self::Again | Self::Unreplicated(_) | Self::Withheld(_) => {
                Error::unavailable("the request was not served")
            }
        }
    }
}

pub(crate) type Outcome = Result<Value, Failure>;

enum Word {
    Done(Outcome),
    Late(Awaited),
}

pub(crate) struct Promise {
    sender: oneshot::Sender<Word>,
    is_nudged: bool,
}

pub(crate) struct Awaited(oneshot::Receiver<Word>);

impl Promise {
    pub(crate) fn new() -> (Self, Awaited) {
        let (sender, receiver) = oneshot::channel();
        let promise = Self {
            sender,
            is_nudged: false,
        };
        (promise, Awaited(receiver))
    }

    pub(crate) fn keep(self, outcome: Outcome) {
        let _ = self.sender.send(Word::Done(outcome));
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        self.sender.is_closed()
    }

    /// Wakes the caller, the first time only.
    pub(crate) fn nudge(&mut self) {
        if !std::mem::replace(&mut self.is_nudged, true) {
            let (sender, receiver) = oneshot::channel();
            let spent = std::mem::replace(&mut self.sender, sender);
            let _ = spent.send(Word::Late(Awaited(receiver)));
        }
    }
}

impl Future for Awaited {
    type Output = Outcome;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Outcome> {
        match ready!(self.0.poll_unpin(cx)) {
            Ok(Word::Done(outcome)) => Poll::Ready(outcome),
            Ok(Word::Late(next)) => {
                *self = next;
                // If this is the caller's first poll, the nudge has woken nobody yet.
                cx.waker().wake_by_ref();
                self.poll(cx)
            }
            Err(_) => Poll::Ready(Err(Failure::Cut(Error::unavailable(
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
    fn a_nudge_wakes_the_caller_even_if_it_comes_before_the_first_poll() {
        for is_early in [false, true] {
            let (mut promise, mut awaited) = Promise::new();
            let woken = Arc::new(Woken::default());
            let waker = Waker::from(woken.clone());
            let mut poll = || awaited.poll_unpin(&mut Context::from_waker(&waker));
            if is_early {
                promise.nudge();
            }
            assert!(poll().is_pending());
            promise.nudge();
            assert!(woken.0.load(SeqCst));

            assert!(!promise.is_abandoned());
            promise.keep(Ok(Value::Okay));
            assert!(matches!(poll(), Poll::Ready(Ok(Value::Okay))));
        }
    }
}
