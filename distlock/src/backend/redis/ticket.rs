//! One attempt at a lock, on a server that runs scripts.
//!
//! A hand-off message may be old when it is read, so its claim is not counted from then, but from
//! the sending of the last ask that was answered "queued": the grant cannot have come before that.
//! A claim that is half spent is confirmed by an ask.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::Value;

use super::connection::Hearing;
use super::haunting::release_again;
use super::link::Link;
use super::mailbox::{LinkId, Mail};
use super::names::{parse_token, steer};
use super::op::{Entry, Op, Subject, Verb, millis};
use super::pipeline::Payload;
use super::router::{Exchange, Route, unexpected};
use super::server::Server;
use crate::backend::{Answer, Call, Reply, Ticket, Validity};
use crate::clock::Moment;
use crate::error::{Error, Result};
use crate::terms::{Mode, Terms};

/// How long a waiter has to take up a hand-off, and so what a frozen one costs the others.
const CLAIM: Duration = Duration::from_secs(1);
/// Covers lost messages, keeps the place in the queue, and keeps a claim from starting out old.
const POLL: Duration = Duration::from_millis(500);

pub(super) struct ScriptTicket {
    server: Arc<Server>,
    subject: Arc<Subject>,
    /// In milliseconds, as is the next.
    ttl: u64,
    first_expiry: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Whether a body may start on a hand-off message alone.
    takes_claims: bool,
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
    /// When the last ask was sent, if it was answered "queued" and a message can follow in order.
    queued: Option<Moment>,
}

impl ScriptTicket {
    pub(super) fn new(server: Arc<Server>, subject: Arc<Subject>, terms: &Terms) -> Self {
        Self {
            state: Mutex::new(State {
                takes_claims: !terms.is_timed() && !server.is_replicated,
                ..State::default()
            }),
            server,
            subject,
            ttl: millis(terms.ttl),
            first_expiry: millis(terms.first_expiry()),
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

    fn route(&self) -> Route {
        let slot = if self.is_cluster() {
            self.subject.slot()
        } else {
            0
        };
        Route {
            slot,
            ..Route::default()
        }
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
            return Payload::Op(Op::new(verb, &self.subject, self.first_expiry).with_entry(waits));
        }
        if join && state.entry.is_none() {
            state.entry = self.entry(link);
            verb = Verb::Arrive;
        }
        let op = Op::new(verb, &self.subject, self.first_expiry).with_entry(state.entry.clone());
        if state.entry.is_some() {
            self.server.mailboxes.reset(&self.subject, link.id());
        }
        Payload::Op(op)
    }

    async fn acquire(&self, join: bool) -> Result<Answer> {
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
        if glance.is_some() && matches!(answer, Answer::Busy { .. }) {
            answer = self.ask_once(Verb::Acquire, true).await?;
        }
        self.replicate(answer).await
    }

    /// An ask as one server of a quorum.
    pub(super) fn vote(self: Arc<Self>, waits: bool) -> Reply<'static, Answer> {
        Box::pin(async move {
            self.replicate(self.ask_once(Verb::Vote, waits).await?)
                .await
        })
    }

    pub(super) fn free_seat(&self) -> Option<u16> {
        self.state.lock().free_seat
    }

    async fn replicate(&self, mut answer: Answer) -> Result<Answer> {
        if self.server.is_replicated && matches!(answer, Answer::Granted(_)) {
            // Replicas apply writes in order, so one that has this renewal has the grant.
            let sent = Instant::now();
            if !self.renew(Duration::from_millis(self.first_expiry)).await? {
                return Err(Error::unavailable(
                    "the grant was lost before a replica had it",
                ));
            }
            answer = Answer::Granted(Validity::Until {
                sent,
                lease: self.ttl(),
            });
        }
        Ok(answer)
    }

    async fn ask_once(&self, verb: Verb, join: bool) -> Result<Answer> {
        let was_dirty = {
            let mut state = self.state.lock();
            state.queued = None;
            std::mem::replace(&mut state.dirty, true)
        };
        let sent = Instant::now();
        let exchange = self
            .server
            .router
            .send(self.route(), |link| self.acquire_op(link, verb, join))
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
                return Ok(Answer::Granted(Validity::Until {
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
        // A cluster without sharded channels passes every message from node to node, out of order.
        let is_ordered = !self.is_cluster() || link.hearing() == Some(Hearing::Sharded);
        state.queued = (is_queued && is_ordered).then(|| sent.into());
        if is_queued {
            self.server.demand.note(&self.subject.key, true);
        }
        // Only a distlock holder hands the key on.
        let will_be_told = is_queued && holder.is_some() && link.channel().is_some();
        let expiry = u64::try_from(left).map_or(POLL, |ms| Duration::from_millis(ms + 1));
        Ok(Answer::Busy {
            holder,
            retry: will_be_told.then_some(POLL.min(expiry)),
        })
    }

    /// The key is ours, and the script has removed the entry.
    fn leave_queue(&self, state: &mut State) {
        state.queued = None;
        if state.entry.is_some() {
            self.server.mailboxes.close(self.subject.serial);
        }
        // An ask still on its way could put it back.
        if self.subject.unanswered() == 0 {
            state.entry = None;
        }
    }

    async fn free(&self, keep: Duration) -> Result<bool> {
        let is_simple = {
            let mut state = self.state.lock();
            state.released = true;
            state.unawaited && state.entry.is_none() && self.subject.unanswered() == 0
        };
        if self.left_nothing() {
            return Ok(false);
        }
        let mut is_short = is_simple && self.subject.mode == Mode::Exclusive && keep.is_zero();
        loop {
            let verb = if is_short { Verb::Free } else { Verb::Release };
            let exchange = self
                .server
                .router
                .send(self.route(), |link| self.release_op(link, verb, keep))
                .await?;
            match number(&exchange.value)? {
                // Someone has come to wait meanwhile.
                2 if is_short => is_short = false,
                // If the first copy ran, the second finds the key gone, which is no sign of a loss.
                ours => return Ok(ours > 0 || exchange.repeated),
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
        let (server, subject, route) = (self.server.clone(), self.subject.clone(), self.route());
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

    /// Runs an operation whose answer is a number, with zero for "not ours".
    async fn count(&self, verb: Verb, argument: u64, patience: Option<Duration>) -> Result<u64> {
        let route = Route {
            lane: self.server.durable_lane(),
            patience,
            ..self.route()
        };
        let op = |_: &Arc<Link>| Payload::Op(Op::new(verb, &self.subject, argument));
        number(&self.server.router.send(route, op).await?.value)
    }

    pub(super) async fn fence_from(&self, least: u64) -> Result<Option<u64>> {
        let number = self.count(Verb::Fence, least, None).await?;
        Ok((number > 0).then_some(number))
    }
}

/// A short lease cannot wait out the request timeout on a link that has gone dead.
pub(super) fn renewal_patience(ttl: Duration) -> Duration {
    (ttl / 8).max(Duration::from_millis(100))
}

fn number(value: &Value) -> Result<u64> {
    match *value {
        Value::Int(number @ 0..) => Ok(number.unsigned_abs()),
        _ => Err(unexpected(value)),
    }
}

impl Ticket for ScriptTicket {
    fn ask(self: Arc<Self>, join: bool) -> Reply<'static, Answer> {
        Box::pin(async move { self.acquire(join).await })
    }

    fn poll_call(&self, cx: &mut Context<'_>) -> Poll<Call> {
        let Some(mail) = self.server.mailboxes.check(self.subject.serial, cx.waker()) else {
            return Poll::Pending;
        };
        let (mut state, lease) = (self.state.lock(), self.claim());
        Poll::Ready(match (mail, state.queued.map(Instant::from)) {
            (Mail::Handed, Some(sent)) if state.takes_claims && sent.elapsed() < lease / 2 => {
                self.leave_queue(&mut state);
                Call::Handed(Validity::Until { sent, lease })
            }
            _ => Call::AskAgain,
        })
    }

    fn renew(&self, expiry: Duration) -> Reply<'_, bool> {
        let verb = if self.subject.mode == Mode::Exclusive {
            Verb::Extend
        } else {
            Verb::Renew
        };
        let patience = Some(renewal_patience(self.ttl()));
        Box::pin(async move { Ok(self.count(verb, millis(expiry), patience).await? > 0) })
    }

    fn fence(&self) -> Reply<'_, Option<u64>> {
        Box::pin(self.fence_from(0))
    }

    fn release(&self, keep: Duration) -> Reply<'_, bool> {
        Box::pin(self.free(keep))
    }

    fn left_nothing(&self) -> bool {
        !self.state.lock().dirty && self.subject.unanswered() == 0
    }
}

impl Drop for ScriptTicket {
    fn drop(&mut self) {
        if self.state.get_mut().entry.is_some() {
            self.server.mailboxes.close(self.subject.serial);
        }
    }
}
