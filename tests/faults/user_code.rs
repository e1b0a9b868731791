//! A waker or a `tracing` subscriber that panics or blocks does not stop the renewal of locks.
//!
//! A failure here would stop every renewal in the process, so each test runs in a child process.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use distlock::{Guard, Locker};
use distlock_test_support::{RedisServer, TestProcess, assert_busy, eventually, is_child, past};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{self, Layer, SubscriberExt};

use crate::fixture::{KEY, SHORT_TTL, connect};

/// Long enough for a test to set itself up before the lease ends.
const MAX_HOLD: Duration = Duration::from_secs(2);

static CALLS: AtomicUsize = AtomicUsize::new(0);

/// Misbehaves on any thread but the test's own, which must be able to go on.
struct Misbehaving {
    test: std::thread::ThreadId,
    misbehave: fn(),
}

impl Misbehaving {
    fn new(misbehave: fn()) -> Self {
        let test = std::thread::current().id();
        Self { test, misbehave }
    }

    fn call(&self) {
        if std::thread::current().id() != self.test {
            CALLS.fetch_add(1, SeqCst);
            (self.misbehave)();
        }
    }
}

impl Wake for Misbehaving {
    fn wake(self: Arc<Self>) {
        self.call();
    }
}

impl<S: Subscriber> Layer<S> for Misbehaving {
    fn on_event(&self, _: &Event<'_>, _: layer::Context<'_, S>) {
        self.call();
    }
}

fn block() {
    loop {
        std::thread::park();
    }
}

fn fail() {
    panic!("the user's code panics");
}

/// The URL of a server if this is the child process. The parent starts both, and gets `None`.
fn url_in_child() -> Option<String> {
    if is_child() {
        return std::env::var("SERVER_URL").ok();
    }
    let server = RedisServer::start();
    TestProcess::rerun_this_test(&[("SERVER_URL", &server.url())]);
    None
}

async fn assert_is_still_renewed(locker: &Locker, guard: Guard) {
    eventually("the user's code has run", async || CALLS.load(SeqCst) > 0).await;
    tokio::time::sleep(past(SHORT_TTL)).await;
    assert!(guard.is_held());
    assert_busy(locker, KEY).await;
    guard.release().await.unwrap();
}

/// Registers the waker with each kind of future that the background thread wakes when a lease ends.
async fn a_lock_is_renewed_beside_a_waker_that(misbehave: fn()) {
    let Some(url) = url_in_child() else { return };
    let locker = connect(&url).await;
    let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    let ending = locker.lock("ending").max_hold(MAX_HOLD).await.unwrap();
    let (has_begun, begun) = tokio::sync::oneshot::channel();
    let body = locker.lock("body").max_hold(MAX_HOLD).run(|_| {
        has_begun.send(()).unwrap();
        std::future::pending::<()>()
    });
    let mut body = body.map(drop).boxed_local();
    tokio::select! {
        () = &mut body => panic!("the body has ended"),
        _ = begun => {}
    }
    let waiter = locker.lock("ending").into_future().map(drop).boxed_local();

    let waker = Waker::from(Arc::new(Misbehaving::new(misbehave)));
    let mut futures: [LocalBoxFuture<()>; 3] = [ending.lost().boxed_local(), body, waiter];
    for future in &mut futures {
        let poll = Pin::new(future).poll(&mut Context::from_waker(&waker));
        assert!(poll.is_pending(), "the waker was not registered");
    }
    assert_is_still_renewed(&locker, guard).await;
}

#[tokio::test]
async fn a_waker_that_panics_stops_no_renewal() {
    a_lock_is_renewed_beside_a_waker_that(fail).await;
}

#[tokio::test]
async fn a_waker_that_blocks_stops_no_renewal() {
    a_lock_is_renewed_beside_a_waker_that(block).await;
}

async fn a_lock_is_renewed_beside_a_subscriber_that(misbehave: fn()) {
    let Some(url) = url_in_child() else { return };
    let subscriber = tracing_subscriber::registry().with(Misbehaving::new(misbehave));
    tracing::subscriber::set_global_default(subscriber).unwrap();
    let locker = connect(&url).await;
    let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    // The library logs the end of this lease, which calls the subscriber.
    let _ending = locker.lock("ending").max_hold(MAX_HOLD).await.unwrap();
    assert_is_still_renewed(&locker, guard).await;
}

#[tokio::test]
async fn a_subscriber_that_panics_stops_no_renewal() {
    a_lock_is_renewed_beside_a_subscriber_that(fail).await;
}

#[tokio::test]
async fn a_subscriber_that_blocks_stops_no_renewal() {
    a_lock_is_renewed_beside_a_subscriber_that(block).await;
}
