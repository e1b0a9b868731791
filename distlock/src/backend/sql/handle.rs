//! One attempt at a session lock.
//!
//! Each ask tries the lock on the common session. A refused waiter also blocks on a session of its
//! own; the tries go on beside that, since a blocked session cannot show that its link has died.
//! A lease counts from the sending of a statement that its session answered, since the server's
//! idle timeout starts afresh after each.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, join, join_all};
use parking_lot::Mutex;

use super::dialect::{Dialect, Lock};
use super::pool::Pool;
use super::session::Session;
use super::session::claim::{Claim, LONGEST_LEASE, Standing};
use super::session::request::Booking;
use crate::backend::{AcquireResult, BackendFuture, LockHandle, LossListener, Validity};
use crate::runtime::thread;
use crate::types::error::{Error, Result};

/// How often a blocked waiter tries as well.
const RECHECK: Duration = Duration::from_millis(500);

pub(crate) struct SessionTicket<D> {
    pool: Arc<Pool<D>>,
    lock: Lock,
    ttl: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The last try, or the claim that has won.
    seat: Option<Seat>,
    blocked: Option<Seat>,
    /// Whether the lock was ours. Set by the release, after which no ask may go out.
    released: Option<Shared<BoxFuture<'static, bool>>>,
}

struct Seat {
    session: Arc<Session>,
    claim: Arc<Claim>,
    booking: Booking,
}

impl Seat {
    fn is(&self, standing: Standing) -> bool {
        self.claim.standing() == standing
    }
}

impl<D: Dialect> SessionTicket<D> {
    pub(crate) fn new(pool: Arc<Pool<D>>, lock: Lock, ttl: Duration) -> Self {
        Self {
            pool,
            lock,
            ttl: ttl.min(LONGEST_LEASE),
            state: Mutex::default(),
        }
    }

    /// Gives a claim up, awaited or not. The answer is whether it was held until now.
    fn vacate(&self, seat: Seat) -> BoxFuture<'static, bool> {
        let Seat {
            session,
            claim,
            booking,
        } = seat;
        let standing = claim.end();
        let blocker = session
            .identity()
            .filter(|_| claim.blocks && standing == Standing::Asking);
        let (Some(blocker), Ok(runtime)) = (blocker, thread::runtime()) else {
            let freed = session.free(claim, booking);
            return freed
                .map(move |freed| freed.is_ok() && standing == Standing::Held)
                .boxed();
        };
        // A cancel could come too early or too late; ending the session settles any race with the
        // grant. That may take effect at any time, so the session is never lent again.
        let (pool, doomed) = (self.pool.clone(), session.condition.book());
        let freed = session.free(claim, booking);
        let ending = runtime.spawn(async move {
            let _ = join(pool.on_common(|common| common.end(blocker)), freed).await;
            pool.discard(&session);
            drop(doomed);
        });
        ending.map(|_| false).boxed()
    }

    /// The session and the claim that have the lock, if any do. A blocked claim is not needed then.
    fn winner(&self) -> Option<(Arc<Session>, Arc<Claim>)> {
        let mut state = self.state.lock();
        let State { seat, blocked, .. } = &mut *state;
        let has_won = |seat: &Option<Seat>| seat.as_ref().is_some_and(|it| it.is(Standing::Held));
        if !has_won(seat) && has_won(blocked) {
            std::mem::swap(seat, blocked);
        }
        let seat = seat.as_ref().filter(|seat| seat.is(Standing::Held))?;
        self.dismiss(blocked.take());
        Some((seat.session.clone(), seat.claim.clone()))
    }

    /// Makes a request of the session that has the lock. `None` if the lock is not ours after it.
    async fn as_holder<T>(
        &self,
        request: impl FnOnce(&Session) -> BackendFuture<'static, T>,
    ) -> Result<Option<T>> {
        let Some((session, claim)) = self.winner() else {
            return Ok(None);
        };
        claim.touch();
        let answer = request(&session).await;
        match claim.standing() {
            Standing::Held => answer.map(Some),
            _ => Ok(None),
        }
    }

    async fn try_on(&self, session: Arc<Session>) -> Result<Arc<Claim>> {
        let claim = Claim::new(self.lock, self.ttl, false);
        let answer = {
            let mut state = self.state.lock();
            if state.released.is_some() {
                return Err(Error::unavailable("the attempt was given up"));
            }
            self.dismiss(state.seat.replace(Seat {
                session: session.clone(),
                claim: claim.clone(),
                booking: session.condition.book(),
            }));
            session.take(claim.clone())
        };
        answer.await.map(|()| claim)
    }

    fn dismiss(&self, seat: Option<Seat>) {
        // A claim that was refused, or whose session has ended, has nothing on the server.
        let seat = seat.filter(|seat| !seat.is(Standing::Over));
        drop(seat.map(|seat| self.vacate(seat)));
    }

    /// Whether a session of its own now waits for the lock.
    fn block(&self) -> bool {
        let mut state = self.state.lock();
        let needs_one = state
            .blocked
            .as_ref()
            .is_none_or(|it| it.is(Standing::Over));
        if needs_one && state.released.is_none() {
            self.dismiss(state.blocked.take());
            state.blocked = self.pool.lend().map(|(session, booking)| {
                let claim = Claim::new(self.lock, self.ttl, true);
                drop(session.take(claim.clone()));
                Seat {
                    session,
                    claim,
                    booking,
                }
            });
        }
        state.blocked.is_some()
    }

    async fn acquire(&self, join: bool) -> Result<AcquireResult> {
        let granted = |sent| {
            let lease = self.ttl;
            Ok(AcquireResult::Granted(Validity::Until { sent, lease }))
        };
        // Nobody knows when a wait was granted, so its lease starts with a ping.
        let sent = Instant::now();
        match self.pool.in_time(self.as_holder(Session::ping)).await {
            Ok(Some(())) => return granted(sent),
            Ok(None) => {}
            Err(error) => {
                self.dismiss(self.state.lock().seat.take());
                return Err(error);
            }
        }

        let sent = Instant::now();
        let tried = self.pool.on_common(|session| self.try_on(session)).await;
        if tried
            .as_ref()
            .is_ok_and(|it| it.standing() == Standing::Held)
        {
            self.dismiss(self.state.lock().blocked.take());
            return granted(sent);
        }
        self.dismiss(self.state.lock().seat.take());
        tried?;
        Ok(AcquireResult::Busy {
            holder: None,
            retry: (join && self.block()).then_some(RECHECK),
        })
    }
}

impl<D: Dialect> LockHandle for SessionTicket<D> {
    fn try_acquire(self: Arc<Self>, join: bool) -> BackendFuture<'static, AcquireResult> {
        Box::pin(async move { self.acquire(join).await })
    }

    fn poll_notification(&self, cx: &mut Context<'_>) -> Poll<()> {
        match &self.state.lock().blocked {
            Some(seat) => seat.claim.poll_granted(cx),
            None => Poll::Pending,
        }
    }

    fn max_ttl(&self) -> Duration {
        LONGEST_LEASE
    }

    fn on_loss(&self, lease: Weak<dyn LossListener>) {
        let claim = (self.state.lock().seat.as_ref()).map(|seat| seat.claim.clone());
        claim
            .into_iter()
            .for_each(|claim| claim.on_loss(lease.clone()));
    }

    fn renew(&self, _expiry: Duration) -> BackendFuture<'_, bool> {
        Box::pin(async move { Ok(self.as_holder(Session::ping).await?.is_some()) })
    }

    fn fence(&self) -> BackendFuture<'_, Option<u64>> {
        Box::pin(self.as_holder(|session| session.clock(self.lock.name)))
    }

    fn release(self: Arc<Self>, _keep: Duration) -> BackendFuture<'static, bool> {
        let mut state = self.state.lock();
        let seats = [state.seat.take(), state.blocked.take()];
        let released = state.released.get_or_insert_with(|| {
            let all = join_all(seats.into_iter().flatten().map(|seat| self.vacate(seat)));
            all.map(|held| held.contains(&true)).boxed().shared()
        });
        Box::pin(released.clone().map(Ok))
    }

    fn needs_release(&self) -> bool {
        let state = self.state.lock();
        state.seat.is_some() || state.blocked.is_some() || state.released.is_some()
    }
}
