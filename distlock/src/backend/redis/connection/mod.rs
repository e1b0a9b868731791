//! One connection, driven by one task on the runtime of its callers.
//!
//! One ticket's requests run in the order of submission. Whatever has been submitted when the task runs goes
//! out in one write; no request ever waits on a timer for company. A link is not repaired: at the
//! first failure it fails what it carries and ends, and the next request opens another.

pub(crate) mod channel_waiters;
pub(crate) mod errors;
pub(crate) mod expected;
pub(crate) mod frame;
pub(crate) mod handshake;
pub(crate) mod hello;
pub(crate) mod matcher;
pub(crate) mod notifications;
pub(crate) mod pipeline;
pub(crate) mod reply;
pub(crate) mod request_queue;
pub(crate) mod socket;
pub(crate) mod subscriptions;
pub(crate) mod uptime;

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::io::AsyncWrite;
use tokio::runtime::Handle;
use tokio::time::Sleep;

use self::handshake::{Checks, Hearing};
use self::matcher::Event;
use self::notifications::Mailboxes;
use self::pipeline::{Manner, Payload, Pipeline, Replication, Request};
use self::reply::{Awaited, Failure, Promise};
use self::request_queue::Inbox;
use self::socket::Connection;
use self::uptime::Run;
use super::config::{Endpoint, Login};
use crate::types::error::Error;

pub(crate) type LinkId = u32;

/// What a link needs to connect, and where its messages go.
pub(crate) struct Target {
    pub(crate) endpoint: Endpoint,
    pub(crate) login: Login,
    pub(crate) checks: Checks,
    /// Whether any connection has had an answer to `HELLO`.
    pub(crate) has_hello: AtomicBool,
    pub(crate) mailboxes: Arc<Mailboxes>,
    /// Whether the last attempt to connect failed, or the last connection went silent.
    pub(crate) is_failing: AtomicBool,
}

impl Target {
    pub(crate) fn is_failing(&self) -> bool {
        self.is_failing.load(Ordering::Relaxed)
    }
}

pub(crate) struct Link {
    state: Arc<State>,
    /// Held through a transaction, because `WATCH` belongs to the whole connection.
    pub(crate) turn: tokio::sync::Mutex<()>,
}

struct State {
    id: LinkId,
    inbox: Inbox,
    target: Arc<Target>,
    channel: Option<Vec<u8>>,
    /// `None` until the connection is up.
    hearing: Mutex<Option<Hearing>>,
    /// Set once the connection is up, and only under `restart_grace=`.
    run: OnceLock<Run>,
    /// Since when a reply has been due and none has come.
    silent_since: Mutex<Option<Instant>>,
}

impl Link {
    pub(crate) fn open(
        runtime: &Handle,
        target: &Arc<Target>,
        channel: Option<Vec<u8>>,
        replication: Option<Replication>,
    ) -> Self {
        static LINKS: AtomicU32 = AtomicU32::new(1);
        let state = Arc::new(State {
            id: LINKS.fetch_add(1, Ordering::Relaxed),
            inbox: Inbox::default(),
            target: target.clone(),
            hearing: Mutex::new(None),
            run: OnceLock::new(),
            channel,
            silent_since: Mutex::new(Some(Instant::now())),
        });
        runtime.spawn(run(Running(state.clone()), replication));
        Self {
            state,
            turn: Default::default(),
        }
    }

    pub(crate) fn id(&self) -> LinkId {
        self.state.id
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.state.target.endpoint
    }

    /// The channel on which this link hears of hand-offs, as far as is known.
    pub(crate) fn channel(&self) -> Option<&[u8]> {
        self.state
            .channel
            .as_deref()
            .filter(|_| self.hearing() != Some(Hearing::Nothing))
    }

    pub(crate) fn hearing(&self) -> Option<Hearing> {
        *self.state.hearing.lock()
    }

    pub(crate) fn run(&self) -> Option<&Run> {
        self.state.run.get()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.state.inbox.is_closed()
    }

    pub(crate) fn is_silent_for(&self, patience: Duration) -> bool {
        let since = *self.state.silent_since.lock();
        since.is_some_and(|since| since.elapsed() > patience)
    }

    /// Subscribes ahead of what is submitted next, and for a few seconds.
    pub(crate) fn listen(&self, channel: &Arc<[u8]>) {
        drop(self.submit(Payload::Listen(channel.clone()), Manner::default()));
    }

    /// The request is on its way when this returns, whether or not the answer is awaited. The
    /// caller is woken within the request timeout, with an answer or without.
    pub(crate) fn submit(&self, payload: Payload, manner: Manner) -> Awaited {
        let (reply, answer) = Promise::new();
        let request = Request {
            payload,
            manner,
            reply,
        };
        if let Some(request) = self.state.inbox.push(request) {
            request.refuse(Failure::Cut(self.state.closed()));
        }
        answer
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.state.inbox.retire();
    }
}

impl State {
    fn closed(&self) -> Error {
        let endpoint = &self.target.endpoint;
        Error::unavailable(format!("the connection to Redis at {endpoint} closed"))
    }

    fn silent(&self) -> Error {
        let Target {
            endpoint, login, ..
        } = &*self.target;
        let timeout = login.timeout;
        Error::unavailable(format!(
            "Redis at {endpoint} did not answer within {timeout:?}"
        ))
    }
}

/// Closes the inbox however the task ends, as when its runtime is dropped.
struct Running(Arc<State>);

impl Drop for Running {
    fn drop(&mut self) {
        refuse(self.0.inbox.close(), || Failure::Cut(self.0.closed()));
    }
}

async fn run(running: Running, replication: Option<Replication>) {
    let state = &*running.0;
    let Target {
        endpoint,
        login,
        checks,
        has_hello,
        mailboxes,
        is_failing,
    } = &*state.target;
    let opening = handshake::open(
        endpoint,
        login,
        *checks,
        has_hello,
        state.channel.as_deref(),
    );
    let opened = tokio::time::timeout(login.timeout, opening).await;
    let opened = opened.unwrap_or_else(|_| Err(state.silent()));
    is_failing.store(opened.is_err(), Ordering::Relaxed);
    let (connection, facts) = match opened {
        Ok(opened) => opened,
        Err(error) => return refuse(state.inbox.close(), || Failure::Unsent(error.clone())),
    };
    if let Some(run) = facts.run {
        state.run.get_or_init(|| run);
    }
    *state.hearing.lock() = Some(facts.hearing);
    *state.silent_since.lock() = None;
    // Connecting may have taken most of their time.
    state.inbox.nudge();

    let mut driver = Driver {
        state,
        connection,
        gathered: Vec::new(),
        pipeline: Pipeline::new(facts, replication),
        written: 0,
        answered: 0,
        has_yielded: false,
        retired: false,
    };
    let mut timer = pin!(tokio::time::sleep(login.timeout.min(TIDY)));
    let Err(cause) = poll_fn(|cx| driver.poll(cx, timer.as_mut())).await else {
        return;
    };

    let Driver {
        pipeline,
        connection,
        ..
    } = driver;
    drop(connection);
    // Closed before anyone hears of it, so that a retry gets a new link.
    let unwritten = state.inbox.close();
    match cause {
        End::Silent => {
            is_failing.store(true, Ordering::Relaxed);
            pipeline.matcher.fail(|| Failure::Silent(state.silent()));
        }
        End::Broken(cause) => {
            let error = state.closed().with_source(cause);
            pipeline.matcher.fail(|| Failure::Cut(error.clone()));
        }
    }
    refuse(unwritten, || Failure::Cut(state.closed()));
    if facts.hearing != Hearing::Nothing {
        mailboxes.stir_all();
    }
}

fn refuse(requests: impl IntoIterator<Item = Request>, failure: impl Fn() -> Failure) {
    for request in requests {
        request.refuse(failure());
    }
}

enum End {
    Silent,
    Broken(io::Error),
}

impl From<io::Error> for End {
    fn from(cause: io::Error) -> Self {
        Self::Broken(cause)
    }
}

struct Driver<'a> {
    state: &'a State,
    connection: Connection,
    gathered: Vec<Request>,
    pipeline: Pipeline,
    /// How much of the pipeline's output the socket has taken.
    written: usize,
    /// Callers answered since the last write.
    answered: usize,
    has_yielded: bool,
    /// No handle is left, so the link ends with its last reply.
    retired: bool,
}

/// Bounds the output buffer, and the work between two reads.
const GATHER: usize = 512;
/// How many callers are answered before they get to run.
const CROWD: usize = 96;
/// How often the timer fires. Below a waiter's poll, so that setting that one's timer never has to
/// rouse the runtime's sleeping thread.
const TIDY: Duration = Duration::from_millis(400);

impl Driver<'_> {
    fn poll(&mut self, cx: &mut Context<'_>, timer: Pin<&mut Sleep>) -> Poll<Result<(), End>> {
        // On an idle link a request has nothing to wait for, not even a look at the socket.
        if std::mem::take(&mut self.has_yielded) || self.pipeline.is_idle() {
            self.write(cx)?;
        }
        // Callers that were answered together come back together. Going to the back of the run
        // queue once lets them share a write, while the server works on the one before.
        self.answered += self.read(cx)?;
        if self.answered >= CROWD || (self.answered > 1 && !self.state.inbox.is_empty()) {
            (self.answered, self.has_yielded) = (0, true);
            cx.waker().wake_by_ref();
        } else {
            self.write(cx)?;
        }
        if self.retired && self.pipeline.is_idle() {
            return Poll::Ready(Ok(()));
        }
        self.watch(cx, timer).map(Err)
    }

    /// Returns how many callers were answered.
    fn read(&mut self, cx: &mut Context<'_>) -> io::Result<usize> {
        let (mut answered, mut replied) = (0, false);
        while answered < CROWD
            && let Poll::Ready(value) = self.connection.replies.poll_next_unpin(cx)
        {
            let value = value.ok_or(io::ErrorKind::UnexpectedEof)?;
            let frame = value.map_err(io::Error::other)?.into();
            let mailboxes = &self.state.target.mailboxes;
            match (self.pipeline.matcher.receive(frame)).map_err(io::Error::other)? {
                Event::Answered(callers) => {
                    answered += callers;
                    replied = true;
                }
                Event::Message { channel, payload } => mailboxes.deliver(&channel, &payload),
                Event::SubscriptionDenied => {
                    *self.state.hearing.lock() = Some(Hearing::Nothing);
                    mailboxes.stir_all();
                    replied = true;
                }
                // The slot has moved.
                Event::SubscriptionEnded => mailboxes.stir_all(),
                Event::Nothing => {}
            }
        }
        if replied {
            *self.state.silent_since.lock() = (!self.pipeline.is_idle()).then(Instant::now);
        }
        if answered > 0 && self.state.target.is_failing() {
            self.state.target.is_failing.store(false, Ordering::Relaxed);
        }
        Ok(answered)
    }

    fn write(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        let poll = self.poll_write(cx);
        self.expect_replies();
        match poll {
            Poll::Ready(result) => result,
            Poll::Pending => Ok(()),
        }
    }

    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            let mut writer = Pin::new(&mut self.connection.writer);
            while self.written < self.pipeline.out.len() {
                match ready!(
                    writer
                        .as_mut()
                        .poll_write(cx, &self.pipeline.out[self.written..])
                )? {
                    0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                    taken => self.written += taken,
                }
            }
            if self.written > 0 {
                ready!(writer.poll_flush(cx))?;
                self.pipeline.out.clear();
                self.written = 0;
            }

            if self.pipeline.is_stalled() {
                return Poll::Pending;
            }
            if !ready!(self.state.inbox.poll_take(cx, &mut self.gathered, GATHER)) {
                self.retired = true;
                return Poll::Ready(Ok(()));
            }
            self.answered = 0;
            self.pipeline.send(self.gathered.drain(..));
        }
    }

    fn expect_replies(&self) {
        if !self.pipeline.is_idle() {
            self.state
                .silent_since
                .lock()
                .get_or_insert_with(Instant::now);
        }
    }
    /// One timer serves every request, and is moved only when it fires.
    fn watch(&mut self, cx: &mut Context<'_>, mut timer: Pin<&mut Sleep>) -> Poll<End> {
        loop {
            ready!(timer.as_mut().poll(cx));
            self.pipeline.matcher.nudge();
            self.state.inbox.nudge();
            self.pipeline.drop_unused_subscriptions();
            if !self.pipeline.out.is_empty() {
                self.expect_replies();
                cx.waker().wake_by_ref();
            }
            let silence = self.state.silent_since.lock().map(|since| since.elapsed());
            match self
                .state
                .target
                .login
                .timeout
                .checked_sub(silence.unwrap_or_default())
            {
                Some(left) => timer
                    .as_mut()
                    .reset(tokio::time::Instant::now() + left.min(TIDY)),
                None => return Poll::Ready(End::Silent),
            }
        }
    }
}
