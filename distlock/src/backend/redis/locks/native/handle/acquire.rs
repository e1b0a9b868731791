//! The acquires of a native handle: which request each is, and what its reply means for the handle.
//!
//! The parent module gives the algorithm and its invariants.

use std::sync::Arc;
use std::time::{Duration, Instant};

use redis::{Value, from_redis_value_ref};

use super::{NativeHandle, State};
use crate::backend::redis::connection::{Access, Connection, Payload, PubSubMode};
use crate::backend::redis::deployment::{Response, unexpected_reply};
use crate::backend::redis::locks::POLL_INTERVAL;
use crate::backend::redis::protocol::{
    Op, OpKind, QueueEntry, millis, parse_holder, with_slot_suffix,
};
use crate::backend::{AcquireResult, BackendFuture, LockHandle, Validity};
use crate::types::error::{Error, Result};
use crate::types::options::Mode;

/// The longest hand-off lease. A waiter must confirm a hand-off within this time, so it is also how
/// long a frozen waiter keeps the others out.
const HANDOFF_TTL: Duration = Duration::from_secs(1);

/// How many entries make up the front of a queue. `lock.lua` has this number and [`POLL_INTERVAL`] too.
const FRONT: u32 = 64;

/// What the caller does next if an acquire is refused.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IfBusy {
    GiveUp,
    /// The caller gives this handle up, and may wait for the key later.
    Yield,
    /// The acquire is a fast path. It joins no queue, and the caller sends another that does.
    TryAgain,
    Wait,
}

impl IfBusy {
    pub(crate) fn new(will_wait: bool) -> Self {
        if will_wait { Self::Wait } else { Self::GiveUp }
    }
}

/// The reply to one acquire.
pub(crate) struct AcquireReply {
    pub(crate) result: AcquireResult,
    /// Under Redlock, a permit that is free on this server, if only the requested one was taken.
    pub(crate) free_permit_index: Option<u32>,
}

impl NativeHandle {
    pub(super) async fn acquire(&self, enqueue: bool) -> Result<AcquireResult> {
        let (kind, if_busy) = match self.fast_path(enqueue) {
            Some(kind) => (kind, IfBusy::TryAgain),
            None => (OpKind::Acquire, IfBusy::new(enqueue)),
        };
        let mut reply = self.send_acquire(kind, if_busy).await?;
        if if_busy == IfBusy::TryAgain && matches!(reply.result, AcquireResult::Busy { .. }) {
            reply = self.send_acquire(OpKind::Acquire, IfBusy::Wait).await?;
        }
        self.wait_for_replicas(reply.result).await
    }

    pub(super) async fn acquire_early(&self) -> Result<AcquireResult> {
        let reply = self.send_acquire(OpKind::Acquire, IfBusy::Yield).await?;
        self.wait_for_replicas(reply.result).await
    }

    /// A cheaper request to try before joining the queue, so that a free key costs no script call
    /// or, on a cluster, no subscription.
    ///
    /// It is used only for a handle's first request. A caller that will not wait skips it, because
    /// its single try must name the holder, and the reply to `SET` does not.
    fn fast_path(&self, enqueue: bool) -> Option<OpKind> {
        let owner = self.owner();
        if !enqueue || owner.was_written() {
            return None;
        }
        let hint = &self.deployment.contention_hint;
        match owner.mode {
            Mode::Exclusive if !hint.was_contended(&owner.key) => Some(OpKind::SetNx),
            _ => self.is_cluster().then_some(OpKind::Acquire),
        }
    }

    /// Tries to acquire as one server of a Redlock. A caller that will wait may leave an intent,
    /// which keeps further holders of another mode out, so that it is not starved.
    pub(crate) fn vote(self: Arc<Self>, if_busy: IfBusy) -> BackendFuture<'static, AcquireReply> {
        Box::pin(async move {
            let mut reply = self.send_acquire(OpKind::Vote, if_busy).await?;
            reply.result = self.wait_for_replicas(reply.result).await?;
            Ok(reply)
        })
    }

    /// Sends one acquire, and updates the handle's state from its reply.
    async fn send_acquire(&self, kind: OpKind, if_busy: IfBusy) -> Result<AcquireReply> {
        let had_state = self.in_flight.begin_acquire();
        let sent = Instant::now();
        let payload =
            |connection: &Arc<Connection>| self.acquire_payload(connection, kind, if_busy);
        let router = &self.deployment.router;
        let response = router.send(self.route(Access::Grant), payload).await;

        let mut state = self.state.lock();
        state.acquire_connection = 0;
        // After an error, the server is known to have nothing only if nothing was ever written.
        let on_error = |_: &Error| {
            self.in_flight
                .set_may_have_state(self.owner().was_written())
        };
        let Response {
            value,
            connection,
            was_repeated,
        } = response.inspect_err(on_error)?;

        let hint = &self.deployment.contention_hint;
        let (holder, ms_left, third_field) = match (&value, value.as_sequence()) {
            // `SET` grants with OK. The script grants with 1, 2 or 3, as `acquire` there explains.
            (Value::Okay | Value::Int(1..=3), _) => {
                state.no_waiters = !matches!(value, Value::Int(2 | 3));
                state.has_waiters = value == Value::Int(3);
                if kind != OpKind::SetNx && state.no_waiters {
                    hint.record(&self.owner().key, false);
                }
                self.stop_waiting(&mut state);
                self.in_flight.last_seen.record(&connection);
                return Ok(AcquireReply {
                    result: self.granted(sent),
                    free_permit_index: None,
                });
            }
            // `SET` found the key taken.
            (Value::Nil, _) => (None, -1, None),
            // The script's fast path has added our entry, and returns the lock's value.
            (Value::BulkString(holder), _) => (parse_holder(holder), -1, None),
            (_, Some([Value::BulkString(holder), Value::Int(ms_left), rest @ ..])) => {
                let number = rest.first().and_then(|it| from_redis_value_ref(it).ok());
                (parse_holder(holder), *ms_left, number)
            }
            _ => return Err(unexpected_reply(&value)),
        };

        // This acquire was refused, but an earlier copy of it may have been granted.
        let is_queued = state.entry.is_some();
        (self.in_flight).set_may_have_state(had_state || is_queued || was_repeated);
        if is_queued {
            hint.record(&self.owner().key, true);
        }
        // Only a distlock holder hands the key off. Behind any other, the caller must poll.
        let will_be_notified = is_queued && holder.is_some() && connection.channel().is_some();
        let (free_permit_index, entries_ahead) = match kind {
            OpKind::Vote => (third_field, 0),
            _ => (None, third_field.unwrap_or(0)),
        };
        let retry = will_be_notified.then(|| poll_interval(entries_ahead, ms_left));
        if let Some(retry) = retry.filter(|&retry| retry > POLL_INTERVAL)
            && let Some(channel) = (state.entry.as_ref()).and_then(|it| it.shard_channel.as_ref())
        {
            connection.subscribe(channel, retry);
        }
        Ok(AcquireReply {
            result: AcquireResult::Busy { holder, retry },
            free_permit_index,
        })
    }

    /// Builds one try of an acquire for `connection`, which counts it as in flight.
    pub(super) fn acquire_payload(
        &self,
        connection: &Connection,
        mut kind: OpKind,
        if_busy: IfBusy,
    ) -> Payload {
        let mut state = self.state.lock();
        if self.in_flight.is_released() {
            return self.harmless_payload();
        }
        let is_only_acquire = self.in_flight.count() == 0;
        state.acquire_connection = if is_only_acquire { connection.id() } else { 0 };
        // Nobody can queue behind a proxy without pub/sub. A vote needs no queue to keep readers and
        // writers from starving each other. It cannot serve permits, whose tokens have no index here.
        let is_permit = matches!(self.owner().mode, Mode::Permits(_));
        if connection.may_be_proxy() && !is_permit && connection.channel().is_none() {
            kind = OpKind::Vote;
        }
        let entry = if kind == OpKind::Vote {
            // A vote uses no queue. The text in place of the entry says what the caller does next.
            let text = match if_busy {
                IfBusy::GiveUp => None,
                IfBusy::Yield => Some("yields"),
                IfBusy::TryAgain | IfBusy::Wait => Some("waits"),
            };
            text.map(|text| {
                Arc::new(QueueEntry {
                    member: text.into(),
                    shard_channel: None,
                })
            })
        } else {
            if if_busy == IfBusy::Wait && state.entry.is_none() {
                state.entry = self.new_entry(connection);
                kind = OpKind::Enqueue;
            }
            // This comes before the request, since a hand-off can follow the request at once.
            if state.entry.is_some() {
                self.deployment.notifications.register(self.owner().serial);
            }
            state.entry.clone()
        };
        Payload::Op(Op::new(kind, self.owner(), self.initial_expiry_ms).with_entry(entry))
    }

    /// Builds the queue entry `<mode> <hand-off lease> <P or S> <token> <channel>`. It returns
    /// `None` if the connection receives no notifications, and the handle then polls without
    /// queueing.
    fn new_entry(&self, connection: &Connection) -> Option<Arc<QueueEntry>> {
        let owner = self.owner();
        let own_channel = connection.channel()?;
        let is_sharded = connection.pubsub_mode() == Some(PubSubMode::Sharded);
        let shard_channel =
            is_sharded.then(|| Arc::from(with_slot_suffix(own_channel.to_vec(), owner.slot())));
        let handoff_ms = millis(HANDOFF_TTL.min(self.ttl()));
        let member = [
            owner.mode_name().as_bytes(),
            itoa::Buffer::new().format(handoff_ms).as_bytes(),
            if is_sharded { b"S" } else { b"P" },
            &owner.keyspace.token(owner.serial),
            shard_channel.as_deref().unwrap_or(own_channel),
        ]
        .join(&b' ');
        Some(Arc::new(QueueEntry {
            member,
            shard_channel,
        }))
    }

    /// Is called after a grant, for which the script has removed the queue entry. A vote leaves it, but an
    /// entry that nobody listens for is dropped when its turn comes.
    fn stop_waiting(&self, state: &mut State) {
        if state.entry.is_some() {
            (self.deployment.notifications).unregister(self.owner().serial);
        }
        // An acquire that may still be in flight could add the entry again, or may have added a second
        // copy. The release must then remove it, or it would be granted the lock.
        if self.in_flight.count() == 0 {
            state.entry = None;
        }
    }

    fn granted(&self, sent: Instant) -> AcquireResult {
        let lease = self.ttl();
        AcquireResult::Granted(Validity::Until { sent, lease })
    }

    /// With `replicas=N`, holds a grant back until the replicas have it.
    async fn wait_for_replicas(&self, result: AcquireResult) -> Result<AcquireResult> {
        if !self.deployment.is_replicated || !matches!(result, AcquireResult::Granted(_)) {
            return Ok(result);
        }
        // A renewal is followed by `WAIT`. Replicas apply writes in order, so one that has the
        // renewal also has the grant.
        let sent = Instant::now();
        let expiry = Duration::from_millis(self.initial_expiry_ms);
        match self.renew(expiry).await? {
            true => Ok(self.granted(sent)),
            false => Err(Error::unavailable(
                "the grant was lost before a replica had it",
            )),
        }
    }
}

/// How long a waiter with this many entries ahead of it relies on a notification. `ms_left` is the time
/// until the holder expires, or negative if that is not known.
///
/// A poll searches the queue, so waiters that all polled equally often would load the server with the
/// square of their number. Only those at the front need to notice a dead holder quickly, and the script
/// wakes a waiter that has moved there.
fn poll_interval(entries_ahead: u32, ms_left: i64) -> Duration {
    match u64::try_from(ms_left) {
        Ok(ms) if entries_ahead < FRONT => POLL_INTERVAL.min(Duration::from_millis(ms + 1)),
        _ => POLL_INTERVAL * (1 + entries_ahead / FRONT),
    }
}
