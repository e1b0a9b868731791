//! Keeps the user's wakers off the library's thread.
//!
//! A waker is the user's code: waking, cloning or dropping it may block or panic. So every public
//! future is [`isolated`]. The code below it sees only a relay, which holds the real waker and
//! passes a wake-up from the library's thread to a side thread.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use futures_util::FutureExt;
use futures_util::task::AtomicWaker;

use super::side_thread::{SideThread, ignoring_panics};
use super::thread;

static WAKER: SideThread = SideThread::new("distlock-wake");

#[derive(Default)]
struct Relay(AtomicWaker);

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let Some(waker) = self.0.take() else { return };
        if !thread::is_current() {
            ignoring_panics(|| waker.wake());
        } else if let Err(wake) = WAKER.submit(Box::new(|| waker.wake())) {
            // The caller would otherwise sleep for ever.
            ignoring_panics(wake);
        }
    }
}

/// Gives `future` a relay in place of its caller's waker.
pub(crate) fn isolated<F: Future + Unpin>(future: F) -> Isolated<F> {
    Isolated {
        future,
        relay: None,
    }
}

pub(crate) struct Isolated<F> {
    future: F,
    /// Made by the first poll that needs it.
    relay: Option<(Arc<Relay>, Waker)>,
}

impl<F: Future + Unpin> Future for Isolated<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let Self { future, relay } = self.get_mut();
        // A tokio task's waker runs no code of the user's. Giving it no relay gains about 18% in the
        // benchmark's workload of 256 tasks.
        if thread::is_task_waker(cx.waker()) {
            return future.poll_unpin(cx);
        }
        let (relay, waker) = relay.get_or_insert_with(|| {
            let relay = Arc::new(Relay::default());
            (relay.clone(), relay.into())
        });
        relay.0.register(cx.waker());
        future.poll_unpin(&mut Context::from_waker(waker))
    }
}

impl<F> Drop for Isolated<F> {
    /// The relay may live on and be dropped by the library's thread, so it must be left empty.
    fn drop(&mut self) {
        if let Some((relay, _)) = &self.relay {
            drop(relay.0.take());
        }
    }
}
