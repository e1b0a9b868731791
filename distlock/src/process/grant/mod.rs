//! A key that the store has granted to this process, and how long that can be relied on.
//!
//! # Algorithm
//!
//! A grant has a *deadline*, until which its holder may run. Each successful renewal moves the
//! deadline later (`renewal`). One timer fires for whichever comes next: a renewal, the deadline,
//! or the release of a lease that was lost. [`Phase`] lists the states, and `owned` ends a grant.
//!
//! # Invariants
//!
//! - The deadline comes before the store lets the key expire. It counts from when the request was
//!   sent, which is before the store started the lease, and a margin for clock drift is subtracted.
//! - A lease that anyone has seen as lost stays lost. The deadline is checked and moved under one
//!   mutex, with the clock read inside it, so a late reply to a renewal cannot revive the lease.
//! - A check compares the deadline with the clock, and does not rely on the timer. So a process that
//!   was paused sees the loss at once, even before the background thread has run.
//! - The release begins exactly once, and only after the lease has stopped counting as held.
//!
//! # Locking
//!
//! The grant's mutex is taken before the wait queue's and the timer's, never after them. Tasks are
//! woken, and events are logged, after it has been released.

mod kept_turn;
mod min_holds;
mod owned;
mod renewal;

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::Notify;
use tokio::sync::futures::OwnedNotified;

use self::min_holds::MinHolds;
pub(crate) use self::owned::OwnedGrant;
use super::{KeyQueue, LockerState};
use crate::backend::{BackendFuture, LockHandle, LossListener, Validity};
use crate::runtime::clock::{CompactInstant, earliest};
use crate::runtime::logging;
use crate::runtime::sync::Mutex;
use crate::runtime::timer::{Timer, TimerCallback};
use crate::types::error::{Error, ErrorKind, Result};
use crate::types::options::{LockOptions, Mode, drift_margin};

/// Every field except `state` is constant.
pub(crate) struct Grant {
    pub(crate) locker: Arc<LockerState>,
    queue: Arc<KeyQueue>,
    handle: Arc<dyn LockHandle>,
    mode: Mode,
    requested_ttl: Duration,
    /// The requested `ttl`, or less if the store allows no more.
    ttl: Duration,
    /// When the acquire that was granted was sent.
    pub(crate) requested_at: CompactInstant,
    /// When its reply was read.
    received_at: CompactInstant,
    state: Mutex<State>,
}

/// The grant's mutex protects all of this.
struct State {
    phase: Phase,
    /// `None` in a store where a lock does not expire.
    expiry: Option<Expiry>,
    max_hold_until: Option<CompactInstant>,
    min_holds: MinHolds,
    /// When the next renewal is due, if one is needed.
    renew_at: Option<CompactInstant>,
    timer: Option<Timer>,
    /// Whether the options of the first holder, and of the calls that re-entered, allow a local
    /// hand-off.
    allows_handoff: bool,
    /// How often the grant has been kept for a caller that was expected back.
    times_kept: u8,
    /// The task that runs a body under this grant alone, which is the usual case. It is woken at a
    /// loss. Waiting on `listeners` instead would be as fast, but a held lock would take about
    /// 570 bytes more.
    body_waker: Option<Waker>,
    /// Everyone else who waits for a loss. It is allocated for the first of them.
    listeners: Option<Arc<Notify>>,
    /// Tells the owner that the release has been tried, in case the timer began it. It is set along
    /// with `Phase::Released(Loss::MaxHold)`, the only loss after which the owner waits for that.
    on_release_tried: Option<Arc<Notify>>,
}

/// A grant goes through these in order, and may skip `Lost`.
#[derive(Clone, Copy)]
enum Phase {
    /// The lease is valid until its deadline. Use [`Grant::loss`], which also checks that.
    Held,
    /// The lease has ended and the holder has been woken. The release has not begun.
    Lost(Loss),
    /// The release has begun.
    Released(Loss),
}

/// Why a lease no longer holds.
#[derive(Clone, Copy)]
pub(crate) enum Loss {
    /// The deadline passed before a renewal succeeded.
    Expired,
    MaxHold,
    /// The store said that the key is not ours.
    NotOurs,
    /// The holder released it.
    Released,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Expiry {
    /// Until when the holder may rely on the key.
    safe_until: CompactInstant,
    /// The earliest time at which the store may let it expire, if both clocks run at one rate.
    at: CompactInstant,
}

impl Expiry {
    fn new(sent: CompactInstant, lease: Duration) -> Self {
        Self {
            safe_until: sent + lease.saturating_sub(drift_margin(lease)),
            at: sent + lease,
        }
    }
}

impl Loss {
    pub(crate) fn error(self, key: &Arc<str>) -> Error {
        let message = match self {
            Self::Expired => "lost, because it could not be renewed within its ttl",
            Self::MaxHold => "lost, because max_hold has passed",
            Self::NotOurs => "lost, because the store no longer has it as ours",
            Self::Released => "no longer held, because it was released",
        };
        Error::new(ErrorKind::Lost, message).for_key(key)
    }
}

impl State {
    /// Until when the holder may run. It is `None` if nothing limits that.
    fn deadline(&self) -> Option<CompactInstant> {
        earliest(self.expiry.map(|it| it.safe_until), self.max_hold_until)
    }

    /// Whether the key outlasts `max_hold` in the store without another renewal.
    fn covers_max_hold(&self) -> bool {
        (self.max_hold_until).is_some_and(|end| self.expiry.is_none_or(|expiry| expiry.at >= end))
    }
}

impl Grant {
    /// Starts the lease and its timer.
    fn start(
        locker: Arc<LockerState>,
        queue: Arc<KeyQueue>,
        handle: Arc<dyn LockHandle>,
        options: &LockOptions,
        validity: Validity,
    ) -> Arc<Self> {
        locker.drain.grants.add();
        let received_at = locker.now();
        let (requested_at, expiry) = match validity {
            Validity::Until { sent, lease } => (sent.into(), Some(Expiry::new(sent.into(), lease))),
            Validity::Unlimited => (received_at, None),
        };
        let grant = Arc::new(Self {
            requested_ttl: options.ttl,
            ttl: options.ttl.min(handle.max_ttl()),
            locker,
            queue,
            handle,
            mode: options.mode,
            requested_at,
            received_at,
            state: Mutex::new(State {
                phase: Phase::Held,
                expiry,
                max_hold_until: None,
                min_holds: MinHolds::default(),
                renew_at: None,
                timer: None,
                allows_handoff: options.allows_local_handoff(),
                times_kept: 0,
                body_waker: None,
                listeners: None,
                on_release_tried: None,
            }),
        });
        let mut state = grant.state.lock();
        state.renew_at = grant.next_renewal(requested_at);
        grant.reset_timer(&mut state);
        drop(state);
        grant.handle.on_loss(Arc::downgrade(&grant) as _);
        grant
    }

    /// Whether other processes were queued for the key when the store granted it.
    pub(super) fn has_waiters(&self) -> bool {
        self.handle.has_waiters()
    }

    pub(crate) fn key(&self) -> &Arc<str> {
        &self.queue.key
    }

    fn now(&self) -> CompactInstant {
        self.locker.now()
    }

    /// How long the holder has to stop after its deadline, before the key is released for it.
    fn stop_grace(&self) -> Duration {
        match self.locker.capabilities.is_serverless {
            true => drift_margin(Duration::ZERO),
            false => drift_margin(self.ttl),
        }
    }

    /// Why the lease no longer holds, or `None` if it does.
    pub(crate) fn loss(&self) -> Option<Loss> {
        self.loss_in(&self.state.lock())
    }

    /// [`loss`](Self::loss), for a caller that holds the mutex.
    fn loss_in(&self, state: &State) -> Option<Loss> {
        if let Phase::Lost(loss) | Phase::Released(loss) = state.phase {
            return Some(loss);
        }
        state
            .deadline()
            .filter(|&deadline| self.now() >= deadline)?;
        Some(match state.covers_max_hold() {
            true => Loss::MaxHold,
            false => Loss::Expired,
        })
    }

    /// The time until the deadline, or `None` if the lease has no deadline.
    pub(crate) fn time_left(&self) -> Option<Duration> {
        let deadline = self.state.lock().deadline();
        deadline.map(|deadline| deadline - self.now())
    }

    /// Is ready once the lease has been marked as lost. Only one waker is kept, so this is only for
    /// the body of the call that owns the grant.
    pub(crate) fn poll_loss(&self, waker: &Waker) -> Poll<()> {
        let mut state = self.state.lock();
        if !matches!(state.phase, Phase::Held) {
            return Poll::Ready(());
        }
        if !(state.body_waker.as_ref()).is_some_and(|known| known.will_wake(waker)) {
            let previous = state.body_waker.replace(waker.clone());
            drop((state, previous));
        }
        Poll::Pending
    }

    /// Resolves at the first loss, release or [`notify_listeners`](Self::notify_listeners) after
    /// this call, even if that comes before the first poll.
    pub(crate) fn notified(&self) -> OwnedNotified {
        let mut state = self.state.lock();
        let listeners = state.listeners.get_or_insert_default();
        listeners.clone().notified_owned()
    }

    /// Wakes everyone who awaits [`notified`](Self::notified), to check their lease again.
    pub(crate) fn notify_listeners(&self) {
        let listeners = self.state.lock().listeners.take();
        listeners.inspect(|all| all.notify_waiters());
    }

    /// Ends the lease at `until` at the latest.
    pub(crate) fn start_max_hold(self: &Arc<Self>, until: CompactInstant) {
        let mut state = self.state.lock();
        state.max_hold_until = Some(until);
        self.reset_timer(&mut state);
    }

    /// Makes the release keep the key until `until`. The key's expiry in the store must cover that
    /// already, in case the process dies.
    pub(crate) fn start_min_hold(&self, until: CompactInstant) {
        let now = self.now();
        let mut state = self.state.lock();
        state.allows_handoff = false;
        state.min_holds.add(until, now);
    }

    /// Undoes one [`start_min_hold`](Self::start_min_hold) with this time.
    pub(crate) fn cancel_min_hold(&self, until: CompactInstant) {
        self.state.lock().min_holds.cancel(until);
    }

    /// Makes the key's expiry in the store cover a `min_hold` that is about to start.
    pub(crate) async fn store_min_hold(self: &Arc<Self>, min_hold: Duration) -> Result<()> {
        self.require_ours(self.handle.set_min_hold(min_hold)).await
    }

    /// Checks with the store that the key is still ours, by renewing it.
    pub(crate) async fn verify(self: &Arc<Self>) -> Result<()> {
        let (_, expiry) = self.renewal_durations(&self.state.lock(), self.now());
        self.require_ours(self.handle.renew(expiry)).await
    }

    /// The next fencing number.
    pub(crate) async fn fence(self: &Arc<Self>) -> Result<u64> {
        let reply = self.locker.with_timeout(self.handle.fence()).await;
        self.lose_if_not_ours(reply)
    }

    async fn require_ours(self: &Arc<Self>, is_ours: BackendFuture<'_, bool>) -> Result<()> {
        let reply = self.locker.with_timeout(is_ours).await;
        self.lose_if_not_ours(reply.map(|is_ours| is_ours.then_some(())))
    }

    /// A reply of `None` says that the key is not ours, so it ends the lease and becomes an error.
    fn lose_if_not_ours<T>(self: &Arc<Self>, reply: Result<Option<T>>) -> Result<T> {
        let reply = reply.map_err(|error| error.for_key(self.key()))?;
        reply.ok_or_else(|| {
            self.mark_lost(Loss::NotOurs);
            Loss::NotOurs.error(self.key())
        })
    }

    /// Sets the timer for whatever comes next.
    fn reset_timer(self: &Arc<Self>, state: &mut State) {
        state.timer.take().into_iter().for_each(Timer::cancel);
        let at = match state.phase {
            Phase::Held => earliest(state.renew_at, state.deadline()),
            // The store still has the key as ours, so the holder gets time to stop.
            Phase::Lost(Loss::Expired | Loss::MaxHold) => {
                state.deadline().map(|at| at + self.stop_grace())
            }
            Phase::Lost(_) => Some(self.now()),
            Phase::Released(_) => None,
        };
        state.timer = at.map(|at| self.locker.set_timer(at, self.clone()));
    }

    /// Ends the lease and wakes its holder. It does nothing if the lease was ended before.
    fn mark_lost(self: &Arc<Self>, loss: Loss) {
        let mut state = self.state.lock();
        if !matches!(state.phase, Phase::Held) {
            return;
        }
        state.phase = Phase::Lost(loss);
        self.reset_timer(&mut state);
        let body_waker = state.body_waker.take();
        drop(state);
        body_waker.into_iter().for_each(Waker::wake);
        self.notify_listeners();
        self.log_loss(loss);
    }

    fn log_loss(&self, loss: Loss) {
        let error = loss.error(self.key());
        logging::emit(move || tracing::warn!(key = error.key(), %error, "the lease was lost"));
    }
}

impl TimerCallback for Grant {
    fn fire(self: Arc<Self>) {
        let now = self.now();
        let mut state = self.state.lock();
        match (state.phase, self.loss_in(&state)) {
            (Phase::Held, None) => {
                self.renew_if_due(&mut state, now);
                self.reset_timer(&mut state);
            }
            (Phase::Held, Some(loss)) => {
                drop(state);
                self.mark_lost(loss);
            }
            (Phase::Lost(_) | Phase::Released(_), _) => {
                // The holder of a lost lease may never release it, and others must not wait for it.
                drop(state);
                drop(self.begin_release());
            }
        }
    }
}

impl LossListener for Grant {
    fn on_lost(self: Arc<Self>) {
        self.mark_lost(Loss::NotOurs);
    }
}

/// Sends `request` for each of the grants, a limited number at a time, and fails at the first error.
pub(crate) fn request_for_each<'a, F: Future<Output = Result<()>> + Send + 'a>(
    grants: impl Iterator<Item = &'a Arc<Grant>>,
    request: impl Fn(&'a Arc<Grant>) -> F,
) -> BoxFuture<'a, Result<()>> {
    let requests = stream::iter(Vec::from_iter(grants.map(request)));
    Box::pin(requests.buffer_unordered(256).try_collect())
}
