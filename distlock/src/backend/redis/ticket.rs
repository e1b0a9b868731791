//! One attempt at a lock, through the script.
//!
//! A hand-off message may be old when it is read, so its claim is not counted from then. It is
//! counted from the sending of the last ask that was answered "queued" with the message's number:
//! the grant cannot have come before that. A claim that is half spent is confirmed by an ask.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::Value;

use super::connection::Hearing;
use super::link::Link;
use super::mailbox::Mail;
use super::names::{parse_token, slot, steer};
use super::op::{Entry, Op, Subject, Verb, millis};
use super::pipeline::Payload;
use super::router::{Route, unexpected};
use super::server::Server;
use crate::backend::{Answer, Call, Reply, Ticket, Validity};
use crate::error::{Error, Result};
use crate::terms::Terms;

/// How long a waiter has to take up a hand-off, and so what a frozen one costs the others.
const CLAIM: Duration = Duration::from_secs(1);
/// Covers lost messages, keeps the place in the queue, and keeps a claim from starting out old.
const POLL: Duration = Duration::from_millis(500);

pub(super) struct ScriptTicket {
    server: Arc<Server>,
    subject: Arc<Subject>,
    serial: u64,
    terms: Terms,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Whether an answered ask may have left a key or a queue entry.
    dirty: bool,
    /// The queue entry, while the server may have it.
    entry: Option<Entry>,
    /// The number in the last "queued" answer, and when its ask was sent.
    queued: Option<(u64, Instant)>,
    /// What carries the ask that is in flight.
    link: Weak<Link>,
    /// Set by the release, after which no ask may go out.
    released: bool,
}

impl ScriptTicket {
    pub(super) fn new(
        server: Arc<Server>,
        subject: Arc<Subject>,
        serial: u64,
        terms: Terms,
    ) -> Self {
        Self {
            server,
            subject,
            serial,
            terms,
            state: Mutex::default(),
        }
    }

    fn claim(&self) -> Duration {
        CLAIM.min(self.terms.ttl)
    }

    fn route(&self) -> Route {
        let is_cluster = self.server.router.topology.is_cluster();
        Route {
            slot: if is_cluster {
                slot(&self.subject.lock)
            } else {
                0
            },
            ..Route::default()
        }
    }

    fn entry(&self, link: &Link) -> Option<Entry> {
        let own = link.channel()?;
        let is_sharded = link.hearing() == Some(Hearing::Sharded);
        let shard_channel =
            is_sharded.then(|| Arc::from(steer(own.to_vec(), slot(&self.subject.lock))));
        let member = [
            self.subject.mode_name().as_bytes(),
            itoa::Buffer::new().format(millis(self.claim())).as_bytes(),
            if is_sharded { b"S" } else { b"P" },
            self.subject.token.as_bytes(),
            shard_channel.as_deref().unwrap_or(own),
        ]
        .join(&b' ');
        Some(Entry {
            member: member.into(),
            shard_channel,
        })
    }

    fn acquire_op(&self, link: &Arc<Link>, join: bool) -> Payload {
        let mut state = self.state.lock();
        if state.released {
            return Payload::Op(Op::new(Verb::Status, &self.subject, 0));
        }
        state.link = Arc::downgrade(link);
        if join && state.entry.is_none() {
            state.entry = self.entry(link);
        }
        if state.entry.is_some() {
            self.server.mailboxes.reset(self.serial);
        }
        let op = Op::new(
            Verb::Acquire,
            &self.subject,
            millis(self.terms.first_expiry()),
        );
        Payload::Op(op.with_entry(state.entry.clone()))
    }

    async fn acquire(&self, join: bool) -> Result<Answer> {
        // In a cluster, queueing takes a subscription, which a free lock should not pay for.
        let tries_first =
            self.server.router.topology.is_cluster() && self.state.lock().entry.is_none();
        let mut answer = self.ask_once(join && !tries_first).await?;
        if join && tries_first && matches!(answer, Answer::Busy { .. }) {
            answer = self.ask_once(true).await?;
        }
        if self.server.is_replicated && matches!(answer, Answer::Granted(_)) {
            // Replicas apply writes in order, so one that has this renewal has the grant.
            let sent = Instant::now();
            if self
                .count(Verb::Renew, millis(self.terms.first_expiry()), None)
                .await?
                == 0
            {
                return Err(Error::unavailable(
                    "the grant was lost before a replica had it",
                ));
            }
            answer = Answer::Granted(Validity::Until {
                sent,
                lease: self.terms.ttl,
            });
        }
        Ok(answer)
    }

    async fn ask_once(&self, join: bool) -> Result<Answer> {
        let was_dirty = {
            let mut state = self.state.lock();
            state.queued = None;
            std::mem::replace(&mut state.dirty, true)
        };
        let sent = Instant::now();
        let exchange = self
            .server
            .router
            .send(self.route(), |link| self.acquire_op(link, join))
            .await;
        self.state.lock().link = Weak::new();
        let exchange =
            exchange.inspect_err(|_| self.state.lock().dirty = self.subject.was_written())?;

        if exchange.value == Value::Int(1) {
            self.leave_queue();
            let lease = self.terms.ttl;
            return Ok(Answer::Granted(Validity::Until { sent, lease }));
        }
        let Some(
            [
                Value::BulkString(holder),
                Value::Int(left),
                Value::Int(number),
            ],
        ) = exchange.value.as_sequence()
        else {
            return Err(unexpected(&exchange.value));
        };
        let queued = u64::try_from(*number).ok().filter(|&number| number > 0);
        let mut state = self.state.lock();
        state.dirty = was_dirty || queued.is_some() || exchange.repeated;
        state.queued = queued.map(|number| (number, sent));

        let holder = parse_token(holder).map(|(_, holder)| holder);
        // Only a distlock holder hands the key on.
        let will_be_told =
            queued.is_some() && holder.is_some() && exchange.link.channel().is_some();
        let expiry = u64::try_from(*left).map_or(POLL, |ms| Duration::from_millis(ms + 1));
        let retry = will_be_told.then_some(POLL.min(expiry));
        Ok(Answer::Busy { holder, retry })
    }

    /// The key is ours, and the script has removed the entry.
    fn leave_queue(&self) {
        let mut state = self.state.lock();
        state.queued = None;
        if state.entry.is_some() {
            self.server.mailboxes.close(self.serial);
        }
        // An ask still on its way could put it back.
        if self.subject.unanswered() == 0 {
            state.entry = None;
        }
    }

    fn release_op(&self, link: &Arc<Link>, keep: Duration) -> Payload {
        let state = self.state.lock();
        // An ask ahead of us on this same link cannot be overtaken.
        let same_link = std::ptr::eq(state.link.as_ptr(), Arc::as_ptr(link));
        let may_overtake = self.subject.unanswered() > u32::from(same_link);
        let verb = if may_overtake {
            Verb::Revoke
        } else {
            Verb::Release
        };
        Payload::Op(Op::new(verb, &self.subject, millis(keep)).with_entry(state.entry.clone()))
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
pub(super) fn renewal_patience(terms: &Terms) -> Duration {
    (terms.ttl / 8).max(Duration::from_millis(100))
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
        let handed = match self.server.mailboxes.check(self.serial, cx.waker()) {
            None => return Poll::Pending,
            Some(Mail::Stirred) => return Poll::Ready(Call::AskAgain),
            Some(Mail::Handed(number)) => number,
        };
        let (queued, lease) = (self.state.lock().queued, self.claim());
        Poll::Ready(match queued {
            Some((number, sent))
                if number == handed
                    && sent.elapsed() < lease / 2
                    && !self.terms.is_timed()
                    && !self.server.is_replicated =>
            {
                self.leave_queue();
                Call::Handed(Validity::Until { sent, lease })
            }
            _ => Call::AskAgain,
        })
    }

    fn renew(&self, expiry: Duration) -> Reply<'_, bool> {
        let patience = Some(renewal_patience(&self.terms));
        Box::pin(async move { Ok(self.count(Verb::Renew, millis(expiry), patience).await? > 0) })
    }

    fn fence(&self) -> Reply<'_, Option<u64>> {
        Box::pin(self.fence_from(0))
    }

    fn release(&self, keep: Duration) -> Reply<'_, bool> {
        Box::pin(async move {
            self.state.lock().released = true;
            if self.left_nothing() {
                return Ok(false);
            }
            let exchange = self
                .server
                .router
                .send(self.route(), |link| self.release_op(link, keep))
                .await?;
            // If the first copy ran, the second finds the key gone, which is no sign of a loss.
            Ok(number(&exchange.value)? > 0 || exchange.repeated)
        })
    }

    fn left_nothing(&self) -> bool {
        !self.state.lock().dirty && self.subject.unanswered() == 0
    }
}

impl Drop for ScriptTicket {
    fn drop(&mut self) {
        if self.state.get_mut().entry.is_some() {
            self.server.mailboxes.close(self.serial);
        }
    }
}
