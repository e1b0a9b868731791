//! One ticket's interest in one lock on one session, which both of them can see.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::backend::LossListener;
use crate::backend::sql::dialect::Lock;

/// Within what both servers accept as an idle timeout.
pub(crate) const LONGEST_LEASE: Duration = Duration::from_secs(24 * 60 * 60);

pub(crate) struct Claim {
    pub(crate) lock: Lock,
    /// The least idle timeout that keeps the lock for a whole lease, in seconds.
    pub(crate) timeout: u64,
    /// Whether it waits on the server, rather than tries.
    pub(crate) blocks: bool,
    state: Mutex<State>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Standing {
    #[default]
    Asking,
    Held,
    /// Refused, given up or lost. Nothing follows this.
    Over,
}

#[derive(Default)]
struct State {
    standing: Standing,
    /// Whether the grant has yet to be announced by `poll_granted`.
    is_news: bool,
    /// When it was granted or last asked about.
    touched: Option<Instant>,
    waker: Option<Waker>,
    lease: Option<Weak<dyn LossListener>>,
}

impl Claim {
    pub(crate) fn new(lock: Lock, ttl: Duration, blocks: bool) -> Arc<Self> {
        Arc::new(Self {
            lock,
            timeout: ttl.min(LONGEST_LEASE).as_nanos().div_ceil(1_000_000_000) as u64,
            blocks,
            state: Mutex::default(),
        })
    }

    pub(crate) fn standing(&self) -> Standing {
        self.state.lock().standing
    }

    pub(crate) fn grant(&self) {
        let mut state = self.state.lock();
        if state.standing == Standing::Asking {
            (state.standing, state.is_news) = (Standing::Held, true);
            state.touched = Some(Instant::now());
        }
        let waker = state.waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }

    /// Returns where it stood. A lease that still counts on it is revoked.
    pub(crate) fn end(&self) -> Standing {
        let mut state = self.state.lock();
        let before = std::mem::replace(&mut state.standing, Standing::Over);
        let lease = state.lease.take();
        drop(state);
        if let Some(lease) = lease.and_then(|lease| lease.upgrade()) {
            lease.on_lost();
        }
        before
    }

    pub(crate) fn touch(&self) {
        self.state.lock().touched = Some(Instant::now());
    }

    /// Ends a grant that has become no lease within its `ttl`, as when the waiting future is no
    /// longer polled. Nothing else would ever free it.
    pub(crate) fn end_if_uncollected(&self) -> bool {
        let mut state = self.state.lock();
        let is_uncollected = state.standing == Standing::Held
            && state.lease.is_none()
            && (state.touched).is_some_and(|it| it.elapsed().as_secs() >= self.timeout);
        if is_uncollected {
            state.standing = Standing::Over;
        }
        is_uncollected
    }

    pub(crate) fn poll_granted(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.state.lock();
        state.waker = Some(cx.waker().clone());
        match std::mem::take(&mut state.is_news) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    }

    pub(crate) fn on_loss(&self, lease: Weak<dyn LossListener>) {
        self.state.lock().lease = Some(lease);
        if self.standing() == Standing::Over {
            self.end();
        }
    }
}
