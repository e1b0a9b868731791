//! One owner's handle on one lock in Redisson's format.
//!
//! The first try does not subscribe, so a free lock costs one request. If the lock is taken and the
//! caller will wait, the handle subscribes to the unlock channel and tries again. From then on,
//! each message on that channel and each poll leads to another try.
//!
//! # Invariants
//!
//! - A waiter registers and subscribes before each try, on the connection that carries the try. So
//!   it is notified of a release that comes right after its try was refused. Without RESP3 the subscription
//!   can come after the try, and its confirmation then causes another one.
//! - A notification grants nothing. Only the script's reply to an acquire does.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use redis::Value;

use super::script::{KeyStatus, ScriptCaller, parse_status, script_reply};
use crate::backend::redis::connection::{Access, ChannelWaiters, Connection, PubSubMode};
use crate::backend::redis::deployment::{Route, unexpected_reply};
use crate::backend::redis::locks::in_flight::InFlightAcquires;
use crate::backend::redis::locks::{POLL_INTERVAL, fencing_number, renewal_stall_timeout};
use crate::backend::redis::protocol::LockOwner;
use crate::backend::{AcquireResult, BackendFuture, LockHandle, Validity};
use crate::types::error::Result;
use crate::types::options::LockOptions;

pub(super) struct RedissonHandle {
    script: ScriptCaller,
    options: LockOptions,
    in_flight: InFlightAcquires,
}

impl RedissonHandle {
    pub(super) fn new(script: ScriptCaller, owner: Arc<LockOwner>, options: &LockOptions) -> Self {
        Self {
            script,
            options: *options,
            in_flight: InFlightAcquires::new(owner),
        }
    }

    fn serial(&self) -> u64 {
        self.in_flight.owner().serial
    }

    fn waiters(&self) -> &ChannelWaiters {
        &self.script.deployment.notifications.channel_waiters
    }

    /// Sends one acquire. With `subscribe`, it first subscribes to the unlock channel.
    async fn send_acquire(&self, subscribe: bool) -> Result<AcquireResult> {
        let script = &self.script;
        let had_state = self.in_flight.begin_acquire();
        let commands = |connection: &Connection| {
            if subscribe {
                self.waiters().register(&script.channel, self.serial());
                connection.subscribe(&script.channel, Duration::ZERO);
            }
            script.commands(connection, "acquire", self.options.initial_expiry())
        };
        let sent = Instant::now();
        let (router, route) = (&script.deployment.router, script.route(Access::Grant));
        let response = self.in_flight.send_acquire(router, route, commands).await?;

        let value = script_reply(response.value);
        if value == Value::Int(1) {
            self.waiters().unregister(&script.channel, self.serial());
            self.in_flight.last_seen.record(&response.connection);
            let lease = self.options.ttl;
            return Ok(AcquireResult::Granted(Validity::Until { sent, lease }));
        }
        let KeyStatus { status, .. } =
            parse_status("", &value)?.ok_or_else(|| unexpected_reply(&value))?;
        self.in_flight.set_may_have_state(had_state);
        let will_be_notified = response.connection.pubsub_mode() != Some(PubSubMode::Disabled);
        let until_expiry = status.time_left.unwrap_or(POLL_INTERVAL) + Duration::from_millis(1);
        Ok(AcquireResult::Busy {
            holder: status.holder,
            retry: will_be_notified.then(|| until_expiry.min(POLL_INTERVAL)),
        })
    }

    async fn send_release(self: Arc<Self>, keep: Duration) -> Result<bool> {
        let route = self.script.route(Access::Write);
        let response = self.script.send("release", keep, route).await?;
        Ok(response.value == Value::Int(1) || self.in_flight.explains_missing_key(&response))
    }

    /// Renews or fences. If a restart has lost the key, this restores it for `expiry`, or for `ttl`
    /// if that is longer, and tries again.
    async fn send_as_holder(
        &self,
        verb: &str,
        expiry: Duration,
        stall_timeout: Option<Duration>,
    ) -> Result<Value> {
        let script = &self.script;
        let route = Route {
            stall_timeout,
            ..script.route(Access::Write)
        };
        let request = || script.send(verb, expiry, route);
        let restore_for = expiry.max(self.options.ttl);
        let acquire = |connection: &_| script.commands(connection, "acquire", restore_for);
        let router = &script.deployment.router;
        let response = self.in_flight.send_as_holder(router, request, acquire);
        Ok(response.await?.value)
    }
}

impl LockHandle for RedissonHandle {
    fn try_acquire(self: Arc<Self>, enqueue: bool) -> BackendFuture<'static, AcquireResult> {
        Box::pin(async move {
            if !self
                .waiters()
                .is_registered(&self.script.channel, self.serial())
            {
                let result = self.send_acquire(false).await?;
                if !enqueue || matches!(result, AcquireResult::Granted(_)) {
                    return Ok(result);
                }
            }
            self.send_acquire(true).await
        })
    }

    fn poll_notification(&self, cx: &mut Context<'_>) -> Poll<()> {
        (self.waiters()).poll(&self.script.channel, self.serial(), cx.waker())
    }

    fn renew(&self, expiry: Duration) -> BackendFuture<'_, bool> {
        Box::pin(async move {
            let stall_timeout = Some(renewal_stall_timeout(self.options.ttl));
            let reply = self.send_as_holder("renew", expiry, stall_timeout).await?;
            Ok(reply == Value::Int(1))
        })
    }

    fn fence(&self) -> BackendFuture<'_, Option<u64>> {
        Box::pin(async move {
            let reply = self.send_as_holder("fence", self.options.ttl, None).await?;
            Ok(fencing_number(&reply))
        })
    }

    fn release(self: Arc<Self>, keep: Duration) -> BackendFuture<'static, bool> {
        Box::pin(async move {
            self.in_flight
                .release(&self.script.deployment, &self, keep, Self::send_release)
                .await
        })
    }

    fn needs_release(&self) -> bool {
        self.in_flight.needs_release()
    }
}

impl Drop for RedissonHandle {
    fn drop(&mut self) {
        self.waiters()
            .unregister(&self.script.channel, self.serial());
    }
}
