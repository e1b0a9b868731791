//! `layout=redisson`: the keys and the unlock channel of Redisson's `RLock`. It has no queue: a
//! release wakes a waiter in every process, and they race.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use redis::{Cmd, Value, cmd};

use super::in_flight::release_again;
use super::native::handle::renewal_patience;
use super::restore::LastSeen;
use crate::backend::redis::admin::{doctor, list};
use crate::backend::redis::connection::Link;
use crate::backend::redis::connection::handshake::Hearing;
use crate::backend::redis::connection::pipeline::Access;
use crate::backend::redis::deployment::Server;
use crate::backend::redis::deployment::commands::{only_once, send_counted, send_restore, submit};
use crate::backend::redis::deployment::router::{Exchange, Route, unexpected};
use crate::backend::redis::protocol::keys::{Helper, Names, helper_key, parse_token, slot};
use crate::backend::redis::protocol::op::millis;
use crate::backend::{AcquireResult, Backend, BackendFuture, Capabilities, LockHandle, Validity};
use crate::types::diagnostic::Diagnostic;
use crate::types::error::Result;
use crate::types::options::LockOptions;
use crate::types::status::Status;

const SCRIPT: &str = include_str!("../protocol/scripts/redisson.lua");
/// Covers lost messages, and keeps the subscription.
const POLL: Duration = Duration::from_millis(500);

pub(crate) struct Redisson {
    pub(crate) server: Arc<Server>,
    pub(crate) names: Arc<Names>,
}

/// One lock, as one owner sees it.
struct Owner {
    server: Arc<Server>,
    lock: Vec<u8>,
    channel: Arc<[u8]>,
    token: Vec<u8>,
}

impl Redisson {
    fn owner(&self, key: &str, serial: u64) -> Owner {
        let lock = self.names.lock(key);
        // Redisson adds a hash tag, unless the name may have one.
        let (open, close) = match lock.contains(&b'{') {
            true => ("redisson_lock__channel:", ""),
            false => ("redisson_lock__channel:{", "}"),
        };
        Owner {
            server: self.server.clone(),
            channel: [open.as_bytes(), &lock, close.as_bytes()].concat().into(),
            token: self.names.token(serial),
            lock,
        }
    }

    /// The status, and whether the key looks like a lock and not like data.
    async fn look(&self, key: &str) -> Result<Option<(Status, bool)>> {
        let owner = self.owner(key, 0);
        let route = owner.route(Access::Read, None);
        parse_status(
            key,
            &owner.run("status", Duration::ZERO, route).await?.value,
        )
    }

    async fn lock_status(&self, key: &str) -> Result<Option<Status>> {
        let seen = self.look(key).await?;
        Ok(seen.and_then(|(status, is_lock)| is_lock.then_some(status)))
    }
}

impl Owner {
    fn route(&self, access: Access, patience: Option<Duration>) -> Route {
        Route {
            patience,
            ..Route::new(slot(&self.lock), access)
        }
    }

    fn call(&self, link: &Link, verb: &str, time: Duration) -> Vec<Cmd> {
        let counter = (verb == "fence").then(|| helper_key(&self.lock, Helper::Fence));
        // A link that is still connecting may turn out to have shards.
        let may_have_shards = self.server.router.topology.is_cluster()
            && link
                .hearing()
                .is_none_or(|hearing| hearing != Hearing::Plain);
        let mut call = cmd("EVAL");
        call.arg(SCRIPT).arg(1 + usize::from(counter.is_some()));
        call.arg(&self.lock).arg(counter).arg(verb).arg(&self.token);
        call.arg(millis(time)).arg(&*self.channel);
        call.arg(if may_have_shards { "S" } else { "" });
        vec![call]
    }

    /// The exchange's value is the script's answer.
    async fn run(&self, verb: &str, time: Duration, route: Route) -> Result<Exchange> {
        let call = |link: &Link| self.call(link, verb, time);
        let exchange = send_counted(&self.server.router, route, call, &AtomicU32::new(0)).await?;
        Ok(Exchange {
            value: only(exchange.value),
            ..exchange
        })
    }
}

fn only(replies: Value) -> Value {
    let replies = replies.into_sequence().unwrap_or_default();
    replies.into_iter().next().unwrap_or_default()
}

fn parse_status(key: &str, value: &Value) -> Result<Option<(Status, bool)>> {
    let (owner, left) = match (value, value.as_sequence()) {
        (Value::Int(0), _) => return Ok(None),
        (_, Some([Value::BulkString(owner), Value::Int(left)])) => (owner, *left),
        _ => return Err(unexpected(value)),
    };
    let status = Status {
        key: key.to_owned(),
        holder: parse_token(owner),
        held_for: None,
        time_left: u64::try_from(left).ok().map(Duration::from_millis),
        waiters: 0,
    };
    // Redisson's owner is `<uuid>:<thread>`.
    let is_redissons = (owner.split(|&byte| byte == b':').next())
        .is_some_and(|client| uuid::Uuid::try_parse_ascii(client).is_ok());
    let is_lock = is_redissons || status.holder.is_some();
    Ok(Some((status, is_lock)))
}

impl Backend for Redisson {
    fn capabilities(&self) -> Capabilities {
        Capabilities::server(false)
    }

    fn ping(&self) -> BackendFuture<'_, ()> {
        Box::pin(self.server.ping())
    }

    fn supports(&self, options: &LockOptions) -> Result<()> {
        options
            .mode
            .require_exclusive("Redis with layout=redisson")?;
        self.server.supports(options)
    }

    fn handle(&self, key: &Arc<str>, options: &LockOptions) -> Arc<dyn LockHandle> {
        let serial = self.names.next_serial();
        Arc::new(HashTicket(Arc::new(Attempt {
            owner: self.owner(key, serial),
            serial,
            options: *options,
            dirty: AtomicBool::new(false),
            unanswered: AtomicU32::new(0),
            haunted: AtomicBool::new(false),
            released: AtomicBool::new(false),
            last_seen: LastSeen::default(),
        })))
    }

    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async move { Ok(self.look(key).await?.map(|(status, _)| status)) })
    }

    fn list<'a>(&'a self, start: &'a str) -> BackendFuture<'a, Vec<Status>> {
        Box::pin(async move {
            let keys = list::keys(&self.server, &self.names, start).await?;
            list::statuses(&keys, |key| Box::pin(self.lock_status(key))).await
        })
    }

    fn force_release<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async move {
            match self.look(key).await? {
                None => return Ok(None),
                Some((_, false)) => return Err(list::not_a_lock()),
                Some((_, true)) => {}
            }
            let owner = &self.owner(key, 0);
            let talk = |link: Arc<Link>, manner| async move {
                let call = owner.call(&link, "force_release", Duration::ZERO);
                only_once(submit(&link, manner, call).await)
            };
            let route = owner.route(Access::Write, None);
            let exchange = self.server.router.converse(route, talk).await?;
            Ok(parse_status(key, &only(exchange.value))?.map(|(status, _)| status))
        })
    }

    fn diagnose(&self) -> BackendFuture<'_, Vec<Diagnostic>> {
        Box::pin(doctor::diagnose(
            &self.server,
            &self.names,
            doctor::REDISSON,
        ))
    }
}

struct HashTicket(Arc<Attempt>);

struct Attempt {
    owner: Owner,
    serial: u64,
    options: LockOptions,
    /// Whether an ask of ours may have taken the key.
    dirty: AtomicBool,
    /// How many may do so yet.
    unanswered: AtomicU32,
    /// Whether the release is being repeated because of those.
    haunted: AtomicBool,
    /// Set by the release, after which the key may not be put back.
    released: AtomicBool,
    last_seen: LastSeen,
}

impl Attempt {
    /// With `listens`, the connection subscribes first, so that no release after a refusal is missed.
    async fn try_once(&self, listens: bool) -> Result<AcquireResult> {
        let Owner {
            server, channel, ..
        } = &self.owner;
        let was_dirty = self.dirty.swap(true, SeqCst);
        let call = |link: &Link| {
            if listens {
                server.mailboxes.bells.reset(channel, self.serial);
                link.listen(channel);
            }
            self.owner
                .call(link, "acquire", self.options.initial_expiry())
        };
        let sent = Instant::now();
        let route = self.owner.route(Access::Grant, None);
        let exchange = send_counted(&server.router, route, call, &self.unanswered).await?;
        let value = only(exchange.value);
        if value == Value::Int(1) {
            server.mailboxes.bells.close(channel, self.serial);
            self.last_seen.note(&exchange.link);
            let lease = self.options.ttl;
            return Ok(AcquireResult::Granted(Validity::Until { sent, lease }));
        }
        let (status, _) = parse_status("", &value)?.ok_or_else(|| unexpected(&value))?;
        self.dirty.store(was_dirty, SeqCst);
        let hears = exchange.link.hearing() != Some(Hearing::Nothing);
        let until_expiry = status.time_left.unwrap_or(POLL) + Duration::from_millis(1);
        Ok(AcquireResult::Busy {
            holder: status.holder,
            retry: hears.then(|| until_expiry.min(POLL)),
        })
    }

    async fn free(&self, keep: Duration) -> Result<bool> {
        let route = self.owner.route(Access::Write, None);
        let exchange = self.owner.run("release", keep, route).await?;
        Ok(exchange.value == Value::Int(1) || self.last_seen.explains_absence(&exchange))
    }

    /// Renews or fences. If a restart has lost the key, it is first put back for `expiry`, or
    /// for `ttl` if that is longer.
    async fn run_as_holder(
        &self,
        verb: &str,
        expiry: Duration,
        patience: Option<Duration>,
    ) -> Result<Value> {
        let (owner, route) = (&self.owner, self.owner.route(Access::Write, patience));
        let acquire = |link: &Link| owner.call(link, "acquire", expiry.max(self.options.ttl));
        let router = &owner.server.router;
        let restore = || {
            send_restore(
                router,
                route.slot,
                acquire,
                &self.unanswered,
                &self.released,
            )
        };
        let request = || owner.run(verb, expiry, route);
        let exchange = self.last_seen.request(request, restore).await?;
        self.last_seen.note_if_ours(&exchange);
        Ok(exchange.value)
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        (self.owner.server.mailboxes.bells).close(&self.owner.channel, self.serial);
    }
}

impl LockHandle for HashTicket {
    fn try_acquire(self: Arc<Self>, join: bool) -> BackendFuture<'static, AcquireResult> {
        Box::pin(async move {
            let Attempt { owner, serial, .. } = &*self.0;
            // A free lock costs no subscription.
            if !owner
                .server
                .mailboxes
                .bells
                .is_open(&owner.channel, *serial)
            {
                let answer = self.0.try_once(false).await?;
                if !join || matches!(answer, AcquireResult::Granted(_)) {
                    return Ok(answer);
                }
            }
            self.0.try_once(true).await
        })
    }

    fn poll_notification(&self, cx: &mut Context<'_>) -> Poll<()> {
        let Attempt { owner, serial, .. } = &*self.0;
        (owner.server.mailboxes.bells).poll(&owner.channel, *serial, cx.waker())
    }

    fn renew(&self, expiry: Duration) -> BackendFuture<'_, bool> {
        let patience = Some(renewal_patience(self.0.options.ttl));
        Box::pin(async move {
            let answer = self.0.run_as_holder("renew", expiry, patience).await?;
            Ok(answer == Value::Int(1))
        })
    }

    fn fence(&self) -> BackendFuture<'_, Option<u64>> {
        Box::pin(async move {
            Ok(
                match self
                    .0
                    .run_as_holder("fence", self.0.options.ttl, None)
                    .await?
                {
                    Value::Int(number @ 1..) => Some(number.unsigned_abs()),
                    _ => None,
                },
            )
        })
    }

    fn release(self: Arc<Self>, keep: Duration) -> BackendFuture<'static, bool> {
        Box::pin(async move {
            if self.0.owner.server.restores_before_release(keep) {
                self.renew(keep).await?;
            }
            self.0.released.store(true, SeqCst);
            if self.0.unanswered.load(SeqCst) > 0 && !self.0.haunted.swap(true, SeqCst) {
                let attempt = self.0.clone();
                release_again(keep, move |keep| {
                    let (attempt, is_last) =
                        (attempt.clone(), attempt.unanswered.load(SeqCst) == 0);
                    async move { attempt.free(keep).await.is_ok() && is_last }
                });
            }
            self.0.free(keep).await
        })
    }

    fn needs_release(&self) -> bool {
        self.0.dirty.load(SeqCst) || self.0.unanswered.load(SeqCst) > 0
    }
}
