//! One attempt at a lock, on a server that runs scripts.
//!
//! A hand-off gives the waiter the key for a short claim only. The waiter then asks again, which
//! extends the claim to its `ttl`. So every lease begins with the answer to an ask.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::TryFutureExt;
use parking_lot::Mutex;
use redis::Value;

use crate::backend::redis::connection::handshake::Hearing;
use crate::backend::redis::connection::pipeline::{Access, Payload};
use crate::backend::redis::connection::{Link, LinkId};
use crate::backend::redis::deployment::Server;
use crate::backend::redis::deployment::router::{Exchange, Route, unexpected};
use crate::backend::redis::locks::in_flight::release_again;
use crate::backend::redis::locks::restore::LastSeen;
use crate::backend::redis::protocol::keys::{parse_token, steer};
use crate::backend::redis::protocol::op::{Entry, Op, Subject, Verb, millis};
use crate::backend::{AcquireResult, BackendFuture, LockHandle, Validity};
use crate::types::error::{Error, Result};
use crate::types::options::{LockOptions, Mode};

/// How long a waiter has to take up a hand-off, and so what a frozen one costs the others.
const CLAIM: Duration = Duration::from_secs(1);
/// Covers lost messages, and keeps the place in the queue.
const POLL: Duration = Duration::from_millis(500);

pub(crate) struct ScriptTicket {
    server: Arc<Server>,
    subject: Arc<Subject>,
    /// In milliseconds, as is the next.
    ttl: u64,
    initial_expiry: u64,
    last_seen: LastSeen,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Whether an answered ask may have left a key or a queue entry.
    dirty: bool,
    /// Whether the lock was granted with nobody waiting.
    unawaited: bool,
    /// Set by the release, after which no ask may go out.
    released: bool,
    haunted: bool,
    /// On a quorum, the free seat that the last refusal named.
    free_seat: Option<u16>,
    /// What carries the ask that is in flight; zero for nothing.
    link: LinkId,
    /// The queue entry, while the server may have it.
    entry: Option<Arc<Entry>>,
}

impl ScriptTicket {
    pub(crate) fn new(server: Arc<Server>, subject: Arc<Subject>, options: &LockOptions) -> Self {
        Self {
            last_seen: LastSeen::default(),
            state: Mutex::default(),
            server,
            subject,
            ttl: millis(options.ttl),
            initial_expiry: millis(options.initial_expiry()),
        }
    }

    fn ttl(&self) -> Duration {
        Duration::from_millis(self.ttl)
    }

    fn claim(&self) -> Duration {
        CLAIM.min(self.ttl())
    }

    fn is_cluster(&self) -> bool {
        self.server.router.topology.is_cluster()
    }

    fn route(&self, access: Access) -> Route {
        let slot = if self.is_cluster() {
            self.subject.slot()
        } else {
            0
        };
        Route::new(slot, access)
    }

    fn entry(&self, link: &Link) -> Option<Arc<Entry>> {
        let own = link.channel()?;
        let is_sharded = link.hearing() == Some(Hearing::Sharded);
        let shard_channel = is_sharded.then(|| Arc::from(steer(own.to_vec(), self.subject.slot())));
        let member = [
            self.subject.mode_name().as_bytes(),
            itoa::Buffer::new().format(millis(self.claim())).as_bytes(),
            if is_sharded { b"S" } else { b"P" },
            &self.subject.names.token(self.subject.serial),
            shard_channel.as_deref().unwrap_or(own),
        ]
        .join(&b' ');
        Some(Arc::new(Entry {
            member,
            shard_channel,
        }))
    }

    fn acquire_op(&self, link: &Link, mut verb: Verb, join: bool) -> Payload {
        let mut state = self.state.lock();
        if state.released {
            return Payload::Op(Op::new(Verb::Status, &self.subject, 0));
        }
        state.link = link.id();
        if verb == Verb::Vote {
            let waits = join.then(|| {
                Arc::new(Entry {
                    member: b"waits".into(),
                    shard_channel: None,
                })
            });
            return Payload::Op(
                Op::new(verb, &self.subject, self.initial_expiry).with_entry(waits),
            );
        }
        if join && state.entry.is_none() {
            state.entry = self.entry(link);
            verb = Verb::Arrive;
        }
        let op = Op::new(verb, &self.subject, self.initial_expiry).with_entry(state.entry.clone());
        if state.entry.is_some() {
            self.server.mailboxes.reset(self.subject.serial);
        }
        Payload::Op(op)
    }

    async fn acquire(&self, join: bool) -> Result<AcquireResult> {
        // A free key should pay neither for a script nor, in a cluster, for a subscription.
        // A caller who will not wait has one try, and that must name the holder.
        let Subject { key, mode, .. } = &*self.subject;
        let is_first = join && !self.subject.was_written();
        let glance = match mode {
            Mode::Exclusive if is_first && !self.server.demand.is_high(key) => Some(Verb::Take),
            _ if is_first && self.is_cluster() => Some(Verb::Acquire),
            _ => None,
        };
        let mut answer = self
            .ask_once(glance.unwrap_or(Verb::Acquire), join && glance.is_none())
            .await?;
        if glance.is_some() && matches!(answer, AcquireResult::Busy { .. }) {
            answer = self.ask_once(Verb::Acquire, true).await?;
        }
        self.replicate(answer).await
    }

    /// An ask as one server of a quorum.
    pub(crate) fn vote(self: Arc<Self>, waits: bool) -> BackendFuture<'static, AcquireResult> {
        Box::pin(async move {
            self.replicate(self.ask_once(Verb::Vote, waits).await?)
                .await
        })
    }

    pub(crate) fn free_seat(&self) -> Option<u16> {
        self.state.lock().free_seat
    }

    async fn replicate(&self, mut answer: AcquireResult) -> Result<AcquireResult> {
        if self.server.is_replicated && matches!(answer, AcquireResult::Granted(_)) {
            // Replicas apply writes in order, so one that has this renewal has the grant.
            let sent = Instant::now();
            if !self
                .renew(Duration::from_millis(self.initial_expiry))
                .await?
            {
                return Err(Error::unavailable(
                    "the grant was lost before a replica had it",
                ));
            }
            answer = AcquireResult::Granted(Validity::Until {
                sent,
                lease: self.ttl(),
            });
        }
        Ok(answer)
    }

    async fn ask_once(&self, verb: Verb, join: bool) -> Result<AcquireResult> {
        let was_dirty = std::mem::replace(&mut self.state.lock().dirty, true);
        let sent = Instant::now();
        let exchange = self
            .server
            .router
            .send(self.route(Access::Grant), |link| {
                self.acquire_op(link, verb, join)
            })
            .await;
        let mut state = self.state.lock();
        state.link = 0;
        let Exchange {
            value,
            link,
            repeated,
        } = exchange.inspect_err(|_| state.dirty = self.subject.was_written())?;

        let (holder, left) = match (&value, value.as_sequence()) {
            (Value::Okay | Value::Int(1 | 2), _) => {
                state.unawaited = value != Value::Int(2);
                if verb != Verb::Take && state.unawaited {
                    self.server.demand.note(&self.subject.key, false);
                }
                self.leave_queue(&mut state);
                self.last_seen.note(&link);
                return Ok(AcquireResult::Granted(Validity::Until {
                    sent,
                    lease: self.ttl(),
                }));
            }
            (Value::Nil, _) => (None, -1),
            (Value::BulkString(holder), _) => (parse_token(holder), -1),
            (_, Some([Value::BulkString(holder), Value::Int(left), seat @ ..])) => {
                state.free_seat = seat
                    .first()
                    .and_then(|seat| redis::from_redis_value_ref(seat).ok());
                (parse_token(holder), *left)
            }
            _ => return Err(unexpected(&value)),
        };
        let is_queued = state.entry.is_some();
        state.dirty = was_dirty || is_queued || repeated;
        if is_queued {
            self.server.demand.note(&self.subject.key, true);
        }
        // Only a distlock holder hands the key on.
        let will_be_told = is_queued && holder.is_some() && link.channel().is_some();
        let expiry = u64::try_from(left).map_or(POLL, |ms| Duration::from_millis(ms + 1));
        Ok(AcquireResult::Busy {
            holder,
            retry: will_be_told.then_some(POLL.min(expiry)),
        })
    }

    /// The key is ours, and the script has removed the entry.
    fn leave_queue(&self, state: &mut State) {
        if state.entry.is_some() {
            self.server.mailboxes.close(self.subject.serial);
        }
        // An ask still on its way could put it back.
        if self.subject.unanswered() == 0 {
            state.entry = None;
        }
    }

    async fn free(&self, keep: Duration) -> Result<bool> {
        if self.server.restores_before_release(keep) {
            self.renew(keep).await?;
        }
        let is_simple = {
            let mut state = self.state.lock();
            state.released = true;
            state.unawaited && state.entry.is_none() && self.subject.unanswered() == 0
        };
        if !self.needs_release() {
            return Ok(false);
        }
        let mut is_short = is_simple && self.subject.mode == Mode::Exclusive && keep.is_zero();
        loop {
            let verb = if is_short { Verb::Free } else { Verb::Release };
            let exchange = self
                .server
                .router
                .send(self.route(Access::Write), |link| {
                    self.release_op(link, verb, keep)
                })
                .await?;
            match number(&exchange.value)? {
                // Someone has come to wait meanwhile.
                2 if is_short => is_short = false,
                0 => return Ok(self.last_seen.explains_absence(&exchange)),
                _ => return Ok(true),
            }
        }
    }

    fn release_op(&self, link: &Link, verb: Verb, keep: Duration) -> Payload {
        let mut state = self.state.lock();
        // An ask ahead of us on this same link cannot be overtaken.
        let may_overtake = self.subject.unanswered() > u32::from(state.link == link.id());
        if may_overtake && !std::mem::replace(&mut state.haunted, true) {
            self.release_again_later(state.entry.clone(), keep);
        }
        Payload::Op(Op::new(verb, &self.subject, millis(keep)).with_entry(state.entry.clone()))
    }

    fn release_again_later(&self, entry: Option<Arc<Entry>>, keep: Duration) {
        let (server, subject) = (self.server.clone(), self.subject.clone());
        let route = self.route(Access::Write);
        release_again(keep, move |keep| {
            let (server, subject, entry) = (server.clone(), subject.clone(), entry.clone());
            async move {
                let is_last = subject.unanswered() == 0;
                let op = || Op::new(Verb::Release, &subject, millis(keep));
                let payload = |_: &_| Payload::Op(op().with_entry(entry.clone()));
                server.router.send(route, payload).await.is_ok() && is_last
            }
        });
    }

    /// Runs an operation whose answer is a number, with zero for "not ours". If a restart has
    /// lost the key, it is first put back for `expiry`.
    async fn count(
        &self,
        verb: Verb,
        argument: u64,
        expiry: Duration,
        patience: Option<Duration>,
    ) -> Result<u64> {
        let route = Route {
            lane: self.server.durable_lane(),
            patience,
            ..self.route(Access::Write)
        };
        let op = |_: &Arc<Link>| Payload::Op(Op::new(verb, &self.subject, argument));
        let request = || self.server.router.send(route, op);
        let restore = || self.retake(Access::Restore, expiry).map_ok(drop);
        let exchange = self.last_seen.request(request, restore).await?;
        // The lock of readers or permits does not name its holders, so it shows nothing of ours.
        if verb != Verb::RenewMarker {
            self.last_seen.note_if_ours(&exchange);
        }
        number(&exchange.value)
    }

    /// Takes the key where it is free, for a lease that is still valid, and so for at least `ttl`.
    /// False if it is not free.
    async fn retake(&self, access: Access, expiry: Duration) -> Result<bool> {
        let verb = match self.server.is_in_quorum {
            true => Verb::Vote,
            false => Verb::Acquire,
        };
        let op = |_: &Arc<Link>| {
            let mut state = self.state.lock();
            state.dirty |= !state.released;
            Payload::Op(match state.released {
                true => Op::new(Verb::Status, &self.subject, 0),
                false => Op::new(verb, &self.subject, millis(expiry).max(self.ttl)),
            })
        };
        let exchange = self.server.router.send(self.route(access), op).await?;
        Ok(matches!(exchange.value, Value::Int(1 | 2)))
    }

    /// On one server of a quorum that no longer has the key, or never had it.
    pub(crate) async fn vote_again(&self, expiry: Duration) -> Result<bool> {
        // The renewal waits for the replicas, where the URL asks for that.
        Ok(self.retake(Access::Grant, expiry).await? && self.renew(expiry).await?)
    }

    async fn extend(&self, expiry: Duration) -> Result<bool> {
        let verbs: &[Verb] = match self.subject.mode {
            Mode::Exclusive => &[Verb::Extend],
            // While their slot moves, the lock and its holders may be on two nodes. The holders go
            // first, because any other holder's request makes the lock expire with the last of them.
            _ if self.is_cluster() => &[Verb::RenewHolder, Verb::RenewMarker],
            _ => &[Verb::Renew],
        };
        let patience = Some(renewal_patience(self.ttl()));
        for &verb in verbs {
            if self.count(verb, millis(expiry), expiry, patience).await? == 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(crate) async fn fence_from(&self, least: u64) -> Result<Option<u64>> {
        let number = self.count(Verb::Fence, least, self.ttl(), None).await?;
        Ok((number > 0).then_some(number))
    }
}

/// A short lease cannot wait out the request timeout on a link that has gone dead.
pub(crate) fn renewal_patience(ttl: Duration) -> Duration {
    (ttl / 8).max(Duration::from_millis(100))
}

fn number(value: &Value) -> Result<u64> {
    match *value {
        Value::Int(number @ 0..) => Ok(number.unsigned_abs()),
        _ => Err(unexpected(value)),
    }
}

impl LockHandle for ScriptTicket {
    fn try_acquire(self: Arc<Self>, join: bool) -> BackendFuture<'static, AcquireResult> {
        Box::pin(async move { self.acquire(join).await })
    }

    fn poll_notification(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mailboxes = &self.server.mailboxes;
        mailboxes.poll(self.subject.serial, cx.waker())
    }

    fn renew(&self, expiry: Duration) -> BackendFuture<'_, bool> {
        Box::pin(self.extend(expiry))
    }

    fn fence(&self) -> BackendFuture<'_, Option<u64>> {
        Box::pin(self.fence_from(0))
    }

    fn release(self: Arc<Self>, keep: Duration) -> BackendFuture<'static, bool> {
        Box::pin(async move { self.free(keep).await })
    }

    fn needs_release(&self) -> bool {
        self.state.lock().dirty || self.subject.unanswered() > 0
    }
}

impl Drop for ScriptTicket {
    fn drop(&mut self) {
        if self.state.get_mut().entry.is_some() {
            self.server.mailboxes.close(self.subject.serial);
        }
    }
}
