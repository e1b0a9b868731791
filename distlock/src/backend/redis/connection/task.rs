//! The task that owns a connection's socket.
//!
//! It runs the handshake. After that, each time it is woken it reads the replies that have arrived,
//! writes the requests that are queued, and checks its timer. It ends when the socket fails, when
//! the server sends no reply for a whole request timeout, or when the `Connection` has been dropped
//! and no reply is due.
//!
//! # Invariants
//!
//! - However the task ends, every request gets a result, so no caller waits forever.
//! - After a failure, the request queue is closed before any caller is told. A caller that retries
//!   therefore gets a new connection.
//! - A caller that still waits is woken at the next tick of the timer, and so starts its own timer.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use tokio::runtime::Handle;
use tokio::time::Sleep;

use super::handshake::{self, Opened};
use super::matcher::Event;
use super::pipeline::{Pipeline, Replication};
use super::reply::SendError;
use super::request::Request;
use super::server_info::PubSubMode;
use super::socket::Socket;
use super::subscriber::Subscriber;
use super::{ConnectTarget, Shared};

/// The most requests that are encoded at once. This bounds the output buffer.
const MAX_WRITE_BATCH: usize = 512;

/// After completing this many requests, the task yields so that their callers can run.
const MAX_READ_BATCH: usize = 96;

/// The longest time between two ticks of the task's timer.
///
/// It is shorter than a waiter's poll interval. The runtime then always has an earlier timer than
/// the one that a waiter sets, and need not wake its sleeping thread to register the waiter's.
const TICK: Duration = Duration::from_millis(400);

pub(super) fn spawn(runtime: &Handle, shared: Arc<Shared>, replication: Option<Replication>) {
    // The guard is made out here, so that it also works if the task is never polled.
    runtime.spawn(run(CloseOnDrop(shared), replication));
}

/// Closes the request queue however the task ends, such as when its runtime shuts down.
struct CloseOnDrop(Arc<Shared>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        let error = || SendError::Disconnected(self.0.closed_error());
        fail_unwritten(self.0.requests.close(), error);
    }
}

async fn run(guard: CloseOnDrop, replication: Option<Replication>) {
    let shared = &*guard.0;
    let ConnectTarget {
        options,
        notifications,
        is_failing,
        ..
    } = &*shared.target;

    // The box keeps the handshake's large state from staying in the task for its whole life.
    let opening = Box::pin(handshake::open(&shared.target, shared.channel.as_deref()));
    let opened = tokio::time::timeout(options.timeout, opening).await;
    let opened = opened.unwrap_or_else(|_| Err(shared.timeout_error()));
    is_failing.store(opened.is_err(), Ordering::Relaxed);
    let Opened {
        socket,
        second_socket,
        server_info,
    } = match opened {
        Ok(opened) => opened,
        Err(error) => {
            return fail_unwritten(shared.requests.close(), || {
                SendError::NotSent(error.clone())
            });
        }
    };
    shared.server_info.get_or_init(|| server_info);
    (shared.target.may_be_proxy).store(server_info.may_be_proxy, Ordering::Relaxed);
    shared.set_pubsub_mode(server_info.pubsub_mode);
    *shared.waiting_since.lock() = None;
    // The handshake may have used up most of the timeout of the requests that are queued.
    shared.requests.wake_to_start_timers();

    let mut task = Task {
        shared,
        socket,
        subscriber: second_socket.map(Subscriber::new),
        taken: Vec::new(),
        pipeline: Pipeline::new(server_info, replication),
        completed: 0,
        has_yielded: false,
        is_finishing: false,
    };
    let mut timer = pin!(tokio::time::sleep(options.timeout.min(TICK)));
    let Err(reason) = poll_fn(|cx| task.poll(cx, timer.as_mut())).await else {
        return;
    };

    let Task {
        pipeline,
        socket,
        subscriber,
        ..
    } = task;
    drop((socket, subscriber));
    // The queue is closed before any caller is told, so that a retry gets a new connection.
    let unwritten = shared.requests.close();
    match reason {
        CloseReason::TimedOut => {
            is_failing.store(true, Ordering::Relaxed);
            (pipeline.matcher).fail_all(|| SendError::TimedOut(shared.timeout_error()));
        }
        CloseReason::Broken(cause) => {
            let error = shared.closed_error().with_source(cause);
            (pipeline.matcher).fail_all(|| SendError::Disconnected(error.clone()));
        }
    }
    fail_unwritten(unwritten, || SendError::Disconnected(shared.closed_error()));
    // The subscriptions have ended with the socket, and a notification may have been lost.
    if server_info.pubsub_mode != PubSubMode::Disabled {
        notifications.notify_all();
    }
}

fn fail_unwritten(requests: impl IntoIterator<Item = Request>, error: impl Fn() -> SendError) {
    for request in requests {
        request.fail_unwritten(error());
    }
}

enum CloseReason {
    /// A reply was due, and none came for a whole request timeout.
    TimedOut,
    /// The socket failed or closed, or the matcher rejected a frame.
    Broken(io::Error),
}

impl From<io::Error> for CloseReason {
    fn from(cause: io::Error) -> Self {
        Self::Broken(cause)
    }
}

/// The task's state after the handshake. Only `shared` is visible to anyone else.
struct Task<'a> {
    shared: &'a Shared,
    socket: Socket,
    /// The second socket, if the server has pub/sub and no RESP3.
    subscriber: Option<Box<Subscriber>>,
    /// A buffer that is reused to move requests from the queue to the pipeline.
    taken: Vec<Request>,
    pipeline: Pipeline,
    /// How many requests were completed since the task last took requests or yielded.
    completed: usize,
    /// Whether the last poll yielded instead of writing.
    has_yielded: bool,
    /// Whether the `Connection` is dropped and its queue empty, so that the last reply ends the
    /// task.
    is_finishing: bool,
}

impl Task<'_> {
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        timer: Pin<&mut Sleep>,
    ) -> Poll<Result<(), CloseReason>> {
        // Write first if the last poll put that off, or if no reply is due and a read would only
        // delay the request.
        if std::mem::take(&mut self.has_yielded) || self.pipeline.is_idle() {
            self.write(cx)?;
        }
        // Callers that get their replies together tend to submit their next requests together.
        // Yielding once lets them all do so, and those requests then share one write.
        self.completed += self.read(cx)?;
        if self.completed >= MAX_READ_BATCH
            || (self.completed > 1 && !self.shared.requests.is_empty())
        {
            (self.completed, self.has_yielded) = (0, true);
            cx.waker().wake_by_ref();
        } else {
            self.write(cx)?;
        }
        if let Some(subscriber) = &mut self.subscriber {
            subscriber.poll(cx, self.shared)?;
        }
        if self.is_finishing && self.pipeline.is_idle() {
            return Poll::Ready(Ok(()));
        }
        self.poll_timer(cx, timer).map(Err)
    }

    /// Handles the frames that have arrived, and returns how many requests they completed.
    fn read(&mut self, cx: &mut Context<'_>) -> io::Result<usize> {
        let (mut completed, mut got_reply) = (0, false);
        while completed < MAX_READ_BATCH
            && let Poll::Ready(value) = self.socket.replies.poll_next_unpin(cx)
        {
            let value = value.ok_or(io::ErrorKind::UnexpectedEof)?;
            let frame = value.map_err(io::Error::other)?.into();
            match (self.pipeline.matcher.receive(frame)).map_err(io::Error::other)? {
                Event::Replied(callers) => {
                    completed += callers;
                    got_reply = true;
                }
                event => {
                    got_reply |= event == Event::SubscriptionDenied;
                    self.shared.notify_waiters(event);
                }
            }
        }
        if got_reply {
            *self.shared.waiting_since.lock() = (!self.pipeline.is_idle()).then(Instant::now);
        }
        let target = &self.shared.target;
        if completed > 0 && target.is_failing() {
            target.is_failing.store(false, Ordering::Relaxed);
        }
        Ok(completed)
    }

    /// Writes as much as the socket accepts without blocking.
    fn write(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        let poll = self.poll_write(cx);
        self.start_waiting_if_reply_is_due();
        match poll {
            Poll::Ready(result) => result,
            Poll::Pending => Ok(()),
        }
    }

    /// Alternates between writing the pipeline's output and refilling it from the request queue.
    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            ready!(self.socket.poll_write_all(cx, &mut self.pipeline.out))?;
            if self.pipeline.is_blocked_by_wait() {
                return Poll::Pending;
            }
            let requests = &self.shared.requests;
            if !ready!(requests.poll_take(cx, &mut self.taken, MAX_WRITE_BATCH)) {
                self.is_finishing = true;
                return Poll::Ready(Ok(()));
            }
            self.completed = 0;
            if let Some(subscriber) = &mut self.subscriber {
                subscriber.take_subscriptions(&mut self.taken);
            }
            self.pipeline.send(self.taken.drain(..));
        }
    }

    fn start_waiting_if_reply_is_due(&self) {
        if !self.pipeline.is_idle() {
            let mut waiting_since = self.shared.waiting_since.lock();
            waiting_since.get_or_insert_with(Instant::now);
        }
    }

    /// Does the periodic work, and is ready once the server has timed out. One timer serves all
    /// requests, and it is reset only when it fires.
    fn poll_timer(
        &mut self,
        cx: &mut Context<'_>,
        mut timer: Pin<&mut Sleep>,
    ) -> Poll<CloseReason> {
        loop {
            ready!(timer.as_mut().poll(cx));
            let timeout = self.shared.target.options.timeout;
            self.pipeline.matcher.wake_to_start_timers();
            self.shared.requests.wake_to_start_timers();
            self.pipeline.drop_unused_subscriptions();
            // That may have added commands to the output, which the next poll writes.
            if !self.pipeline.out.is_empty() {
                self.start_waiting_if_reply_is_due();
                cx.waker().wake_by_ref();
            }
            let waited = (self.shared.waiting_since.lock()).map(|since| since.elapsed());
            let Some(left) = timeout.checked_sub(waited.unwrap_or_default()) else {
                return Poll::Ready(CloseReason::TimedOut);
            };
            if let Some(subscriber) = &mut self.subscriber
                && let Err(cause) = subscriber
                    .tick(timeout)
                    .and_then(|()| subscriber.poll(cx, self.shared))
            {
                return Poll::Ready(cause.into());
            }
            (timer.as_mut()).reset(tokio::time::Instant::now() + left.min(TICK));
        }
    }
}
