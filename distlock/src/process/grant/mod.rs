//! A key that the store has granted to this process: its deadline and its end.
//!
//! The deadline counts from when a request was *sent*, less a margin for drift, so it always comes
//! before the store's expiry. It is read and moved under one mutex, with the clock read inside, so
//! a lease that anyone has seen expired is never revived by a late renewal.

mod renewal;

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use crate::runtime::clock::CompactInstant;
use crate::runtime::sync::Mutex;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::Notify;
use tokio::sync::futures::OwnedNotified;

use super::attempt::Contest;
use super::lease_timer::Timer;
use super::queue::Line;
use super::release;
use super::release::{Job, Release};
use super::store::Store;
use crate::backend::{BackendFuture, LockHandle, LossListener, Validity};
use crate::runtime::logging;
use crate::runtime::timer::Sleeper;
use crate::types::error::{Error, ErrorKind, Result};
use crate::types::options::{LockOptions, Mode};

pub(crate) struct Grant {
    pub(crate) store: Arc<Store>,
    pub(crate) line: Line<Hold, Contest>,
    handle: Arc<dyn LockHandle>,
    mode: Mode,
    /// What was asked for, or less where the store allows no more.
    ttl: Duration,
    /// When the grant was read.
    received: CompactInstant,
    /// When the request that won it was sent.
    pub(crate) since: CompactInstant,
    state: Mutex<State>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Expiry {
    /// Until when we count on the key.
    safe: CompactInstant,
    /// The earliest that the store may let it go.
    at: CompactInstant,
}

impl Expiry {
    fn new(sent: CompactInstant, lease: Duration) -> Self {
        Self {
            safe: sent + lease.saturating_sub(margin(lease)),
            at: sent + lease,
        }
    }
}

/// One percent for clocks that run at different rates, and a little for the timers' grain.
fn margin(lease: Duration) -> Duration {
    lease / 100 + Duration::from_millis(2)
}

struct State {
    expiry: Option<Expiry>,
    /// The end of `max_hold`.
    end: Option<CompactInstant>,
    /// The end of `min_hold`.
    keep_until: Option<CompactInstant>,
    renew_at: Option<CompactInstant>,
    timer: Option<Timer>,
    loss: Option<Loss>,
    /// Whether the release has begun, which happens once.
    finished: bool,
    /// Whether its terms let it pass to another task.
    is_passable: bool,
    /// Both are told when `loss` is set. The body that holds the grant needs no allocation.
    body: Option<Waker>,
    listeners: Option<Arc<Notify>>,
}

#[derive(Clone, Copy)]
pub(crate) enum Loss {
    Expired,
    MaxHold,
    Taken,
    Released,
}

impl Loss {
    pub(crate) fn error(self, key: &Arc<str>) -> Error {
        let message = match self {
            Self::Expired => "lost, because it could not be renewed within its ttl",
            Self::MaxHold => "lost, because max_hold has passed",
            Self::Taken => "lost, because the store no longer has it as ours",
            Self::Released => "no longer held, because it was released",
        };
        Error::new(ErrorKind::Lost, message).for_key(key)
    }
}

impl Grant {
    pub(crate) fn key(&self) -> &Arc<str> {
        &self.line.key
    }

    fn now(&self) -> CompactInstant {
        self.store.capabilities.clock.now()
    }

    /// How long the holder has to stop, between its deadline and the key being let go.
    fn grace(&self) -> Duration {
        match self.store.capabilities.is_serverless {
            true => margin(Duration::ZERO),
            false => margin(self.ttl),
        }
    }

    fn deadline(&self, state: &State) -> Option<CompactInstant> {
        earliest(state.expiry.map(|expiry| expiry.safe), state.end)
    }
    fn loss_in(&self, state: &State) -> Option<Loss> {
        state.loss.or_else(|| {
            self.deadline(state).filter(|&t| self.now() >= t)?;
            Some(if state.lasts_to_its_end() {
                Loss::MaxHold
            } else {
                Loss::Expired
            })
        })
    }

    /// Why the key is no longer safely ours, if it is not.
    pub(crate) fn loss(&self) -> Option<Loss> {
        self.loss_in(&self.state.lock())
    }

    /// `None` where the lease has no deadline.
    pub(crate) fn time_left(&self) -> Option<Duration> {
        let deadline = self.deadline(&self.state.lock());
        deadline.map(|deadline| deadline - self.now())
    }

    /// For the one body that holds the grant as its own.
    pub(crate) fn poll_loss(&self, body: &Waker) -> Poll<()> {
        let mut state = self.state.lock();
        if state.loss.is_some() {
            return Poll::Ready(());
        }
        if !state
            .body
            .as_ref()
            .is_some_and(|known| known.will_wake(body))
        {
            let former = state.body.replace(body.clone());
            drop((state, former));
        }
        Poll::Pending
    }

    /// Resolves at a loss, or a `stir`, that comes after this call.
    pub(crate) fn next_news(&self) -> OwnedNotified {
        let mut state = self.state.lock();
        state
            .listeners
            .get_or_insert_default()
            .clone()
            .notified_owned()
    }

    /// Makes the listeners look at their leases again.
    pub(crate) fn stir(&self) {
        let listeners = self.state.lock().listeners.take();
        listeners.inspect(|all| all.notify_waiters());
    }

    /// Starts `max_hold`.
    pub(crate) fn end_at(self: &Arc<Self>, end: CompactInstant) {
        let mut state = self.state.lock();
        state.end = Some(end);
        self.arm(&mut state);
    }

    /// Starts `min_hold`, which the key's expiry in the store already covers.
    pub(crate) fn keep_for(&self, min_hold: Duration) {
        let now = self.now();
        let mut state = self.state.lock();
        state.keep_until = state.keep_until.max(Some(now + min_hold));
    }

    /// Makes the key's expiry in the store cover a `min_hold` that is about to start.
    pub(crate) async fn store_min_hold(self: &Arc<Self>, min_hold: Duration) -> Result<()> {
        self.require(self.handle.set_min_hold(min_hold)).await
    }

    /// Asks the store whether the key is still ours, by renewing it.
    pub(crate) async fn verify(self: &Arc<Self>) -> Result<()> {
        let (_, expiry) = self.renewal_terms(&self.state.lock(), self.now());
        self.require(self.handle.renew(expiry)).await
    }

    /// Fails, and ends the lease, if the store answers that the key is not ours.
    async fn require(self: &Arc<Self>, is_ours: BackendFuture<'_, bool>) -> Result<()> {
        let answer = self.store.in_time(is_ours).await;
        self.unless_taken(answer.map(|is_ours| is_ours.then_some(())))
    }

    pub(crate) async fn fence(self: &Arc<Self>) -> Result<u64> {
        let answer = self.store.in_time(self.handle.fence()).await;
        self.unless_taken(answer)
    }

    fn unless_taken<T>(self: &Arc<Self>, answer: Result<Option<T>>) -> Result<T> {
        let answer = answer.map_err(|error| error.for_key(self.key()))?;
        answer.ok_or_else(|| {
            self.lose(Loss::Taken);
            Loss::Taken.error(self.key())
        })
    }

    /// Sets the one alarm for whatever comes next.
    fn arm(self: &Arc<Self>, state: &mut State) {
        state.timer.take().into_iter().for_each(Timer::cancel);
        let at = match state.loss {
            _ if state.finished => None,
            None => earliest(state.renew_at, self.deadline(state)),

            Some(Loss::Expired | Loss::MaxHold) => self.deadline(state).map(|t| t + self.grace()),
            Some(_) => Some(self.now()),
        };
        state.timer = at.map(|at| Timer::set(&self.store, at, self.clone()));
    }

    fn log_loss(&self, loss: Loss) {
        let error = loss.error(self.key());
        logging::emit(move || tracing::warn!(key = error.key(), %error, "the lease was lost"));
    }

    fn lose(self: &Arc<Self>, loss: Loss) {
        let mut state = self.state.lock();
        if state.loss.is_some() || state.finished {
            return;
        }
        state.loss = Some(loss);
        self.arm(&mut state);
        let body = state.body.take();
        drop(state);
        body.into_iter().for_each(Waker::wake);
        self.stir();
        self.log_loss(loss);
    }

    /// Begins the release, unless that has happened.
    fn finish(self: &Arc<Self>) -> Option<Release> {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.finished, true) {
            return None;
        }
        let loss = self.loss_in(&state);
        let untold = loss.is_some() && state.loss.is_none();
        state.loss = loss.or(Some(Loss::Released));
        // A key that was taken from us is not ours to keep, nor to put back after a restart.
        let keep_until = (state.keep_until).filter(|_| !matches!(loss, Some(Loss::Taken)));
        self.arm(&mut state);
        // A body is over before its release, unless it was told of a loss.
        let (_body, listeners) = (state.body.take(), state.listeners.take());
        drop(state);
        if let Some(loss) = loss.filter(|_| untold) {
            self.log_loss(loss);
        }
        listeners.inspect(|all| all.notify_waiters());

        // Where processes only spin, one that retakes the key at once would starve the others.
        let pause = (!self.store.capabilities.is_fair).then(|| {
            let now = self.now();
            let holders = self.mode.capacity().try_into().unwrap_or(u32::MAX);
            now + ((now - self.received) / 8).min(Duration::from_millis(100)) / holders
        });
        self.line.vacate(self.mode, pause);
        Some(Release::new(Job {
            owner: self.clone(),
            keep_until,
            expiry: keep_until.map_or(self.ttl, |until| self.ttl.max(until - self.received)),
            asking: None,
            expects_to_hold: loss.is_none(),
            is_tried: false,
        }))
    }

    /// Gives the grant to the next task here, while that is fair to other processes.
    fn pass(self: &Arc<Self>) -> bool {
        // Held across the passing, so that an eviction falls wholly before it or wholly after.
        let state = self.state.lock();
        let suits = |heir: &LockOptions| {
            heir.allows_local_handoff()
                && heir.ttl.min(self.handle.max_ttl()) == self.ttl
                && self.now() - self.received < self.store.local_handoff
                && self.loss_in(&state).is_none()
        };
        if !state.is_passable || state.keep_until.is_some() {
            return false;
        }
        let Some(heir) = self.line.pass(suits, || Hold::of(self.clone())) else {
            return false;
        };
        drop(state);
        heir.into_iter().for_each(Waker::wake);
        true
    }
}

impl State {
    /// Whether `max_hold` ends the lease before its expiry can, so that renewal has no use.
    fn lasts_to_its_end(&self) -> bool {
        self.end
            .is_some_and(|end| self.expiry.is_none_or(|expiry| expiry.at >= end))
    }
}

impl Sleeper for Grant {
    fn wake(self: Arc<Self>) {
        let now = self.now();
        let mut state = self.state.lock();
        match (state.loss, self.loss_in(&state)) {
            (Some(_), _) => {
                // The holder has not let go by itself; others must not wait for it.
                drop(state);
                drop(self.finish());
            }
            (None, Some(loss)) => {
                drop(state);
                self.lose(loss);
            }
            (None, None) => {
                self.renew_if_due(&mut state, now);
                self.arm(&mut state);
            }
        }
    }
}

impl release::Owner for Grant {
    fn store(&self) -> &Store {
        &self.store
    }

    fn key(&self) -> &Arc<str> {
        &self.line.key
    }

    fn handle(&self) -> &Arc<dyn LockHandle> {
        &self.handle
    }

    fn tried(&self) {
        self.line.released();
    }
}

impl LossListener for Grant {
    fn on_lost(self: Arc<Self>) {
        self.lose(Loss::Taken);
    }
}

/// Makes a request for each of a lease's grants, a limited number at a time, and fails at the
/// first error.
pub(crate) fn on_each<'a, F: Future<Output = Result<()>> + Send + 'a>(
    grants: impl Iterator<Item = &'a Arc<Grant>>,
    request: impl Fn(&'a Arc<Grant>) -> F,
) -> BoxFuture<'a, Result<()>> {
    let requests = stream::iter(Vec::from_iter(grants.map(request)));
    Box::pin(requests.buffer_unordered(256).try_collect())
}

fn earliest(a: Option<CompactInstant>, b: Option<CompactInstant>) -> Option<CompactInstant> {
    a.into_iter().chain(b).min()
}

/// The duty to release a grant. There is one for each grant, however many tasks it passes through.
pub(crate) struct Hold {
    pub(crate) grant: Arc<Grant>,
    /// Whether the duty has been done or passed on.
    done: bool,
}

impl Hold {
    fn of(grant: Arc<Grant>) -> Self {
        Self { grant, done: false }
    }

    pub(crate) fn new(
        store: Arc<Store>,
        line: Line<Hold, Contest>,
        handle: Arc<dyn LockHandle>,
        options: &LockOptions,
        validity: Validity,
    ) -> Self {
        let received = store.capabilities.clock.now();
        let (since, expiry) = match validity {
            Validity::Until { sent, lease } => (sent.into(), Some(Expiry::new(sent.into(), lease))),
            Validity::Unlimited => (received, None),
        };
        let ttl = options.ttl.min(handle.max_ttl());
        let grant = Arc::new(Grant {
            store,
            line,
            handle,
            mode: options.mode,
            ttl,
            received,
            since,
            state: Mutex::new(State {
                expiry,
                end: None,
                keep_until: None,
                renew_at: None,
                timer: None,
                loss: None,
                finished: false,
                is_passable: options.allows_local_handoff(),
                body: None,
                listeners: None,
            }),
        });
        let mut state = grant.state.lock();
        state.renew_at = grant.next_renewal(since);
        grant.arm(&mut state);
        drop(state);
        grant.handle.on_loss(Arc::downgrade(&grant) as _);
        Self::of(grant)
    }

    pub(crate) async fn release(mut self) -> Result<()> {
        self.done = true;
        let grant = &self.grant;
        if grant.pass() {
            return Ok(());
        }
        let mut release = grant.finish();
        let loss = match (&mut release, grant.loss()) {
            (Some(release), Some(Loss::Released)) => match release.run().await {
                Ok(true) => return Ok(()),
                Ok(false) => Loss::Taken,
                Err(error) => return Err(error.for_key(grant.key())),
            },
            // The store keeps the key for `grace` more, and the call should return with it free.
            (Some(release), Some(Loss::MaxHold)) => {
                let _ = Box::pin(tokio::time::timeout(grant.grace(), release.run())).await;
                Loss::MaxHold
            }
            // A known loss is told at once, even while the server is silent.
            (_, loss) => loss.unwrap_or(Loss::Released),
        };
        Err(loss.error(grant.key()))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if !self.done && !self.grant.pass() {
            drop(self.grant.finish());
        }
    }
}
