//! Acquires, renews and releases one key on a SQL server.
//!
//! # Algorithm
//!
//! A [`Claim`] is one request for the lock on one session. A handle has at most two.
//!
//! 1. Each `try_acquire` makes a claim on a multiplexed session, which is granted or refused at
//!    once.
//! 2. If it is refused and the caller wants to wait, a second claim blocks on a dedicated session.
//!    The tries go on beside it, because a blocked session cannot show that its connection has
//!    died.
//! 3. When the server grants the blocking claim, the waiter is notified. Its next `try_acquire`
//!    finds the claim held, pings that session and reports the grant.
//!
//! A renewal is a ping on the session that holds the lock.
//!
//! # Invariants
//!
//! - A lease counts from the time at which we sent a statement that the holding session then
//!   replied to. The server restarts its idle timeout after each statement, and that timeout is at
//!   least `ttl`, so the session does not time out during the lease.
//! - A claim is stored in the handle and sent to its session under one hold of the handle's mutex,
//!   and none is made after the release. So the release sees every claim, and its request reaches
//!   each session after the acquire, even if that acquire is still in flight.
//! - The handle's mutex is taken before those of the pool and of a claim, and is never held across
//!   an await.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{Shared, join, join_all};
use parking_lot::Mutex;

use super::dialect::{Dialect, ServerLock};
use super::pool::Pool;
use super::session::{Claim, ClaimKind, ClaimState, InUseGuard, Session};
use crate::backend::{AcquireResult, BackendFuture, LockHandle, LossListener, Validity};
use crate::runtime::thread;
use crate::types::error::{Error, Result};

/// The longest lease. Both servers accept an idle timeout of this length.
const MAX_TTL: Duration = Duration::from_secs(24 * 60 * 60);

/// How often a waiter that blocks on a dedicated session also tries on a multiplexed one.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct SqlHandle<D> {
    pool: Arc<Pool<D>>,
    lock: ServerLock,
    /// At most [`MAX_TTL`].
    ttl: Duration,
    state: Mutex<State>,
}

/// The handle's mutex protects every field.
#[derive(Default)]
struct State {
    /// The claim of the latest try. After a grant, it is the claim that holds the lock.
    current: Option<SessionClaim>,
    /// The claim that blocks on a dedicated session.
    waiting: Option<SessionClaim>,
    /// Is set by the first call of `release`, and tells each call whether the lock was ours. No
    /// claim may be made once it is set.
    release: Option<Shared<BackendFuture<'static, bool>>>,
}

/// A claim, and the session on which it was made.
struct SessionClaim {
    session: Arc<Session>,
    claim: Arc<Claim>,
    in_use: InUseGuard,
}

impl SessionClaim {
    fn is_held(&self) -> bool {
        self.claim.state() == ClaimState::Held
    }

    fn has_ended(&self) -> bool {
        self.claim.state() == ClaimState::Ended
    }
}

impl<D: Dialect> SqlHandle<D> {
    pub(super) fn new(pool: Arc<Pool<D>>, lock: ServerLock, ttl: Duration) -> Self {
        Self {
            pool,
            lock,
            ttl: ttl.min(MAX_TTL),
            state: Mutex::default(),
        }
    }

    async fn acquire(&self, enqueue: bool) -> Result<AcquireResult> {
        let granted = |sent| {
            let lease = self.ttl;
            Ok(AcquireResult::Granted(Validity::Until { sent, lease }))
        };

        // An earlier claim may have been granted since the last call. We do not know when the
        // server did that, so the lease starts with a ping.
        let sent = Instant::now();
        let ping = self.request_as_holder(Session::ping);
        match self.pool.with_timeout(ping).await {
            Ok(Some(())) => return granted(sent),
            Ok(None) => {}
            Err(error) => {
                self.abandon(self.state.lock().current.take());
                return Err(error);
            }
        }

        let sent = Instant::now();
        let tried = self.pool.on_multiplexed(|session| self.try_on(session));
        let tried = tried.await;
        if matches!(&tried, Ok(claim) if claim.state() == ClaimState::Held) {
            self.abandon(self.state.lock().waiting.take());
            return granted(sent);
        }
        // A try that timed out may still be granted, so it is released too.
        self.abandon(self.state.lock().current.take());
        tried?;
        Ok(AcquireResult::Busy {
            holder: None,
            retry: (enqueue && self.ensure_waiting()).then_some(RETRY_INTERVAL),
        })
    }

    /// Tries the lock on `session`. The state of the returned claim tells whether it was granted.
    async fn try_on(&self, session: Arc<Session>) -> Result<Arc<Claim>> {
        let claim = Claim::new(self.lock, self.ttl, ClaimKind::Try);
        let reply = {
            let mut state = self.state.lock();
            if state.release.is_some() {
                return Err(Error::unavailable("the attempt was given up"));
            }
            self.abandon(state.current.replace(SessionClaim {
                session: session.clone(),
                claim: claim.clone(),
                in_use: session.mark_in_use(),
            }));
            session.acquire(claim.clone())
        };
        reply.await.map(|()| claim)
    }

    /// Starts a claim that blocks on a dedicated session, unless one is running or no session is
    /// free. It returns whether the handle now has such a claim.
    fn ensure_waiting(&self) -> bool {
        let mut state = self.state.lock();
        let needs_claim = state.waiting.as_ref().is_none_or(SessionClaim::has_ended);
        if needs_claim && state.release.is_none() {
            self.abandon(state.waiting.take());
            state.waiting = self.pool.reserve_dedicated().map(|(session, in_use)| {
                let claim = Claim::new(self.lock, self.ttl, ClaimKind::Wait);
                // The reply is not needed, because the claim itself notifies the waiter.
                drop(session.acquire(claim.clone()));
                SessionClaim {
                    session,
                    claim,
                    in_use,
                }
            });
        }
        state.waiting.is_some()
    }

    /// The claim that holds the lock, if there is one, and its session. That claim becomes
    /// `current`, and the other one is abandoned.
    fn held_claim(&self) -> Option<(Arc<Session>, Arc<Claim>)> {
        let state = &mut *self.state.lock();
        let is_held = |it: &Option<SessionClaim>| it.as_ref().is_some_and(SessionClaim::is_held);
        if !is_held(&state.current) && is_held(&state.waiting) {
            std::mem::swap(&mut state.current, &mut state.waiting);
        }
        let held = state.current.as_ref().filter(|it| it.is_held())?;
        self.abandon(state.waiting.take());
        Some((held.session.clone(), held.claim.clone()))
    }

    /// Sends a request on the session that holds the lock. It returns `None` unless the lock is
    /// ours both before the request and after its reply.
    async fn request_as_holder<T>(
        &self,
        request: impl FnOnce(&Session) -> BackendFuture<'static, T>,
    ) -> Result<Option<T>> {
        let Some((session, claim)) = self.held_claim() else {
            return Ok(None);
        };
        claim.mark_used();
        let reply = request(&session).await;
        match claim.state() {
            ClaimState::Held => reply.map(Some),
            _ => Ok(None),
        }
    }

    /// Releases a claim without waiting for the result.
    fn abandon(&self, claim: Option<SessionClaim>) {
        // A claim that has ended needs no release. It was refused, or its session has ended, or the
        // session's task is already unlocking it.
        if let Some(claim) = claim.filter(|claim| !claim.has_ended()) {
            drop(self.release_claim(claim));
        }
    }

    /// Ends a claim, and removes its lock or its wait from the server. That work goes on even if
    /// the future is dropped. The future returns whether the claim held the lock until now. For a
    /// held claim it can fail as [`Session::release`] does.
    fn release_claim(&self, session_claim: SessionClaim) -> BackendFuture<'static, bool> {
        let SessionClaim {
            session,
            claim,
            in_use,
        } = session_claim;
        let previous = claim.end();
        // A session that has no identity yet has sent nothing, and will skip the ended claim.
        let may_be_blocked = claim.kind == ClaimKind::Wait && previous == ClaimState::Pending;
        let blocked = session.identity().filter(|_| may_be_blocked);
        let (Some(blocked), Ok(runtime)) = (blocked, thread::runtime()) else {
            let released = session.release(claim, in_use);
            return match previous {
                ClaimState::Held => released,
                _ => released.map(|_| Ok(false)).boxed(),
            };
        };

        // A request to cancel the blocked statement could arrive before the statement or after the
        // grant. Terminating the whole session leaves no lock in either case. That may take effect
        // at any later time, so a second guard keeps the session from being reserved again until it
        // has left the pool.
        let (pool, until_discarded) = (self.pool.clone(), session.mark_in_use());
        let released = session.release(claim, in_use);
        let cleanup = runtime.spawn(async move {
            let terminated = pool.on_multiplexed(|other| other.terminate(blocked));
            let _ = join(terminated, released).await;
            pool.discard(&session);
            drop(until_discarded);
        });
        cleanup.map(|_| Ok(false)).boxed()
    }
}

impl<D: Dialect> LockHandle for SqlHandle<D> {
    fn try_acquire(self: Arc<Self>, enqueue: bool) -> BackendFuture<'static, AcquireResult> {
        Box::pin(async move { self.acquire(enqueue).await })
    }

    fn poll_notification(&self, cx: &mut Context<'_>) -> Poll<()> {
        match &self.state.lock().waiting {
            Some(waiting) => waiting.claim.poll_granted(cx),
            None => Poll::Pending,
        }
    }

    fn max_ttl(&self) -> Duration {
        MAX_TTL
    }

    fn on_loss(&self, listener: Weak<dyn LossListener>) {
        // The mutex is unlocked first, because the claim may call the listener at once.
        let claim = (self.state.lock().current.as_ref()).map(|current| current.claim.clone());
        if let Some(claim) = claim {
            claim.on_loss(listener);
        }
    }

    fn renew(&self, _expiry: Duration) -> BackendFuture<'_, bool> {
        Box::pin(async move { Ok(self.request_as_holder(Session::ping).await?.is_some()) })
    }

    /// The fencing number is the server's clock, read by the session that holds the lock.
    fn fence(&self) -> BackendFuture<'_, Option<u64>> {
        Box::pin(self.request_as_holder(|session| session.fence(self.lock.name)))
    }

    fn release(self: Arc<Self>, _keep: Duration) -> BackendFuture<'static, bool> {
        // Ending the held claim calls its loss listener under this mutex. That is harmless only
        // because a grant ignores a loss once its release has begun.
        let mut state = self.state.lock();
        if let Some(release) = state.release.clone() {
            return Box::pin(release);
        }
        let claims = [state.current.take(), state.waiting.take()];
        let claims = claims.into_iter().flatten();
        let releases = join_all(claims.map(|claim| self.release_claim(claim)));
        let release = releases.map(|results| {
            let results: Result<Vec<bool>> = results.into_iter().collect();
            Ok(results?.contains(&true))
        });
        Box::pin(state.release.insert(release.boxed().shared()).clone())
    }

    fn can_retry_release(&self) -> bool {
        let state = self.state.lock();
        state.release.as_ref().and_then(Shared::peek).is_none()
    }

    fn needs_release(&self) -> bool {
        let state = self.state.lock();
        state.current.is_some() || state.waiting.is_some() || state.release.is_some()
    }
}
