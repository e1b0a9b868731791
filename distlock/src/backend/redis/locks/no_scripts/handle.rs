//! One owner's handle on one lock, without Lua.
//!
//! `SET NX PX` acquires. A renewal, a fence and a release must first check that the key is ours, so
//! each is a transaction of two round trips:
//!
//! 1. `WATCH` the lock and read its value. If that does not begin with our owner token, stop.
//! 2. Send one write between `MULTI` and `EXEC`. The server aborts it if the lock has changed since
//!    the `WATCH`, and the router then starts again at step 1.
//!
//! # Invariants
//!
//! - A watch belongs to the whole connection. So transactions use the blocking connection, and hold
//!   its `transaction_lock` through both steps.
//! - A renewal never shortens the key's life.

use std::sync::Arc;
use std::time::{Duration, Instant};

use redis::{Cmd, Value, cmd, from_redis_value_ref};

use super::{parse_read, read_command};
use crate::backend::redis::connection::{
    Access, Connection, Payload, SendError, SendFlags, SendResult, first_server_error,
};
use crate::backend::redis::deployment::{
    ConnectionRole, Deployment, Response, Route, submit_commands,
};
use crate::backend::redis::locks::in_flight::InFlightAcquires;
use crate::backend::redis::locks::{fencing_number, renewal_stall_timeout};
use crate::backend::redis::protocol::{AuxKey, LockOwner, aux_key, millis, parse_holder, slot};
use crate::backend::{AcquireResult, BackendFuture, LockHandle, Validity};
use crate::runtime::clock::wall_clock;
use crate::types::error::Result;
use crate::types::options::LockOptions;

/// A fencing counter expires this long after the time that its number encodes, as in `lock.lua`.
const FENCE_TTL: Duration = Duration::from_secs(60);

/// Chooses the write of a transaction, once the lock is known to be ours.
///
/// It is given the lock's value and the replies to the transaction's extra reads. It returns the
/// command, and the number to report if that succeeds. With `None`, the lock counts as not ours.
type BuildWrite<'a> = &'a (dyn Fn(&[u8], &[Value]) -> Option<(Cmd, i64)> + Sync);

pub(super) struct NoScriptsHandle {
    deployment: Arc<Deployment>,
    /// The name of the lock's key.
    lock: Vec<u8>,
    token: Vec<u8>,
    options: LockOptions,
    in_flight: InFlightAcquires,
}

impl NoScriptsHandle {
    pub(super) fn new(
        deployment: Arc<Deployment>,
        owner: Arc<LockOwner>,
        options: &LockOptions,
    ) -> Self {
        Self {
            deployment,
            lock: owner.keyspace.lock(&owner.key),
            token: owner.keyspace.token(owner.serial),
            options: *options,
            in_flight: InFlightAcquires::new(owner),
        }
    }

    /// Whether the lock's `value` is `<our token>@…`. One that is kept for `min_hold` is not.
    fn is_ours(&self, value: &[u8]) -> bool {
        value
            .strip_prefix(&self.token[..])
            .is_some_and(|rest| rest.starts_with(b"@"))
    }

    fn set_nx_command(&self, expiry: Duration) -> Cmd {
        let granted_at = format!("@{}", wall_clock().as_millis());
        let mut set = cmd("SET");
        (set.arg(&self.lock)).arg([&self.token, granted_at.as_bytes()].concat());
        set.arg(&["NX", "PX"]).arg(millis(expiry));
        set
    }

    async fn acquire(&self) -> Result<AcquireResult> {
        let had_state = self.in_flight.begin_acquire();
        let sent = Instant::now();
        let expiry = self.options.initial_expiry();
        let commands = |_: &_| vec![self.set_nx_command(expiry), read_command(&self.lock)];
        let route = Route::new(slot(&self.lock), Access::Grant);
        let router = &self.deployment.router;
        let response = self.in_flight.send_acquire(router, route, commands).await?;

        let replies = response.value.as_sequence().unwrap_or_default();
        let value = parse_read(replies.get(1));
        let was_set = replies.first() == Some(&Value::Okay);
        if was_set || self.is_ours(value) {
            self.in_flight.last_seen.record(&response.connection);
        }
        // If an earlier acquire of ours set the key, it may expire before a lease that is counted
        // from `sent`. So it must be renewed before it counts as granted.
        if was_set || (self.is_ours(value) && self.renew(expiry).await?) {
            let lease = self.options.ttl;
            return Ok(AcquireResult::Granted(Validity::Until { sent, lease }));
        }
        self.in_flight.set_may_have_state(had_state);
        Ok(AcquireResult::Busy {
            holder: parse_holder(value),
            retry: None,
        })
    }

    async fn send_release(self: Arc<Self>, keep: Duration) -> Result<bool> {
        let build_write = |value: &[u8], _: &_| {
            let (token, granted_at) = value.split_at_checked(self.token.len())?;
            let write = match keep.is_zero() {
                true => cmd("DEL").arg(&self.lock).clone(),
                // The token gets a `~`, so that a renewal that is still in flight no longer
                // matches.
                false => cmd("SET")
                    .arg(&self.lock)
                    .arg([token, b"~", granted_at].concat())
                    .arg("PX")
                    .arg(millis(keep))
                    .clone(),
            };
            Some((write, 1))
        };
        let response = self.write_if_ours(None, &[], &build_write).await?;
        Ok(response.value != Value::Int(0) || self.in_flight.explains_missing_key(&response))
    }

    /// Like `write_if_ours`. If a restart has lost the key, this restores it for `expiry`, or for
    /// `ttl` if that is longer, and tries again.
    async fn send_as_holder(
        &self,
        expiry: Duration,
        stall_timeout: Option<Duration>,
        reads: &[Cmd],
        build_write: BuildWrite<'_>,
    ) -> Result<Value> {
        let request = || self.write_if_ours(stall_timeout, reads, build_write);
        let acquire = |_: &_| vec![self.set_nx_command(expiry.max(self.options.ttl))];
        let router = &self.deployment.router;
        let response = self.in_flight.send_as_holder(router, request, acquire);
        Ok(response.await?.value)
    }

    /// Runs a transaction, with retries. The response is the number from `build_write`, or zero if
    /// the lock is not ours.
    async fn write_if_ours(
        &self,
        stall_timeout: Option<Duration>,
        reads: &[Cmd],
        build_write: BuildWrite<'_>,
    ) -> Result<Response> {
        let route = Route {
            role: ConnectionRole::Blocking,
            stall_timeout,
            ..Route::new(slot(&self.lock), Access::Write)
        };
        let send_once =
            |connection, flags| self.try_transaction(connection, flags, reads, build_write);
        self.deployment
            .router
            .send_with_retry(route, send_once)
            .await
    }

    /// Runs both steps of a transaction once. Replies that contain a server error are returned as
    /// they are, for the router to handle.
    async fn try_transaction(
        &self,
        connection: Arc<Connection>,
        flags: SendFlags,
        reads: &[Cmd],
        build_write: BuildWrite<'_>,
    ) -> SendResult {
        let _guard = connection.transaction_lock.lock().await;
        // An earlier transaction that stopped after its first step has left its keys watched.
        let watch = [
            cmd("UNWATCH"),
            cmd("WATCH").arg(&self.lock).clone(),
            read_command(&self.lock),
        ];
        let replies = submit_commands(&connection, flags, [&watch, reads].concat()).await?;
        if first_server_error(&replies).is_some() {
            return Ok(replies);
        }
        let replies = replies.as_sequence().unwrap_or_default();
        let value = parse_read(replies.get(2));
        let write = self
            .is_ours(value)
            .then(|| build_write(value, replies.get(3..)?))
            .flatten();
        let Some((write, number)) = write else {
            return Ok(Value::Int(0));
        };

        // One `ASKING` covers a whole transaction.
        let asking = flags.asking.then(|| cmd("ASKING"));
        let commands = asking.into_iter().chain([cmd("MULTI"), write, cmd("EXEC")]);
        let replies = connection
            .submit(Payload::Commands(commands.collect()), flags)
            .await?;
        match replies.as_sequence().and_then(<[_]>::last) {
            _ if first_server_error(&replies).is_some() => Ok(replies),
            Some(Value::Array(results)) => Ok(Value::Int(match results[..] {
                // The command found no key. On Kvrocks an expiry does not abort a transaction.
                [Value::Int(..=0)] => 0,
                _ => number,
            })),
            // The transaction was aborted because a watched key changed, perhaps by our own
            // renewal.
            _ => Err(SendError::Retry),
        }
    }
}

impl LockHandle for NoScriptsHandle {
    fn try_acquire(self: Arc<Self>, _enqueue: bool) -> BackendFuture<'static, AcquireResult> {
        Box::pin(async move { self.acquire().await })
    }

    fn renew(&self, expiry: Duration) -> BackendFuture<'_, bool> {
        Box::pin(async move {
            let reads = [cmd("PTTL").arg(&self.lock).clone()];
            let build_write = |_: &_, replies: &[Value]| {
                let ms_left: i64 = from_redis_value_ref(replies.first()?).ok()?;
                // If the key already lasts long enough, the transaction only reads its expiry
                // again, which confirms that it is still ours.
                let command = match u64::try_from(ms_left).is_ok_and(|ms| ms > millis(expiry)) {
                    true => reads[0].clone(),
                    false => cmd("PEXPIRE").arg(&self.lock).arg(millis(expiry)).clone(),
                };
                Some((command, 1))
            };
            let stall_timeout = Some(renewal_stall_timeout(self.options.ttl));
            let reply = self.send_as_holder(expiry, stall_timeout, &reads, &build_write);
            Ok(reply.await? != Value::Int(0))
        })
    }

    fn fence(&self) -> BackendFuture<'_, Option<u64>> {
        Box::pin(async move {
            let counter = aux_key(&self.lock, AuxKey::Fence);
            let reads = [
                cmd("WATCH").arg(&counter).clone(),
                read_command(&counter),
                cmd("TIME"),
            ];
            // The number is never below the server's time in microseconds, so it keeps rising if
            // the counter expires or is lost.
            let build_write = |_: &_, replies: &[Value]| {
                let last = str::from_utf8(parse_read(replies.get(1)))
                    .ok()
                    .and_then(|n| n.parse().ok());
                let (seconds, micros): (u32, u32) = from_redis_value_ref(replies.get(2)?).ok()?;
                let now = i64::from(seconds) * 1_000_000 + i64::from(micros);
                let number = now.max(last.unwrap_or(0_i64).saturating_add(1));
                let expiry = FENCE_TTL + Duration::from_micros(number.abs_diff(now));
                let mut set = cmd("SET");
                set.arg(&counter).arg(number).arg("PX").arg(millis(expiry));
                Some((set, number))
            };
            let reply = self.send_as_holder(self.options.ttl, None, &reads, &build_write);
            Ok(fencing_number(&reply.await?))
        })
    }

    fn release(self: Arc<Self>, keep: Duration) -> BackendFuture<'static, bool> {
        Box::pin(async move {
            if !self.needs_release() {
                return Ok(false);
            }
            self.in_flight
                .release(&self.deployment, &self, keep, Self::send_release)
                .await
        })
    }

    fn needs_release(&self) -> bool {
        self.in_flight.needs_release()
    }
}
