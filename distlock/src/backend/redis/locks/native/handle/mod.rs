//! One owner's handle on one lock in the native format.
//!
//! # Acquiring
//!
//! An exclusive lock that is probably free is acquired with `SET NX PX`. Otherwise, or if that
//! fails, the handle calls `lock.lua`. The script grants the lock, or adds the handle's entry to
//! the lock's wait queue. The entry names the owner token and the channel of the connection.
//!
//! Without pub/sub the handle polls, and joins no queue. Behind a proxy it then sends the script's `vote`.
//!
//! # Hand-off
//!
//! 1. The holder's release takes the first entry from the queue. It writes that waiter's token into
//!    the key for the short hand-off lease, and publishes the token on the waiter's channel.
//! 2. The notification wakes the waiter, which calls `try_acquire` again. If the notification is
//!    lost, the waiter's next poll does the same.
//! 3. The script finds that the key is already the waiter's, and extends it to the full `ttl`. Only
//!    this reply is a grant.
//!
//! # A waiter that gives up during a hand-off
//!
//! A waiter that times out or is dropped cannot know whether step 1 has happened, and it need not
//! know. If another task of the process waits for the same lock, the layer above may let that task
//! go on with this handle. Otherwise it calls `release`, since `needs_release` is true for a handle
//! that has queued. That sends the script's `release` with the queue entry, which is atomic and
//! covers every case:
//!
//! | The state on the server | What the release does |
//! | --- | --- |
//! | The entry is still in the queue. | It removes the entry, so no hand-off can follow. |
//! | This waiter has the key, confirmed or not. | It hands the key off again, or deletes it. |
//! | The hand-off lease has expired. | It leaves the key alone, since the token is another's. |
//!
//! The waiter's last acquire may still be in flight. On the same connection it runs before the
//! release. On another it may run later, so the release is repeated, as `in_flight.rs` explains. If
//! no release arrives at all, as when the process freezes, an unconfirmed hand-off expires within a
//! second, and the other waiters' polls find the key free. The body of the waiter that gave up never
//! starts.
//!
//! # Invariants
//!
//! - A grant comes only from the reply to an acquire, and never from a notification. Its lease is
//!   counted from before that acquire was sent, or with `replicas=N`, from before the renewal that
//!   confirms it.
//! - `State::entry` is kept for as long as the server may have the entry, so a release can remove
//!   it.
//! - No acquire is created once the release has begun. An acquire checks `released` and is counted
//!   while `state` is locked, and the release sets `released` under the same lock. So the release
//!   sees every acquire that it did not prevent.

mod acquire;

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::TryFutureExt;
use parking_lot::Mutex;
use redis::Value;

pub(crate) use self::acquire::{AcquireReply, IfBusy};
use crate::backend::redis::connection::{Access, Connection, ConnectionId, Payload};
use crate::backend::redis::deployment::{Deployment, Route, unexpected_reply};
use crate::backend::redis::locks::in_flight::InFlightAcquires;
use crate::backend::redis::locks::renewal_stall_timeout;
use crate::backend::redis::protocol::{LockOwner, Op, OpKind, QueueEntry, millis};
use crate::backend::{AcquireResult, BackendFuture, LockHandle};
use crate::types::error::Result;
use crate::types::options::{LockOptions, Mode};

pub(crate) struct NativeHandle {
    deployment: Arc<Deployment>,
    /// Durations are kept in milliseconds, which makes each held lock smaller.
    ttl_ms: u64,
    /// The expiry that an acquire gives the key.
    initial_expiry_ms: u64,
    in_flight: InFlightAcquires,
    /// This is never held across an await.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Whether the lock was granted with nobody in the queue, so that `release.lua` may suffice.
    no_waiters: bool,
    /// Whether the lock was granted with others in the queue. Both are false if that is not known.
    has_waiters: bool,
    /// A connection that is known to carry the only acquire that can be in flight, or else zero.
    ///
    /// It stays set if that acquire's future is dropped, even after its reply has come. So it must
    /// be zero if any other acquire is counted, or a release would mistake that one for this one.
    acquire_connection: ConnectionId,
    /// The handle's queue entry, for as long as the server may have it.
    entry: Option<Arc<QueueEntry>>,
}

impl NativeHandle {
    pub(crate) fn new(
        deployment: Arc<Deployment>,
        owner: Arc<LockOwner>,
        options: &LockOptions,
    ) -> Self {
        Self {
            deployment,
            ttl_ms: millis(options.ttl),
            initial_expiry_ms: millis(options.initial_expiry()),
            in_flight: InFlightAcquires::new(owner),
            state: Mutex::default(),
        }
    }

    fn owner(&self) -> &Arc<LockOwner> {
        self.in_flight.owner()
    }

    fn ttl(&self) -> Duration {
        Duration::from_millis(self.ttl_ms)
    }

    fn is_cluster(&self) -> bool {
        self.deployment.router.topology.is_cluster()
    }

    fn route(&self, access: Access) -> Route {
        // Only a cluster needs the slot, and computing it allocates.
        let slot = if self.is_cluster() {
            self.owner().slot()
        } else {
            0
        };
        Route::new(slot, access)
    }

    /// A request that changes nothing. It replaces an acquire once the release has begun, because
    /// the router must be given something to send.
    fn harmless_payload(&self) -> Payload {
        Payload::Op(Op::new(OpKind::Status, self.owner(), 0))
    }
}

/// Releasing, both for a holder and for a waiter that gives up.
impl NativeHandle {
    async fn send_release(&self, keep: Duration) -> Result<bool> {
        if self.deployment.must_renew_before_release(keep) {
            self.renew(keep).await?;
        }
        let is_uncontended = {
            let state = self.state.lock();
            self.in_flight.mark_released();
            state.no_waiters && state.entry.is_none() && self.in_flight.count() == 0
        };
        if !self.in_flight.needs_release() {
            return Ok(false);
        }
        // `release.lua` can only delete an exclusive lock. A waiter that gives up never uses it.
        let mut kind = if is_uncontended && self.owner().mode == Mode::Exclusive && keep.is_zero() {
            OpKind::FastRelease
        } else {
            OpKind::Release
        };
        loop {
            let payload =
                |connection: &Arc<Connection>| self.release_payload(connection, kind, keep);
            let router = &self.deployment.router;
            let response = router.send(self.route(Access::Write), payload).await?;
            match parse_number(&response.value)? {
                // A waiter has queued since the grant, so `lock.lua` must hand the lock off.
                2 if kind == OpKind::FastRelease => kind = OpKind::Release,
                0 => return Ok(self.in_flight.explains_missing_key(&response)),
                _ => return Ok(true),
            }
        }
    }

    /// Builds one try of the release for `connection`, and starts the late-acquire cleanup if that
    /// try could overtake an acquire.
    fn release_payload(&self, connection: &Connection, kind: OpKind, keep: Duration) -> Payload {
        let state = self.state.lock();
        // An acquire that was submitted to this same connection runs before the release, unless a proxy
        // passes the two on through different ones.
        let keeps_order = !connection.may_be_proxy();
        let known_ahead = u32::from(keeps_order && state.acquire_connection == connection.id());
        self.in_flight
            .start_cleanup_if_needed(known_ahead, keep, || {
                let (deployment, owner) = (self.deployment.clone(), self.owner().clone());
                let (route, entry) = (self.route(Access::Write), state.entry.clone());
                move |keep| {
                    let (deployment, owner, entry) =
                        (deployment.clone(), owner.clone(), entry.clone());
                    async move {
                        let op = || Op::new(OpKind::Release, &owner, millis(keep));
                        let payload = |_: &_| Payload::Op(op().with_entry(entry.clone()));
                        deployment.router.send(route, payload).await
                    }
                }
            });
        Payload::Op(Op::new(kind, self.owner(), millis(keep)).with_entry(state.entry.clone()))
    }
}

/// Renewing and fencing, which only a holder does.
impl NativeHandle {
    async fn send_renewal(&self, expiry: Duration) -> Result<bool> {
        let steps: &[OpKind] = match self.owner().mode {
            Mode::Exclusive => &[OpKind::FastRenew],
            // While their slot moves, the lock and its set of holders may be on two nodes, so each
            // is renewed by itself. The set goes first, because another holder's request can reset
            // the lock's expiry to the latest one in the set.
            _ if self.is_cluster() => &[OpKind::RenewHolder, OpKind::RenewMarker],
            _ => &[OpKind::Renew],
        };
        let stall_timeout = Some(renewal_stall_timeout(self.ttl()));
        for &kind in steps {
            if self
                .send_as_holder(kind, millis(expiry), expiry, stall_timeout)
                .await?
                == 0
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The next fencing number, which is at least `minimum`, or `None` if the key is not ours.
    pub(crate) async fn fence_at_least(&self, minimum: u64) -> Result<Option<u64>> {
        let number = self
            .send_as_holder(OpKind::Fence, minimum, self.ttl(), None)
            .await?;
        Ok((number > 0).then_some(number))
    }

    /// Runs an operation that replies with a number, which is zero if the key is not ours. If a
    /// restart has lost the key, this restores it for `expiry` and tries again.
    async fn send_as_holder(
        &self,
        kind: OpKind,
        argument: u64,
        expiry: Duration,
        stall_timeout: Option<Duration>,
    ) -> Result<u64> {
        let route = Route {
            role: self.deployment.durable_role(),
            stall_timeout,
            ..self.route(Access::Write)
        };
        let payload = |_: &Arc<Connection>| Payload::Op(Op::new(kind, self.owner(), argument));
        let request = || self.deployment.router.send(route, payload);
        let restore = || self.reacquire(Access::Restore, expiry).map_ok(drop);
        let last_seen = &self.in_flight.last_seen;
        let response = last_seen.send_or_restore(request, restore).await?;
        // The marker of readers or permits names no holder, so its renewal does not show that this
        // server has our token.
        if kind != OpKind::RenewMarker {
            last_seen.record_if_ours(&response);
        }
        parse_number(&response.value)
    }

    /// Acquires the key again for a lease that is still valid, and returns whether it was granted.
    /// The key lasts for at least `ttl`, because the holder may already be counting on that long.
    async fn reacquire(&self, access: Access, expiry: Duration) -> Result<bool> {
        let kind = match self.deployment.is_redlock_member {
            true => OpKind::Vote,
            false => OpKind::Acquire,
        };
        let payload = |_: &Arc<Connection>| {
            // The lock keeps a release from starting between this check and the count in `Op::new`.
            let mut state = self.state.lock();
            if self.in_flight.is_released() {
                return self.harmless_payload();
            }
            state.acquire_connection = 0;
            self.in_flight.begin_acquire();
            Payload::Op(Op::new(kind, self.owner(), millis(expiry).max(self.ttl_ms)))
        };
        let response = self
            .deployment
            .router
            .send(self.route(access), payload)
            .await?;
        Ok(matches!(response.value, Value::Int(1..=3)))
    }

    /// Acquires a held Redlock on one server that has lost the key, or never granted it.
    pub(crate) async fn vote_again(&self, expiry: Duration) -> Result<bool> {
        // The renewal waits for the replicas, if the URL asks for that.
        Ok(self.reacquire(Access::Grant, expiry).await? && self.renew(expiry).await?)
    }
}

fn parse_number(value: &Value) -> Result<u64> {
    match *value {
        Value::Int(number @ 0..) => Ok(number.unsigned_abs()),
        _ => Err(unexpected_reply(value)),
    }
}

impl LockHandle for NativeHandle {
    fn try_acquire(self: Arc<Self>, enqueue: bool) -> BackendFuture<'static, AcquireResult> {
        Box::pin(async move { self.acquire(enqueue).await })
    }

    fn try_acquire_early(self: Arc<Self>) -> BackendFuture<'static, AcquireResult> {
        Box::pin(async move { self.acquire_early().await })
    }

    fn poll_notification(&self, cx: &mut Context<'_>) -> Poll<()> {
        let notifications = &self.deployment.notifications;
        notifications.poll(self.owner().serial, cx.waker())
    }

    fn can_enqueue(&self) -> bool {
        self.deployment.notifications.are_available()
    }

    fn has_waiters(&self) -> bool {
        self.state.lock().has_waiters
    }

    fn renew(&self, expiry: Duration) -> BackendFuture<'_, bool> {
        Box::pin(self.send_renewal(expiry))
    }

    fn fence(&self) -> BackendFuture<'_, Option<u64>> {
        Box::pin(self.fence_at_least(0))
    }

    fn release(self: Arc<Self>, keep: Duration) -> BackendFuture<'static, bool> {
        Box::pin(async move { self.send_release(keep).await })
    }

    fn needs_release(&self) -> bool {
        self.in_flight.needs_release()
    }
}

impl Drop for NativeHandle {
    fn drop(&mut self) {
        if self.state.get_mut().entry.is_some() {
            (self.deployment.notifications).unregister(self.owner().serial);
        }
    }
}

#[cfg(test)]
mod tests;
