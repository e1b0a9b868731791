//! `scripts=off`: the same keys without Lua. `SET NX PX` acquires, and everything that must check
//! the holder first is a transaction under `WATCH`. There is no queue, so waiters spin.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use redis::{Cmd, Value, cmd, from_redis_value_ref};

use super::in_flight::release_again;
use super::native::handle::renewal_patience;
use super::restore::LastSeen;
use crate::backend::redis::admin::{doctor, list};
use crate::backend::redis::connection::Link;
use crate::backend::redis::connection::errors::first_refusal;
use crate::backend::redis::connection::pipeline::{Access, Manner, Payload};
use crate::backend::redis::connection::reply::{Failure, Outcome};
use crate::backend::redis::deployment::Server;
use crate::backend::redis::deployment::commands::{only_once, send_counted, send_restore, submit};
use crate::backend::redis::deployment::node::Lane;
use crate::backend::redis::deployment::router::{Exchange, Route};
use crate::backend::redis::protocol::keys::{Helper, Names, helper_key, parse_token, slot};
use crate::backend::redis::protocol::op::millis;
use crate::backend::{AcquireResult, Backend, BackendFuture, Capabilities, LockHandle, Validity};
use crate::runtime::clock::wall_clock;
use crate::types::diagnostic::Diagnostic;
use crate::types::error::Result;
use crate::types::options::LockOptions;
use crate::types::status::Status;

/// As in the script.
const FENCE_LIFE: Duration = Duration::from_secs(60);

pub(crate) struct Unscripted {
    pub(crate) server: Arc<Server>,
    pub(crate) names: Arc<Names>,
}

impl Backend for Unscripted {
    fn capabilities(&self) -> Capabilities {
        Capabilities::server(false)
    }

    fn ping(&self) -> BackendFuture<'_, ()> {
        Box::pin(self.server.ping())
    }

    fn supports(&self, options: &LockOptions) -> Result<()> {
        options.mode.require_exclusive("Redis with scripts=off")?;
        self.server.supports(options)
    }

    fn handle(&self, key: &Arc<str>, options: &LockOptions) -> Arc<dyn LockHandle> {
        Arc::new(WatchTicket {
            server: self.server.clone(),
            lock: self.names.lock(key),
            token: self.names.token(self.names.next_serial()),
            options: *options,
            traces: Arc::default(),
        })
    }

    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async move {
            let lock = self.names.lock(key);
            let (router, route) = (&self.server.router, Route::new(slot(&lock), Access::Read));
            let commands = |_: &_| look(&lock).to_vec();
            let replies = (send_counted(router, route, commands, &AtomicU32::new(0)).await?).value;
            Ok(parse_status(key, replies.as_sequence().unwrap_or_default()))
        })
    }

    fn list<'a>(&'a self, start: &'a str) -> BackendFuture<'a, Vec<Status>> {
        Box::pin(list::list(self, &self.server, &self.names, start))
    }

    fn force_release<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async move {
            if !list::is_evictable(self.status(key).await?)? {
                return Ok(None);
            }
            let lock = &self.names.lock(key);
            let delete = [cmd("DEL").arg(lock).clone()];
            let commands = &[&look(lock)[..], &delete].concat();
            let talk = |link: Arc<Link>, manner| async move {
                only_once(submit(&link, manner, commands.clone()).await)
            };
            let route = Route::new(slot(lock), Access::Write);
            let replies = self.server.router.converse(route, talk).await?.value;
            Ok(parse_status(key, replies.as_sequence().unwrap_or_default()))
        })
    }

    fn diagnose(&self) -> BackendFuture<'_, Vec<Diagnostic>> {
        Box::pin(doctor::diagnose(
            &self.server,
            &self.names,
            doctor::UNSCRIPTED,
        ))
    }
}

fn look(lock: &[u8]) -> [Cmd; 2] {
    [cmd("PTTL").arg(lock).clone(), read(lock)]
}

/// From the replies to [`look`].
fn parse_status(key: &str, replies: &[Value]) -> Option<Status> {
    let left: i64 = from_redis_value_ref(replies.first()?).ok()?;
    let value = value_in(replies.get(1));
    let since = str::from_utf8(value)
        .ok()
        .and_then(|v| v.rsplit_once('@')?.1.trim_end_matches('+').parse().ok());
    (left != -2).then(|| Status {
        key: key.to_owned(),
        holder: parse_token(value),
        held_for: since.map(|ms| wall_clock().saturating_sub(Duration::from_millis(ms))),
        time_left: u64::try_from(left).ok().map(Duration::from_millis),
        waiters: 0,
    })
}

/// Unlike `GET`, this does not fail on a key of another type.
fn read(key: &[u8]) -> Cmd {
    cmd("MGET").arg(key).clone()
}

/// The string in a reply to [`read`]; empty if there is none.
fn value_in(reply: Option<&Value>) -> &[u8] {
    match reply.and_then(Value::as_sequence) {
        Some([Value::BulkString(value)]) => value,
        _ => &[],
    }
}

#[derive(Clone)]
struct WatchTicket {
    server: Arc<Server>,
    lock: Vec<u8>,
    token: Vec<u8>,
    options: LockOptions,
    traces: Arc<Traces>,
}

#[derive(Default)]
struct Traces {
    /// Whether a `SET` of ours may have taken the key.
    dirty: AtomicBool,
    /// How many may do so yet.
    unanswered: AtomicU32,
    /// Whether the release is being repeated because of those.
    haunted: AtomicBool,
    /// Set by the release, after which the key may not be put back.
    released: AtomicBool,
    last_seen: LastSeen,
}

/// What to write if the lock is ours, and the number to answer with. It is given the lock's
/// value and the replies to the extra reads.
type Plan<'a> = &'a (dyn Fn(&[u8], &[Value]) -> Option<(Cmd, i64)> + Sync);

impl WatchTicket {
    fn owns(&self, value: &[u8]) -> bool {
        value
            .strip_prefix(&self.token[..])
            .is_some_and(|rest| rest.starts_with(b"@"))
    }

    fn set(&self, expiry: Duration) -> Cmd {
        let since = format!("@{}", wall_clock().as_millis());
        let mut set = cmd("SET");
        (set.arg(&self.lock)).arg([&self.token, since.as_bytes()].concat());
        set.arg(&["NX", "PX"]).arg(millis(expiry));
        set
    }

    async fn acquire(&self) -> Result<AcquireResult> {
        let was_dirty = self.traces.dirty.swap(true, Ordering::SeqCst);
        let sent = Instant::now();
        let expiry = self.options.initial_expiry();
        let commands = |_: &_| vec![self.set(expiry), read(&self.lock)];
        let (router, route) = (
            &self.server.router,
            Route::new(slot(&self.lock), Access::Grant),
        );
        let exchange = send_counted(router, route, commands, &self.traces.unanswered).await?;
        let replies = exchange.value.as_sequence().unwrap_or_default();
        let value = value_in(replies.get(1));
        let is_set = replies.first() == Some(&Value::Okay);
        if is_set || self.owns(value) {
            self.traces.last_seen.note(&exchange.link);
        }
        // If an earlier copy set the key, its expiry is not the one that we are about to count on.
        if is_set || (self.owns(value) && self.renew(expiry).await?) {
            let lease = self.options.ttl;
            return Ok(AcquireResult::Granted(Validity::Until { sent, lease }));
        }
        self.traces.dirty.store(was_dirty, Ordering::SeqCst);
        let holder = parse_token(value);
        Ok(AcquireResult::Busy {
            holder,
            retry: None,
        })
    }

    fn unanswered(&self) -> u32 {
        self.traces.unanswered.load(Ordering::SeqCst)
    }

    async fn free(&self, keep: Duration) -> Result<bool> {
        let plan = |value: &[u8], _: &_| {
            let (token, since) = value.split_at_checked(self.token.len())?;
            let write = match keep.is_zero() {
                true => cmd("DEL").arg(&self.lock).clone(),
                false => cmd("SET")
                    .arg(&self.lock)
                    .arg([token, b"~", since].concat())
                    .arg("PX")
                    .arg(millis(keep))
                    .clone(),
            };
            Some((write, 1))
        };
        let exchange = self.if_ours(None, &[], &plan).await?;
        Ok(exchange.value != Value::Int(0) || self.traces.last_seen.explains_absence(&exchange))
    }

    /// The plan's number, or 0 if the lock is not ours. If a restart has lost the key, it is
    /// first put back for `expiry`, or for `ttl` if that is longer.
    async fn run_as_holder(
        &self,
        expiry: Duration,
        patience: Option<Duration>,
        reads: &[Cmd],
        plan: Plan<'_>,
    ) -> Result<Value> {
        let Traces {
            unanswered,
            released,
            last_seen,
            ..
        } = &*self.traces;
        let router = &self.server.router;
        let set = |_: &_| vec![self.set(expiry.max(self.options.ttl))];
        let restore = || send_restore(router, slot(&self.lock), set, unanswered, released);
        let request = || self.if_ours(patience, reads, plan);
        let exchange = last_seen.request(request, restore).await?;
        last_seen.note_if_ours(&exchange);
        Ok(exchange.value)
    }

    /// The exchange's value is the plan's number, or 0 if the lock is not ours.
    async fn if_ours(
        &self,
        patience: Option<Duration>,
        reads: &[Cmd],
        plan: Plan<'_>,
    ) -> Result<Exchange> {
        let route = Route {
            slot: slot(&self.lock),
            access: Access::Write,
            lane: Lane::Side,
            patience,
        };
        self.server
            .router
            .converse(route, |link, manner| {
                self.transact(link, manner, reads, plan)
            })
            .await
    }

    async fn transact(
        &self,
        link: Arc<Link>,
        manner: Manner,
        reads: &[Cmd],
        plan: Plan<'_>,
    ) -> Outcome {
        let _turn = link.turn.lock().await;
        // A transaction that was dropped halfway leaves its keys watched.
        let watch = [
            cmd("UNWATCH"),
            cmd("WATCH").arg(&self.lock).clone(),
            read(&self.lock),
        ];
        let seen = submit(&link, manner, [&watch, reads].concat()).await?;
        if first_refusal(&seen).is_some() {
            return Ok(seen);
        }
        let seen = seen.as_sequence().unwrap_or_default();
        let value = value_in(seen.get(2));
        let plan = self
            .owns(value)
            .then(|| plan(value, seen.get(3..)?))
            .flatten();
        let Some((write, number)) = plan else {
            return Ok(Value::Int(0));
        };
        // One `ASKING` lasts through a transaction.
        let asking = manner.asking.then(|| cmd("ASKING"));
        let commands = asking.into_iter().chain([cmd("MULTI"), write, cmd("EXEC")]);
        let done = link
            .submit(Payload::Commands(commands.collect()), manner)
            .await?;
        match done.as_sequence().and_then(<[_]>::last) {
            _ if first_refusal(&done).is_some() => Ok(done),
            Some(Value::Array(replies)) => Ok(Value::Int(match replies[..] {
                // The command found no key. On Kvrocks an expiry does not abort a transaction.
                [Value::Int(..=0)] => 0,
                _ => number,
            })),
            // The key was touched, perhaps by our own renewal.
            _ => Err(Failure::Again),
        }
    }
}

impl LockHandle for WatchTicket {
    fn try_acquire(self: Arc<Self>, _join: bool) -> BackendFuture<'static, AcquireResult> {
        Box::pin(async move { self.acquire().await })
    }

    fn renew(&self, expiry: Duration) -> BackendFuture<'_, bool> {
        Box::pin(async move {
            let time_left = [cmd("PTTL").arg(&self.lock).clone()];
            let plan = |_: &_, seen: &[Value]| {
                let left: i64 = from_redis_value_ref(seen.first()?).ok()?;
                // Where the key lasts long enough, the transaction only shows that it is still ours.
                let command = match u64::try_from(left).is_ok_and(|left| left > millis(expiry)) {
                    true => time_left[0].clone(),
                    false => cmd("PEXPIRE").arg(&self.lock).arg(millis(expiry)).clone(),
                };
                Some((command, 1))
            };
            let patience = Some(renewal_patience(self.options.ttl));
            let answer = self.run_as_holder(expiry, patience, &time_left, &plan);
            Ok(answer.await? != Value::Int(0))
        })
    }

    fn fence(&self) -> BackendFuture<'_, Option<u64>> {
        Box::pin(async move {
            let counter = helper_key(&self.lock, Helper::Fence);
            let reads = [
                cmd("WATCH").arg(&counter).clone(),
                read(&counter),
                cmd("TIME"),
            ];
            let plan = |_: &_, seen: &[Value]| {
                let last = str::from_utf8(value_in(seen.get(1)))
                    .ok()
                    .and_then(|n| n.parse().ok());
                let (seconds, micros): (u32, u32) = from_redis_value_ref(seen.get(2)?).ok()?;
                let now = i64::from(seconds) * 1_000_000 + i64::from(micros);
                let number = now.max(last.unwrap_or(0_i64).saturating_add(1));
                let life = FENCE_LIFE + Duration::from_micros(number.abs_diff(now));
                Some((
                    cmd("SET")
                        .arg(&counter)
                        .arg(number)
                        .arg("PX")
                        .arg(millis(life))
                        .clone(),
                    number,
                ))
            };
            Ok(
                match self
                    .run_as_holder(self.options.ttl, None, &reads, &plan)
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
            if !self.needs_release() {
                return Ok(false);
            }
            if self.server.restores_before_release(keep) {
                self.renew(keep).await?;
            }
            self.traces.released.store(true, Ordering::SeqCst);
            if self.unanswered() > 0 && !self.traces.haunted.swap(true, Ordering::SeqCst) {
                let handle = self.clone();
                release_again(keep, move |keep| {
                    let (handle, is_last) = (handle.clone(), handle.unanswered() == 0);
                    async move { handle.free(keep).await.is_ok() && is_last }
                });
            }
            self.free(keep).await
        })
    }

    fn needs_release(&self) -> bool {
        self.traces.dirty.load(Ordering::SeqCst) || self.unanswered() > 0
    }
}
